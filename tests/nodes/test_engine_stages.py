"""PipeFusion on ComfyUI's own classes."""

import pytest

from support.architectures import flow as architecture_flow
from support.cases import AXES, CASES, TOLERANCE, distance
from support.comfy import PromptError
from support.loras import lora
from support.workflow import STOCK, Workflow

pytestmark = pytest.mark.comfyui

WAN, STAGES = "wan_t2v", AXES["pipefusion"] | {"num_pipeline_patch": 3}
EXACT = STAGES | {"warmup_steps": 9}
MODELS = {
    "one list, with a LoRA": lambda server: Workflow(server, WAN, STOCK).lora(lora(CASES[WAN].model)),
    "two lists that are joined": lambda server: Workflow(server, "flux_schnell", STOCK),
    "a list between another's blocks": lambda server: architecture_flow(server, "WAN21_Vace", STOCK),
    "refiners": lambda server: architecture_flow(server, "Kandinsky5", STOCK),
}


def left_out(server):
    way = server.status()["way"]
    assert way["engine"] == "comfyui", way
    return way["left_out"]


@pytest.mark.parametrize("model", MODELS)
def test_it_is_exact_in_its_warm_up_and_near_after_it(server, model):
    stock = MODELS[model](server).sample(steps=4).settled()
    assert all(distance(each, stock) < TOLERANCE for each in MODELS[model](server).apply(EXACT).sample(steps=4).twice())
    first, second = MODELS[model](server).apply(STAGES | {"warmup_steps": 2}).sample(steps=4).twice()
    assert distance(first, second) < TOLERANCE < distance(first, stock) < 0.5
    assert "PipeFusion" not in left_out(server)


@pytest.mark.rotating("more processes")
@pytest.mark.parametrize("other", [AXES["cfg"], AXES["tensor"], AXES["ulysses"] | {"fsdp_degree": 2}], ids=str)
def test_another_axis_inside_each_stage_changes_nothing(server, other):
    flows = (Workflow(server, WAN, STOCK).apply(STAGES | {"num_pipeline_patch": 2} | each) for each in ({}, other))
    assert distance(*(each.sample(steps=3).run() for each in flows)) < TOLERANCE
    assert "PipeFusion" not in left_out(server)


def test_each_stage_holds_only_its_own_blocks(server):
    def held(config):
        architecture_flow(server, "Flux", STOCK).apply(config).sample().run()
        return server.status()["models"][-1]["weight_bytes"]

    assert held(EXACT) < 0.85 * held(AXES["ulysses"])


def test_under_another_packs_code_the_workers_share_out_the_tokens_and_say_so(server):
    stock, flow = Workflow(server, WAN, STOCK), Workflow(server, WAN, STOCK).apply(STAGES)
    model, expected = flow.model, stock.patch("TestBlockClosure").sample().run()
    assert distance(flow.patch("TestBlockClosure").sample().run(), expected) < TOLERANCE
    assert "another pack's code" in left_out(server)["PipeFusion"]
    flow.model = model
    flow.sample().run()
    assert "PipeFusion" not in left_out(server)


def test_stages_that_do_not_add_up_are_refused(server):
    with pytest.raises(PromptError, match=r"attn_layer_num_for_pp adds up to 5 blocks.*Set it to 1,1"):
        Workflow(server, WAN, STOCK).apply(STAGES | {"attn_layer_num_for_pp": "2,3"}).sample().run()
