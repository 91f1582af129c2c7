"""The upscale model on the workers, against the stock node."""

import pytest

from support.cases import distance
from support.comfy import PromptError
from support.upscalers import queue
from support.workflow import STOCK

pytestmark = pytest.mark.comfyui

TWO = {"ulysses_degree": 2}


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
def test_a_model_that_is_more_than_its_weights_runs_as_stock_with_a_warning(static_server, change, reason):
    assert reason in check(static_server, TWO, (3, 20, 30, 3), change=change)[0]


def test_changed_weights_reach_the_workers(static_server):
    check(static_server, TWO, (3, 20, 30, 3))
    assert "runs as stock" not in check(static_server, TWO, (3, 20, 30, 3), change="weights")[0]


def test_a_picture_with_alpha_fails_as_it_does_in_stock(server):
    for config in (STOCK, TWO):
        with pytest.raises(PromptError, match="3 channels"):
            queue(server, config, (3, 20, 30, 4)).result()
