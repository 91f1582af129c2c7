"""Kernels that read raw memory, which a sharded tensor does not have, keep a model on the workers."""

import pytest

from support.cases import CASES, TOLERANCE, distance
from support.loras import lora
from support.quantised import write_quantised
from support.workflow import STOCK, Workflow, host_is_old, skip_unless_host_has

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

TWO = {"ulysses_degree": 2}


def run(server, build, config, case="wan_t2v", file=None):
    flow = build(Workflow(server, case, STOCK, file))
    try:
        return (flow.apply(config) if config else flow).sample(steps=2).twice()
    finally:
        server.ask("TestUndoPatches")


def check(server, build, config=TWO, allowed=TOLERANCE, **model):
    """Returns how many gathers a block makes."""
    expected = run(server, build, STOCK, **model)[1]
    for each in run(server, build, config, **model):
        assert distance(each, expected) < allowed
    way = server.status()["way"]
    assert way["engine"] == "comfyui", way
    return way["gathers_in_a_block"]


def in_int8(server, case):
    """The workflow's model, and what to do to it."""
    skip_unless_host_has(model := CASES[case].model)
    write_quantised(model, "int8", path := server.models / f"fused_{model}.safetensors")
    name = server.lora_file(lora(model))
    return {"case": case, "file": path.name}, lambda flow: flow.lora(name).in_fp32()


@pytest.mark.parametrize("case", ["wan_t2v", "ltx23_i2v", "minimax_wide_references"])
def test_an_int8_feed_forward_with_a_fused_activation_runs_on_each_workers_own_tokens(server, case):
    model, build = in_int8(server, case)
    # Each rounding of an input tips one way or the other with the order of a sum, so stock's error is the bound.
    error = distance(run(server, build, STOCK, **model)[1], run(server, build, STOCK, case)[1])
    assert check(server, build, allowed=1.5 * error, **model) == 0


def test_a_fused_layer_that_prepares_the_prompt_in_comfyuis_process_has_its_lora(server):
    """On one worker the sums are in stock's order, so no rounding tips."""
    model, build = in_int8(server, "ltx23_i2v")
    check(server, build, {"ulysses_degree": 1}, **model)


def test_a_fused_residual_is_cut_with_the_tokens(server):
    if host_is_old():
        pytest.skip("ComfyUI fuses no activation before 0.33")
    assert check(server, lambda flow: flow.patch("TestFusedResidual")) == 0


def test_a_direct_call_of_comfy_kitchen_is_given_every_token(server):
    assert check(server, lambda flow: flow.patch("TestCallsKitchen")) == 1


@pytest.mark.parametrize("in_place", [False, True])
def test_a_triton_kernel_that_takes_each_token_by_itself_needs_no_gather(server, in_place):
    assert check(server, lambda flow: flow.patch("TestTritonKernel", back=0, in_place=in_place)) == 0


def test_a_triton_kernel_that_mixes_tokens_is_given_them_all(server):
    assert check(server, lambda flow: flow.patch("TestTritonKernel", back=1, in_place=False)) > 0


@pytest.mark.rotating("more processes")
@pytest.mark.parametrize("back", [0, 1])
def test_a_triton_kernel_under_shared_rows_and_tokens(server, back):
    config = TWO | {"use_cfg_parallel": True}
    gathers = check(server, lambda flow: flow.patch("TestTritonKernel", back=back, in_place=False), config=config)
    assert bool(gathers) == bool(back)
