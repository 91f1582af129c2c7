"""ComfyUI and the workers on the same devices."""

import re

import pytest

from support import stand_ins
from support.cases import TOLERANCE, distance
from support.comfy import FP32, PromptError, Server
from support.loras import lora
from support.models import write_deep_wan
from support.nodes import residuals
from support.virtual_gpu.machine import GB
from support.workflow import STOCK, Workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

TWO = {"ulysses_degree": 2}
OLD, NEW = "wan21_i2v.safetensors", "wan22_i2v.safetensors"


def three_models(server, config, action=None):
    """A stock model samples, then two of `config`'s; then the action; then the first of those two again."""
    flow = Workflow(server, "wan22_i2v", STOCK, "wan21_flf").sample(steps=1)
    flow.config = config
    models = [flow.load(name) for name in ("wan21_i2v", "wan22_i2v")]
    for model in models:
        flow.sample(model=model, steps=1, denoise=0.7)
    name = server.new_name()
    if action:
        flow.latent = flow.add("TestMemory", latent=flow.latent, action=action, name=name)
    flow.model = models[0]
    return flow.sample(steps=1, denoise=0.5).run(), action and server.download(name)


@pytest.mark.parametrize(
    ("action", "comfyuis", "ours"),
    [
        ("comfyui needs a little", ["WAN21"], [OLD, NEW]),
        ("comfyui needs everything", [], [OLD, NEW]),
        ("the workers need everything", [], [OLD, NEW]),
    ],
)
def test_each_makes_room_for_the_other_and_the_oldest_goes_first(server, action, comfyuis, ours):
    result, left = three_models(server, TWO, action)
    assert left[:2] == (comfyuis, ours)
    assert (left[2][0] == 0) == (action == "comfyui needs everything") and left[2][1], "only GPU 0's worker gives way"
    assert distance(result, three_models(server, STOCK)[0]) < TOLERANCE


@pytest.mark.parametrize("patch", [None, "TestBlockClosure"], ids=["plain", "patched"])
def test_a_little_room_for_comfyui_costs_a_part_of_the_model_which_comes_back(server, patch):
    def run(config):
        flow = Workflow(server, "wan_t2v", config).lora(name)
        # Stock may make the first step, to check the patch.
        (flow.patch(patch) if patch else flow).sample(steps=2)
        if config:
            flow.latent = flow.add("TestMemory", latent=flow.latent, action="comfyui needs a little", name="left")
        return flow.sample(steps=1, denoise=0.5).run()

    name, start = server.lora_file(lora("wan_t2v")), len(server.log())
    server.request("/parallel_dit/release", {})
    assert distance(run(TWO), run(STOCK)) < TOLERANCE
    assert server.download("left")[1] == ["wan_t2v.safetensors"]
    assert re.search(r"wan_t2v.safetensors gave up (under )?\d MB on cuda:0", server.log()[start:])


def test_the_text_encoder_goes_to_a_gpu_that_has_no_worker(server):
    stand_ins.write(server)

    def run(is_moved):
        flow = Workflow(server, "wan_t2v", TWO)
        clip = flow.add("CLIPLoader", clip_name="umt5_xxl_fp8_e4m3fn_scaled.safetensors", type="wan")
        clip = flow.add("ParallelDiTCLIPDevice", clip=clip) if is_moved else clip
        flow.positive = flow.add("CLIPTextEncode", clip=clip, text="a fox")
        return flow.sample(steps=1, cfg=1.0).run()

    assert distance(run(False), run(True)) == 0
    assert "the text encoder goes on GPU 2" in server.log()
    assert server.gpus.used(server.process.pid)[2]


def test_each_worker_has_a_context_only_on_its_own_gpu(server):
    Workflow(server, "wan_t2v", TWO | {"devices": "3,1"}).patch("TestNamesItsGpu").sample().run()
    assert server.status()["way"]["engine"] == "comfyui"
    assert [server.gpus.contexts(pid) for pid in server.pids()] == [[3], [1]]


def left_loaded(flow):
    """The classes of the models that ComfyUI has on its GPU after the workflow's samplers."""
    flow.latent = flow.add("TestMemory", latent=flow.latent, action="nothing", name=(name := flow.server.new_name()))
    try:
        flow.run()
    finally:
        flow.server.ask("TestUndoPatches")
    return flow.server.download(name)[0]


