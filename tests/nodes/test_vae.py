"""The parallel VAE under the stock encode and decode nodes."""

import functools
import re

import pytest

from support import vaes
from support.cases import TOLERANCE, distance
from support.comfy import PromptError
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

THREE = {"ulysses_degree": 3}
TILES = {"tile_size": 64, "overlap": 32, "temporal_size": 8, "temporal_overlap": 4}


@pytest.fixture
def vae_file(server):
    return functools.partial(vaes.write, server)


def run(*arguments, **options):
    return vaes.queue(*arguments, **options).result()


@pytest.mark.parametrize(
    ("kind", "node", "shape"),
    [
        ("wan21", "VAEDecode", (1, 16, 4, 7, 5)),
        ("wan21", "VAEDecode", (2, 16, 1, 4, 3)),
        ("wan21", "VAEDecode", (1, 16, 2, 2, 3)),
        ("wan21", "VAEEncode", (11, 61, 43, 3)),
        ("wan21", "VAEEncode", (1, 33, 24, 3)),
        ("wan21", "VAEDecodeTiled", (1, 16, 3, 13, 9)),
        ("wan21", "VAEEncodeTiled", (9, 104, 72, 3)),
        ("wan22", "VAEDecode", (1, 48, 3, 5, 3)),
        ("wan22", "VAEDecode", (1, 48, 1, 4, 3)),
        ("wan22", "VAEEncode", (10, 83, 48, 3)),
        ("wan22", "VAEEncode", (1, 64, 48, 3)),
        ("flux", "VAEDecode", (2, 16, 11, 7)),
        ("flux", "VAEDecode", (1, 16, 1, 3)),
        ("wan21", "VAEDecode", (1, 16, 2, 3, 200)),
        ("flux", "VAEEncode", (1, 59, 41, 3)),
        ("flux", "VAEDecodeTiled", (1, 16, 13, 9)),
        ("sd", "VAEDecode", (1, 4, 5, 7)),
        ("sd", "VAEEncode", (2, 40, 24, 3)),
        ("flux2", "VAEDecode", (1, 128, 5, 3)),
        ("flux2_diffusers", "VAEDecode", (1, 128, 4, 3)),
        ("flux2_diffusers", "VAEEncode", (1, 67, 32, 3)),
        ("minimax", "VAEDecode", (1, 24, 12, 9, 5)),
        ("minimax", "VAEDecodeTiled", (1, 24, 1, 3, 3)),
        ("ltx20", "VAEDecodeTiled", (1, 128, 3, 6, 4)),
        ("ltx23", "VAEDecodeTiled", (1, 128, 2, 4, 4)),
        ("ltx20", "VAEDecode", (1, 128, 2, 7, 3)),
        ("ltx23", "VAEEncode", (9, 160, 96, 3)),
        ("ltx_noisy", "VAEDecode", (1, 128, 2, 7, 3)),
        ("ltx_noisy", "VAEDecodeTiled", (1, 128, 1, 6, 6)),
        ("minimax", "VAEEncode", (1, 64, 96, 3)),
        ("hunyuan", "VAEDecode", (1, 16, 3, 7, 4)),
        ("hunyuan", "VAEEncode", (5, 56, 32, 3)),
        ("hunyuan15", "VAEDecode", (1, 32, 3, 5, 3)),
        ("hunyuan15", "VAEEncode", (5, 80, 48, 3)),
        ("cogvideox", "VAEDecode", (1, 16, 5, 7, 4)),
        ("cogvideox", "VAEDecode", (1, 16, 1, 5, 3)),
        ("cogvideox", "VAEEncode", (9, 56, 32, 3)),
    ],
)
@pytest.mark.rotating("VAEs")
def test_the_result_is_stocks(server, vae_file, kind, node, shape):
    skip_unless_host_has(kind)
    options = TILES | ({"tile_size": 128, "temporal_size": 16} if "ltx" in kind else {}) if "Tiled" in node else {}
    logged, stock = len(server.log()), run(server, vae_file(kind), STOCK, node, shape, **options)
    ours = vaes.queue(server, vae_file(kind), THREE, node, shape, **options)
    assert stock[0].std() > 0.02
    assert max(distance(ours.result(), stock), distance(ours.again(), stock)) < TOLERANCE
    assert "runs as stock" not in server.log()[logged:]
    status = server.status()
    assert status["models"][-1]["name"] == vae_file(kind) and len(status["workers"]) == 3
    # MiniMax H3's VAE decodes in tiles of its own.
    if not options and (kind, node) != ("minimax", "VAEDecode"):
        assert status["workers"][0]["sent_bytes"], "it was not split into bands"
    # Flux's last tiles are fewer than the workers, and so are split into bands.
    if options and kind == "wan21":
        assert all(worker["compute_seconds"] and not worker["sent_bytes"] for worker in status["workers"])


def test_with_no_config_it_uses_the_workers_that_are_running(server, vae_file):
    run(server, vae_file("wan21"), THREE, "VAEDecode", (1, 16, 1, 4, 3))
    workers = server.pids()
    run(server, vae_file("sd"), {}, "VAEDecode", (1, 4, 4, 3))
    assert server.pids() == workers and server.status()["models"][-1]["name"] == "sd.safetensors"


def test_with_no_config_it_starts_the_workers_of_a_model_that_runs_after_it(server, vae_file):
    server.request("/parallel_dit/release", {})
    flow, logged = Workflow(server, "wan_t2v", {"ulysses_degree": 3}), len(server.log())
    flow.nodes[flow.nodes[flow.model[0]]["inputs"]["config"][0]]["inputs"]["ulysses_degree"] = flow.add(
        "PrimitiveInt", value=3
    )
    vae = flow.add("ParallelDiTVAELoader", vae_name=vae_file("wan21"))
    flow.latent = flow.add("VAEEncode", pixels=flow.add("VAEDecode", samples=flow.latent, vae=vae), vae=vae)
    flow.sample().run()
    assert re.findall(r"(\d) worker\(s\) started", server.log()[logged:]) == ["3"]


def test_a_latent_of_another_model_is_an_error_and_the_workers_are_kept(server, vae_file):
    run(server, vae_file("sd"), THREE, "VAEDecode", (1, 4, 4, 3))
    workers = server.pids()
    with pytest.raises(PromptError, match=r"16 channels, but this VAE reads 4.*own VAE"):
        run(server, vae_file("sd"), THREE, "VAEDecode", (1, 16, 4, 3))
    assert server.pids() == workers


def test_a_vae_that_cannot_be_split_runs_as_stock_and_the_log_says_so(server):
    ours, stock = (run(server, "pixel_space", config, "VAEDecode", (1, 3, 8, 8)) for config in (THREE, STOCK))
    assert distance(ours, stock) == 0
    assert "the VAE in pixel_space runs as stock" in server.log()
