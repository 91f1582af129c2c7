"""What every family gets by being registered, against the stock loader in a real server."""

import functools
import json
import math
import struct

import pytest

from comfyui_parallel_dit.dist_backend.models.families import all_families, build_on_meta
from support import loras, templates
from support.cases import AXES, CASES, CONFORMANCE, TOLERANCE, distance
from support.catalogue import REAL
from support.models import description, header_of, metadata
from support.quantised import write_quantised
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = pytest.mark.comfyui

FAMILIES = [family.name for family in all_families()]
TWO = AXES["ulysses"]
SPLITS = {name: {"ulysses_degree": 1} | AXES[name] for name in ("ulysses", "ring", "cfg", "tensor", "pipefusion")}
SPLITS["sharded"] = TWO | {"fsdp_degree": 2}
SPLITS["pipefusion"] |= {"warmup_steps": 9}


@pytest.fixture(scope="module")
def stock(server):
    return functools.cache(lambda case: Workflow(server, case, STOCK).sample(steps=2).run())


@pytest.mark.sampled
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_latent_is_the_stock_loaders(server, stock, family, split):
    skip_unless_host_has(case := CONFORMANCE[family])
    assert distance(Workflow(server, case, SPLITS[split]).sample(steps=2).run(), stock(case)) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sharded_fp8_file_with_a_lora_gives_the_stock_loaders_latent(server, family):
    skip_unless_host_has(case := CONFORMANCE[family])
    model = CASES[case].model
    write_quantised(model, "fp8", path := server.models / f"{model}_in_fp8.safetensors")
    lora = server.lora_file(loras.lora(model))

    def flow(config, lora):
        return Workflow(server, case, config, path.name).lora(lora, 0.5).in_fp32().sample(steps=1)

    theirs = flow(STOCK, lora).settled()
    assert distance(flow(SPLITS["sharded"], lora).run(), theirs) < TOLERANCE
    assert distance(flow(STOCK, None).run(), theirs) > 10 * TOLERANCE


@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in templates.WITHOUT_A_TEMPLATE])
def test_a_stock_template_gives_the_stock_loaders_latent(server, family):
    name, case = templates.RUNS[family]
    skip_unless_host_has(case)
    ours, theirs = (templates.as_workflow(server, name, case, config).run() for config in (TWO, STOCK))
    assert distance(ours, theirs) < TOLERANCE


def test_every_family_has_a_real_size():
    assert {family for _, family, _ in REAL.values()} == set(FAMILIES)


@pytest.mark.parametrize("name", REAL)
def test_at_full_size_the_model_is_detected_every_weight_maps_and_none_is_left_over(server, name):
    skip_unless_host_has(name)
    model, family, heads = REAL[name]
    layout = server.ask("TestLayout", config=description(model))
    found, module, rows = build_on_meta(header_of(layout, metadata(model)))
    unused = {key for key in layout if key.startswith(found.unused)}
    assert {part.source for parts in rows.values() for part in parts} == set(layout) - unused
    first = next(iter(found.attention)).replace("*", "0")
    assert (found.name, module.get_submodule(first).heads) == (family, heads)
    write_hollow(path := server.folder / "input" / "hollow.safetensors", layout, metadata(model))
    try:
        assert server.ask("TestDetect", layouts=path.name) == layout
    finally:
        path.unlink()


def write_hollow(path, layout, facts):
    """A file of the model's full size that takes no room on the disk."""
    header, end = {"__metadata__": facts}, 0
    for name, shape in layout.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