@pytest.fixture
def resized(server):
    yield lambda *megabytes: server.gpus.resize([each * 2**20 for each in megabytes] + [24 * GB] * 2)
    server.gpus.resize([24 * GB] * 4)


def test_making_room_unloads_an_earlier_model_and_not_the_runs_controlnet(server, resized):
    flow = Workflow(server, "flux_dev", STOCK).sample(steps=1)
    flow.config = TWO
    flow.model = flow.load("flux_dev")
    residuals(flow, "Flux.1")
    resized(1000, 1000)
    assert left_loaded(flow.sample(steps=1)) == ["Residuals"]


@pytest.mark.parametrize(("cfg", "is_offloaded"), [(1.0, False), (3.0, True)])
def test_the_engine_leaves_room_for_the_rows_that_a_call_has(server, cfg, is_offloaded):
    flow = Workflow(server, "wan_t2v", TWO).patch("TestActivationEstimate", gigabytes=30.0).patch("TestBlockClosure")
    try:
        flow.sample(steps=1, cfg=cfg).run()
        assert (server.status()["models"][-1]["offloaded"] > 0) == is_offloaded
    finally:
        server.ask("TestUndoPatches")


@pytest.mark.parametrize(("cfg", "both_stay"), [(1.0, True), (3.0, False)])
def test_a_fallback_in_mid_call_makes_room_for_that_calls_rows(static_server, cfg, both_stay):
    flow = Workflow(static_server, "wan_t2v", STOCK).sample(steps=1)
    flow.config = TWO
    flow.model = flow.load("wan_t2v")
    flow.patch("TestActivationEstimate", gigabytes=15.0).patch("TestHoldsLock")
    assert (left_loaded(flow.sample(steps=1, cfg=cfg)) == ["WAN21"] * 2) == both_stay


@pytest.mark.parametrize("patch", [None, "TestBlockClosure"], ids=["plain", "patched"])
def test_on_cards_that_are_too_small_a_model_still_runs_and_the_log_says_how(server, resized, patch):
    file, name = write_deep_wan(server.models / f"deep_{patch}.safetensors").name, server.lora_file(lora("wan_t2v"))

    def flow(config):
        made = Workflow(server, "wan_t2v", config, file).lora(name)
        return (made.patch(patch) if patch else made).sample(steps=1, cfg=1.0)

    expected = flow(STOCK).run()
    # A worker leaves 800 MB alone. So the first size holds a part of the model, and the second none of it.
    for megabytes in (880, 300):
        resized(megabytes, megabytes)
        start = len(server.log())
        assert all(distance(each, expected) < TOLERANCE for each in flow(TWO).twice())
        model = server.status()["models"][-1]
        assert model["fsdp"] > 1 or model["offloaded"] > 0
        assert not re.search(r"-[\d.]+ [GM]B", server.log()[start:])
    assert patch or "room for under 1 MB, so it will be 100% offloaded" in server.log()[start:]


def test_a_sharded_model_that_fits_on_no_card_is_not_left_to_stock(server, resized):
    resized(90, 90)
    flow = Workflow(
        server, "wan_t2v", TWO | {"fsdp_degree": 2}, write_deep_wan(server.models / "deep.safetensors").name
    )
    with pytest.raises(PromptError, match=r"TestGuideByGradient .* Nor can it run as stock: it takes 1\d\d MB"):
        flow.patch("TestGuideByGradient").sample().run()


@pytest.mark.rotating("more processes")
def test_a_limit_on_memory_holds_with_no_config(tmp_path):
    with Server(tmp_path, *FP32, environment={"PARALLEL_DIT_MEMORY_GB": "0.027"}) as server:
        ours = Workflow(server, "flux_schnell", {}).sample().run()
        (model,) = server.status()["models"]
        assert model["fsdp"] > 1 or model["offloaded"] > 0
        assert re.search(r"flux_schnell.safetensors needs \d\d? MB on each device", server.log())
        assert distance(ours, Workflow(server, "flux_schnell", STOCK).sample().run()) < TOLERANCE
