"""A real server's `/prompt`, with the stock loader and with ours."""

import functools
import json
import re

import pytest

from support.cases import CASES, CONFORMANCE, SPLITS, TOLERANCE, distance
from support.models import MODELS, RECORDED, description, weights, write_model
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]


@pytest.fixture(scope="module")
def stock(server):
    return functools.cache(lambda case: Workflow(server, case, STOCK).sample().run())


@pytest.mark.rotating("cases and splits")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("split", SPLITS)
def test_the_latent_is_the_stock_loaders(server, stock, split, case):
    skip_unless_host_has(CASES[case].model)
    assert distance(Workflow(server, case, SPLITS[split]).sample().run(), stock(case)) < TOLERANCE


@pytest.mark.sampled
@pytest.mark.parametrize(
    "case", ["wan_t2v", "wan21_i2v", "wan22_5b", "flux_dev", "flux_kontext", "minimax_keyframes", "ltx23_i2v"]
)
@pytest.mark.parametrize(("dtype", "name"), [("bf16", "bfloat16"), ("fp16", "float16")])
def test_half_precision_is_about_as_close_to_fp32_as_stocks(server, stock, dtype, name, case):
    skip_unless_host_has(CASES[case].model)

    def error(config):
        ours = Workflow(server, case, config).patch("ModelComputeDtype", dtype=dtype).sample().run()
        return distance(ours, stock(case))

    allowed = 1.5 * error(STOCK)
    assert error(SPLITS["ulysses2_ring2"]) <= allowed
    assert name in [model["dtype"] for model in server.status()["models"]]


@pytest.mark.parametrize("case", ["flux_dev", CONFORMANCE["Flux.2"]])
def test_an_overflow_of_fp16_in_the_last_double_block_is_reined_in_as_stock_does(server, case):
    tensors = weights(CASES[case].model)
    last = max(name for name in tensors if re.fullmatch(r"double_blocks\.\d+\.img_mlp\.2\.weight", name))
    tensors[last][0] = 6e4
    file = write_model(CASES[case].model, server.models / f"overflowing_{case}.safetensors", tensors).name
    ours, stock = (
        Workflow(server, case, config, file).patch("ModelComputeDtype", dtype="fp16").sample(steps=1, cfg=1).run()
        for config in ({"ulysses_degree": 2}, STOCK)
    )
    # Twenty times fp16's precision.
    assert distance(ours, stock) < 0.02


@pytest.mark.parametrize("name", MODELS)
def test_the_recorded_layouts_are_still_comfyuis(server, name):
    skip_unless_host_has(name)
    layout = server.ask("TestLayout", config=description(MODELS[name]))
    assert layout == json.loads((RECORDED / f"{name}.json").read_text())
