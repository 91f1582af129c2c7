"""The upscale model on the workers, against the stock node."""

import pytest
import torch
from safetensors.torch import save_file

from support.cases import Case, distance
from support.comfy import PromptError, wait_until
from support.models import weight
from support.workflow import STOCK, Workflow

pytestmark = pytest.mark.comfyui

TWO = {"ulysses_degree": 2}


def model_file(server, kind="compact"):
    from spandrel.architectures import ESRGAN, Compact

    path = server.folder / "models" / "upscale_models" / {"compact": "compact.safetensors", "esrgan": "old é.pth"}[kind]
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        sizes = {"compact": {"num_feat": 8, "num_conv": 2, "upscale": 2}}
        model = Compact.Compact(**sizes[kind]) if kind in sizes else ESRGAN.ESRGAN(num_filters=4, num_blocks=1, scale=1)
        tensors = {name: weight(name, each.shape) / 2 for name, each in model.state_dict().items()}
        (save_file if kind == "compact" else torch.save)(tensors, path)
    return path.name


def queue(server, config, shape, kind="compact", change=None):
    flow = Workflow(server, Case("wan_t2v", 1, (shape,)), STOCK)
    model = flow.add("UpscaleModelLoader", model_name=model_file(server, kind))
    model = flow.add("TestChangeUpscaler", upscale_model=model, change=change) if change else model
    link = {"config": flow.add("ParallelDiTConfig", devices="cpu", **config)} if config else {}
    node = "ImageUpscaleWithModel" if config is STOCK else "ParallelDiTImageUpscale"
    image = flow.add(node, upscale_model=model, image=flow.add("TestAsImage", latent=flow.latent), **link)
    flow.latent = flow.add("TestAsLatent", image=image)
    return flow.queue()


def check(server, config, *arguments, **options):
    """Returns what the log gained."""
    start, ours = len(server.log()), queue(server, config, *arguments, **options).result()
    log, status = server.log()[start:], server.status()
    expected = queue(server, STOCK, *arguments, **options).result()
    assert distance(ours, expected) < 1e-6 and expected[0].std() > 0.02
    return log, status


@pytest.mark.parametrize(
    ("kind", "shape", "config"),
    [("compact", (1, 1001, 530, 3), TWO), ("compact", (27, 21, 17, 3), {}), ("esrgan", (2, 9, 515, 3), TWO)],
    ids=["tiles", "frames", "a pickled file"],
)
def test_the_workers_share_frames_and_tiles_with_stocks_result(server, kind, shape, config):
    log, status = check(server, config, shape, kind)
    assert "runs as stock" not in log
    assert status["models"][-1]["family"] == {"compact": "RealESRGAN Compact", "esrgan": "ESRGAN"}[kind]
    assert min(each["compute_seconds"] for each in status["workers"]) > 0.1 * status["workers"][0]["compute_seconds"]


def test_one_tile_is_left_to_stock_with_no_warning(server):
    assert "Parallel DiT" not in check(server, TWO, (1, 20, 30, 3))[0]


@pytest.mark.parametrize(("change", "reason"), [("hook", "another node has patched it"), ("setting", "another result")])
def test_a_model_that_is_more_than_its_weights_runs_as_stock_with_a_warning(server, change, reason):
    assert reason in check(server, TWO, (3, 20, 30, 3), change=change)[0]


def test_changed_weights_reach_the_workers(server):
    check(server, TWO, (3, 20, 30, 3))
    assert "runs as stock" not in check(server, TWO, (3, 20, 30, 3), change="weights")[0]


def test_a_picture_with_alpha_fails_as_it_does_in_stock(server):
    for config in (STOCK, TWO):
        with pytest.raises(PromptError, match="3 channels"):
            queue(server, config, (3, 20, 30, 4)).result()


@pytest.mark.slow
def test_a_cancel_keeps_the_workers_and_the_next_prompt_runs(server):
    check(server, TWO, (3, 20, 30, 3))
    workers, flow = server.pids(), queue(server, TWO, (30, 500, 500, 3))
    wait_until(lambda: server.status()["state"] == "running")
    server.request("/interrupt", {})
    with pytest.raises(PromptError, match="interrupted"):
        flow.result()
    assert check(server, TWO, (3, 20, 30, 3))[1]["workers"] and server.pids() == workers
