"""The most used models under each split, against the stock loader in a real server."""

import functools

import pytest

from support import loras, templates
from support.cases import AXES, CASES, CONFORMANCE, TOLERANCE, distance
from support.quantised import write_quantised
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = pytest.mark.comfyui

MODELS = list(CONFORMANCE)
TWO = AXES["ulysses"]
SPLITS = {name: {"ulysses_degree": 1} | AXES[name] for name in ("ulysses", "ring", "cfg", "tensor", "pipefusion")}
SPLITS["sharded"] = TWO | {"fsdp_degree": 2}
SPLITS["pipefusion"] |= {"warmup_steps": 9}


@pytest.fixture(scope="module")
def stock(server):
    return functools.cache(lambda case: Workflow(server, case, STOCK).sample(steps=2).run())


@pytest.mark.sampled
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", MODELS)
def test_the_latent_is_the_stock_loaders(server, stock, name, split):
    skip_unless_host_has(case := CONFORMANCE[name])
    assert distance(Workflow(server, case, SPLITS[split]).sample(steps=2).run(), stock(case)) < TOLERANCE


@pytest.mark.parametrize("name", MODELS)
def test_a_sharded_fp8_file_with_a_lora_gives_the_stock_loaders_latent(server, name):
    skip_unless_host_has(case := CONFORMANCE[name])
    model = CASES[case].model
    write_quantised(model, "fp8", path := server.models / f"{model}_in_fp8.safetensors")
    lora = server.lora_file(loras.lora(model))

    def flow(config, lora):
        return Workflow(server, case, config, path.name).lora(lora, 0.5).in_fp32().sample(steps=1)

    theirs = flow(STOCK, lora).settled()
    assert distance(flow(SPLITS["sharded"], lora).run(), theirs) < TOLERANCE
    assert distance(flow(STOCK, None).run(), theirs) > 10 * TOLERANCE


@pytest.mark.parametrize("name", [each for each in MODELS if each not in templates.WITHOUT_A_TEMPLATE])
def test_a_stock_template_gives_the_stock_loaders_latent(server, name):
    template, case = templates.RUNS[name]
    skip_unless_host_has(case)
    ours, theirs = (templates.as_workflow(server, template, case, config).run() for config in (TWO, STOCK))
    assert distance(ours, theirs) < TOLERANCE
