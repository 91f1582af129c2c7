"""ComfyUI loads a model in another way under each of its flags, with other values. Each way of ours follows it."""

import pytest

from support.cases import TOLERANCE, distance, rms_distance
from support.comfy import FP32, Server
from support.loras import lora, on_small_weights
from support.models import weights, write_deep_wan, write_model
from support.quantised import write_quantised
from support.virtual_gpu.machine import GB, PeerToPeer, VirtualGpus
from support.workflow import STOCK, Workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]

TWO = {"ulysses_degree": 2}
# Besides the two usual servers: ComfyUI's flags, and the machine's. From 89 on a GPU multiplies in fp8.
MODES = {
    "no flags": ((), {"capability": 89}),
    "highvram": ((*FP32, "--highvram"), {"peer_to_peer": PeerToPeer.ABSENT}),
    "lowvram in bf16": (("--lowvram", "--bf16-unet"), {"capability": 120, "peer_to_peer": PeerToPeer.ABSENT}),
}
USUAL = {"dynamic in fp32": "server", "static in fp32": "static_server"}
# The engine, and a patch. With the last of these, a patch that holds a block's own layers comes before Apply.
WAYS = {
    "plain": ("comfyui", None),
    "patched": ("comfyui", "TestBlockClosure"),
    "fallback": ("stock", "TestHoldsLock"),
    "applied": ("comfyui", "TestBlockForward"),
}
FILES = {"bf16": ("bf16", "default"), "bf16 as fp8": ("bf16", "fp8_e4m3fn"), "scaled fp8": ("legacy_fp8", "default")}


class Mode:
    def __init__(self, name, server):
        self.name, self.server, self.is_fp32 = name, server, name not in MODES or FP32[0] in MODES[name][0]
        halves = {key: each.bfloat16() for key, each in weights("wan_t2v").items()}
        write_model("wan_t2v", server.models / "mode_bf16.safetensors", halves)
        self.loras = [server.lora_file(each) for each in (lora("wan_t2v"), on_small_weights("wan_t2v"))]

    def flow(self, config, way, kind, weight_dtype="default", in_fp32=None):
        if not (path := self.server.models / f"mode_{kind}.safetensors").exists():
            write_quantised("wan_t2v", kind, path)
        flow = Workflow(self.server, "wan_t2v", STOCK if way == "applied" else config, path.name, weight_dtype)
        flow.lora(self.loras[0]).lora(self.loras[1], 0.5)
        if self.is_fp32 if in_fp32 is None else in_fp32:
            flow.in_fp32()
        if patch := WAYS[way][1]:
            flow.patch(patch)
        return (flow.apply(config) if way == "applied" and config else flow).sample(steps=2)

    def check(self, way, kind, weight_dtype="default", config=TWO):
        """Returns the status."""
        expected = self.flow(STOCK, way, kind, weight_dtype).settled()
        exact = None if self.is_fp32 else self.flow(STOCK, way, kind, weight_dtype, in_fp32=True).settled()
        for ours in self.flow(config, way, kind, weight_dtype).twice():
            if exact is None:
                assert distance(ours, expected) < TOLERANCE
            else:
                # Two runs that each round as stock does are 1.4 times as far from each other as from the exact one.
                assert rms_distance(ours, expected) < 2 * rms_distance(expected, exact)
        status = self.server.status()
        assert status["way"]["engine"] == WAYS[way][0], status["way"]
        return status


@pytest.fixture(scope="module", params=[*USUAL, *MODES])
def mode(request, tmp_path_factory):
    if request.param in USUAL:
        yield Mode(request.param, request.getfixturevalue(USUAL[request.param]))
        return
    (flags, machine), folder = MODES[request.param], tmp_path_factory.mktemp("mode")
    with Server(folder, *flags, gpus=VirtualGpus(folder, **machine)) as server:
        yield Mode(request.param, server)


@pytest.mark.sampled
@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("way", WAYS)
def test_a_file_with_loras_gives_stocks_result(mode, way, file):
    mode.check(way, *FILES[file])


@pytest.mark.parametrize("way", ["plain", "applied"])
def test_offloading_frees_the_gpus_and_changes_no_value(mode, way):
    status = mode.check(way, *FILES["scaled fp8"], config=TWO | {"offload": "sequential"})
    assert status["models"][-1]["offloaded"] == 1


def test_fp8_halves_the_memory_after_apply_too(mode):
    default, fp8 = (
        mode.flow(TWO, "applied", "bf16", dtype).run() and mode.server.status()["models"][-1]["weight_bytes"]
        for dtype in ("default", "fp8_e4m3fn")
    )
    assert fp8 < (0.3 if mode.is_fp32 else 0.55) * default


def test_the_gpus_own_kernels_are_used_where_stock_uses_them(mode):
    if mode.is_fp32:
        pytest.skip("these GPUs have none")
    # Under dynamic VRAM, stock multiplies in fp8 only a weight that the file has so.
    files = [("bf16", "fp8_e4m3fn_fast"), ("plain_e4m3fn", "fp8_e4m3fn_fast"), ("mxfp8",)]
    for file in files:
        mode.check("plain", *file)


def test_nvfp4_takes_its_inputs_scale_from_all_the_tokens(mode):
    if mode.name != "lowvram in bf16":
        pytest.skip("only these GPUs multiply in fp4")
    write_quantised("wan_t2v", "nvfp4", path := mode.server.models / "mode_nvfp4.safetensors")
    stock, ours = (
        Workflow(mode.server, "wan_t2v", config, path.name).in_fp32().sample(steps=1, cfg=1.0).twice()
        for config in (STOCK, TWO)
    )
    assert max(map(rms_distance, ours, stock)) < TOLERANCE


def test_under_highvram_comfyuis_gpu_never_holds_the_model(mode):
    if mode.name != "highvram":
        pytest.skip("only --highvram keeps a model on the GPU")
    server, gpus = mode.server, mode.server.gpus
    size = (path := write_deep_wan(server.models / "deep.safetensors")).stat().st_size

    def flow(config):
        return Workflow(server, "wan_t2v", config, path.name).patch("TestBlockClosure")

    expected = flow(STOCK).sample(steps=1).run()
    applied = flow(STOCK).apply(TWO | {"offload": "sequential"}).sample(steps=1)
    assert all(distance(each, expected) < TOLERANCE for each in applied.twice())
    assert max(gpus.used()) < size / 2
    try:
        gpus.resize([0.9 * size] * 2)
        assert all(distance(each, expected) < TOLERANCE for each in flow(TWO).sample(steps=1).twice())
        assert server.status()["way"]["engine"] == "comfyui"
    finally:
        gpus.resize([24 * GB] * 2)


@pytest.mark.parametrize("way", WAYS)
def test_under_cpu_too(cpu_server, way):
    Mode("cpu", cpu_server).check(way, *FILES["scaled fp8"], config=TWO | {"offload": "sequential"})
