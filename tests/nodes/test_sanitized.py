"""ComfyUI's models and VAEs, on workers that run under torch's stream sanitizer."""

import pytest

from support import vaes
from support.cases import TOLERANCE, distance
from support.comfy import Server
from support.loras import lora
from support.virtual_gpu.machine import VirtualGpus
from support.workflow import STOCK, Workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

TWO = {"ulysses_degree": 2}


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory, faults):
    folder = tmp_path_factory.mktemp("sanitized")
    variables = faults.environment | {"TEST_AS_IF_FULL_SIZE": "1", "TEST_CONV3D": "1"}
    with Server(folder, "--fp32-unet", gpus=VirtualGpus(folder, is_sanitized=True), environment=variables) as server:
        yield server


@pytest.mark.parametrize(
    "config",
    [TWO, {"ring_degree": 2}, TWO | {"exchange": "keys", "offload": "sequential"}, TWO | {"fsdp_degree": 2}],
    ids=["ulysses", "ring", "keys and offloaded", "sharded"],
)
def test_exchanges_and_paging(sanitized, config):
    name = sanitized.lora_file(lora("wan_t2v"))
    stock, ours = (
        Workflow(sanitized, "wan_t2v", each).lora(name).patch("TestBlockClosure") for each in (STOCK, config)
    )
    assert distance(ours.sample(steps=2).run(), stock.sample(steps=2).settled()) < TOLERANCE
    assert sanitized.gpus.take_races() == ""


@pytest.mark.parametrize("config", [TWO | {"fsdp_degree": 2}, {"ring_degree": 2}, {"tensor_parallel_degree": 2}])
def test_replayed_blocks_with_their_early_sends(sanitized, config):
    expected = Workflow(sanitized, "wan_t2v", STOCK).sample(steps=2).run()
    assert distance(Workflow(sanitized, "wan_t2v", STOCK).apply(config).sample(steps=2).run(), expected) < TOLERANCE
    assert (sanitized.status()["way"]["left_out"], sanitized.gpus.take_races()) == ({}, "")


def test_torch_compile_model_has_the_weights_loaded_statically_and_offloaded(sanitized):
    expected = Workflow(sanitized, "wan_t2v", STOCK).patch("TestBlockClosure").sample(steps=2).run()
    flow = Workflow(sanitized, "wan_t2v", TWO | {"offload": "sequential"}).patch("TestBlockClosure")
    flow.patch("TorchCompileModel", backend="cudagraphs").sample(steps=2)
    assert all(distance(each, expected) < TOLERANCE for each in flow.twice())
    assert (sanitized.status()["way"]["engine"], sanitized.gpus.take_races()) == ("comfyui", "")


def test_a_vae_stays_in_bands_where_stock_calls_cudnn_directly(sanitized, faults):
    faults.set("skip", "conv3d")
    file = vaes.write(sanitized, "wan21")
    stock, ours = (vaes.queue(sanitized, file, each, "VAEDecode", (1, 16, 2, 4, 3)).result() for each in (STOCK, TWO))
    # Four times bf16's precision.
    assert distance(ours, stock) < 0.032
    assert faults.reached() and sanitized.gpus.take_races() == ""
