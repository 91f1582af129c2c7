"""Weights are sharded, offloaded and cut for any model, format and patch."""

import functools
from dataclasses import replace

import pytest
import torch

from support.architectures import flow as architecture_flow
from support.cases import AXES, CASES, TOLERANCE, distance
from support.loras import lora
from support.quantised import ROUNDS_INPUTS, SAFETENSORS, write_quantised
from support.workflow import STOCK, Workflow

pytestmark = pytest.mark.comfyui

WAN, TWO = "wan_t2v", AXES["ulysses"]
SHARDED, TENSOR = TWO | {"fsdp_degree": 2}, AXES["tensor"] | {"ulysses_degree": 1}
PLACEMENTS = {"sharded": SHARDED, "offloaded": TWO | {"offload": "sequential"}, "tensor parallel": TENSOR}
PATCH = "TestBlockClosure"


def check(server, flow, expected):
    """Returns the model's part of the status."""
    assert all(distance(each, expected) < TOLERANCE for each in flow.twice())
    status = server.status()
    assert status["way"]["engine"] == "comfyui", status["way"]
    return status["models"][-1]


def stock_result(server, flow):
    try:
        return flow.settled()
    finally:
        server.ask("TestUndoPatches")


@functools.cache
def with_lora(server):
    name = server.lora_file(lora(WAN))
    return name, Workflow(server, WAN, STOCK).lora(name).patch(PATCH).sample().settled()


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("which", ["server", "static_server"])
def test_a_patched_model_with_a_lora_takes_less_room(request, which, placement):
    server = request.getfixturevalue(which)
    name, expected = with_lora(server)
    whole, less = (
        check(server, Workflow(server, WAN, config).lora(name).patch(PATCH).sample(), expected)
        for config in (TWO, PLACEMENTS[placement])
    )
    # Half of this model is outside its blocks, which tensor parallel leaves whole.
    most = {"offloaded": 0.1, "sharded": 0.7, "tensor parallel": 0.8}[placement]
    assert less["weight_bytes"] < most * whole["weight_bytes"]
    assert less["fsdp"] == 1 + (placement == "sharded")


@functools.cache
def unquantised(server):
    return Workflow(server, WAN, STOCK).lora(with_lora(server)[0]).patch(PATCH).sample(steps=2).settled()


@pytest.mark.parametrize("kind", SAFETENSORS)
def test_every_format_with_a_lora_whole_sharded_and_cut(server, kind):
    write_quantised(WAN, kind, server.models / (file := f"engine_{kind}.safetensors"))
    name = with_lora(server)[0]

    def flow(config):
        return Workflow(server, WAN, config, file).lora(name).in_fp32().patch(PATCH).sample(steps=2)

    expected, sizes = flow(STOCK).settled(), []
    for config in (TWO, SHARDED, TENSOR):
        allowed = TOLERANCE
        if kind in ROUNDS_INPUTS and config is TENSOR:
            # It adds up a norm in another order, and the last bit tips each rounding of a layer's input one way or the
            # other. So the bound is what the format itself does to stock's result.
            allowed = distance(expected, unquantised(server))
        assert distance(flow(config).run(), expected) < allowed, config
        sizes.append(server.status()["models"][-1]["weight_bytes"])
    # With no stored scale, an nvfp4 layer needs all the tokens.
    assert ("tensor_parallel_degree" in server.status()["way"]["left_out"]) == (kind in ("nvfp4", "mixed"))
    assert sizes[1] < 0.9 * sizes[0] and (sizes[2] < 0.95 * sizes[0] or kind == "nvfp4")


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_hook_loras_that_differ_between_the_prompts(server, placement):
    def flow(config):
        built = Workflow(server, WAN, config)
        hooks = built.add("CreateHookLoraModelOnly", lora_name=with_lora(server)[0], strength_model=1.0)
        settings = {"strength": 1.0, "set_cond_area": "default", "hooks": hooks}
        built.positive = built.add("ConditioningSetProperties", cond_NEW=built.positive, **settings)
        return built.sample(steps=2)

    expected = flow(STOCK).run()
    assert distance(expected, Workflow(server, WAN, STOCK).sample(steps=2).run()) > 10 * TOLERANCE
    check(server, flow(PLACEMENTS[placement]), expected)


@pytest.mark.parametrize("node", ["TestReadsWeightInBlock", "TestCallsLaterLayer"])
@pytest.mark.parametrize("placement", ["sharded", "tensor parallel"])
def test_a_patch_that_uses_a_layer_outside_its_block_gets_it_with_its_lora(static_server, node, placement):
    server, name = static_server, with_lora(static_server)[0]
    expected = stock_result(server, Workflow(server, WAN, STOCK).lora(name).patch(node).sample())
    server.ask("TestForgetVerdicts", trusts=True)
    found = stock_result(server, Workflow(server, WAN, PLACEMENTS[placement]).lora(name).patch(node).sample())
    assert distance(found, expected) < TOLERANCE and server.status()["way"]["engine"] == "comfyui"


@pytest.mark.parametrize("name", ["CosmosT2V", "Kandinsky5", "Lumina2"])
def test_tensor_parallel_on_other_models(server, name):
    expected = architecture_flow(server, name, STOCK).sample().run()
    whole, cut = (check(server, architecture_flow(server, name, each).sample(), expected) for each in (TWO, TENSOR))
    assert cut["weight_bytes"] < 0.75 * whole["weight_bytes"] and server.status()["split"]["ulysses"] == 1


def test_variations_share_their_shards_while_each_skips_other_blocks(server):
    def flow(config):
        return Workflow(server, WAN, STOCK).apply(config).patch("ParallelDiTStepCache", threshold=0.9)

    each = [flow(TWO).sample(steps=6, seed=seed).run()[0] for seed in (5, 6)]
    both = flow(AXES["data"] | {"fsdp_degree": 2}).sample("ParallelDiTSampler", steps=6, variations=2)
    assert check(server, both, [torch.cat(each)])["fsdp"] == 2 and server.status()["split"]["teams"] == 2


@pytest.mark.slow
def test_the_ways_combine_on_four_workers(server):
    case = replace(CASES[WAN], shapes=((2, 16, 3, 10, 14),))
    name = with_lora(server)[0]
    expected = Workflow(server, case, STOCK).lora(name).sample().settled()
    for config in (
        SHARDED | {"ring_degree": 2},
        TWO | AXES["tensor"],
        SHARDED | AXES["tensor"],
        TENSOR | AXES["cfg"] | {"offload": "sequential"},
    ):
        check(server, Workflow(server, case, STOCK).lora(name).apply(config).sample(), expected)
