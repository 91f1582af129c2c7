"""ComfyUI and the workers on the same devices."""

import pytest

from support.cases import TOLERANCE, distance
from support.comfy import PromptError, Server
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
        ("comfyui needs a little", ["WAN21"], [NEW]),
        ("comfyui needs everything", [], []),
        ("the workers need everything", [], [OLD, NEW]),
    ],
)
def test_each_makes_room_for_the_other_and_the_oldest_goes_first(server, action, comfyuis, ours):
    result, left = three_models(server, TWO, action)
    assert left == (comfyuis, ours)
    assert distance(result, three_models(server, STOCK)[0]) < TOLERANCE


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
