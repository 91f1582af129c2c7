"""ComfyUI and the workers on the same devices."""

import pytest

from support import stand_ins
from support.cases import TOLERANCE, distance
from support.comfy import PromptError, Server
from support.loras import lora
from support.workflow import STOCK, Workflow

pytestmark = pytest.mark.comfyui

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
        ("comfyui needs everything", [], []),
        ("the workers need everything", [], [OLD, NEW]),
    ],
)
def test_each_makes_room_for_the_other_and_the_oldest_goes_first(server, action, comfyuis, ours):
    result, left = three_models(server, TWO, action)
    assert left == (comfyuis, ours)
    assert distance(result, three_models(server, STOCK)[0]) < TOLERANCE


@pytest.mark.parametrize("patch", [None, "TestBlockClosure"], ids=["family engine", "ComfyUI engine"])
def test_a_little_room_for_comfyui_costs_a_part_of_the_model_which_comes_back(server, patch):
    def run(config):
        flow = Workflow(server, "wan_t2v", config).lora(name)
        (flow.patch(patch) if patch else flow).sample(steps=1)
        if config:
            flow.latent = flow.add("TestMemory", latent=flow.latent, action="comfyui needs a little", name="left")
        return flow.sample(steps=1, denoise=0.5).run()

    name, start = server.lora_file(lora("wan_t2v")), len(server.log())
    server.request("/parallel_dit/release", {})
    assert distance(run(TWO), run(STOCK)) < TOLERANCE
    assert server.download("left")[1] == ["wan_t2v.safetensors"]
    assert "wan_t2v.safetensors gave up 0.00 GB on cpu" in server.log()[start:]


def test_with_no_second_gpu_the_text_encoder_stays_and_the_log_says_so(server):
    stand_ins.write(server)

    def run(is_moved):
        flow = Workflow(server, "wan_t2v", TWO)
        clip = flow.add("CLIPLoader", clip_name="umt5_xxl_fp8_e4m3fn_scaled.safetensors", type="wan")
        clip = flow.add("ParallelDiTCLIPDevice", clip=clip) if is_moved else clip
        flow.positive = flow.add("CLIPTextEncode", clip=clip, text="a fox")
        return flow.sample(steps=1, cfg=1.0).run()

    assert distance(run(True), run(False)) == 0
    assert "the text encoder stays where it is" in server.log()


@pytest.mark.rotating("more processes")
@pytest.mark.slow
def test_with_no_config_a_model_that_does_not_fit_still_runs_and_the_log_says_how(tmp_path):
    with Server(tmp_path, environment={"PARALLEL_DIT_MEMORY_GB": "0.027"}) as server:
        ours = Workflow(server, "flux_schnell", {}).sample().run()
        (model,) = server.status()["models"]
        assert model["fsdp"] > 1 or model["offloaded"] > 0
        assert "flux_schnell.safetensors needs 0.03 GB on each device" in server.log()
        assert distance(ours, Workflow(server, "flux_schnell", STOCK).sample().run()) < TOLERANCE
        engine = [
            Workflow(server, "flux_schnell", each).patch("TestAttentionClosures").sample().run() for each in (STOCK, {})
        ]
        assert distance(*engine) < TOLERANCE
        assert 0 < server.status()["models"][-1]["offloaded"] < 1
        with pytest.raises(PromptError, match=r"TestGuideByGradient .* Nor can it as stock: it takes 0.0\d GB"):
            Workflow(server, "flux_schnell", TWO | {"fsdp_degree": 2}).patch("TestGuideByGradient").sample().run()
