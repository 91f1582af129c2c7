"""A worker's code on fake `cuda` tensors: no mixed devices, nothing left on the CPU, and no read by the host."""

import comfy_kitchen
import pytest
import torch

from comfyui_parallel_dit.benchmarks.one_rank import FreeLink
from comfyui_parallel_dit.dist_backend.attention.choice import KernelSelector
from comfyui_parallel_dit.dist_backend.models.families import all_families
from comfyui_parallel_dit.dist_backend.parallel.mesh import Mesh
from comfyui_parallel_dit.dist_backend.parallel.stats import CommStats
from comfyui_parallel_dit.dist_backend.planning.approximations import Approximations, AttentionMethod
from comfyui_parallel_dit.dist_backend.planning.cost import Split
from comfyui_parallel_dit.dist_backend.planning.placement import Placement
from comfyui_parallel_dit.dist_backend.protocol import messages as m
from comfyui_parallel_dit.dist_backend.protocol.codec import TensorRef, map_leaves
from comfyui_parallel_dit.dist_backend.weights.files import file_stamp
from comfyui_parallel_dit.dist_backend.weights.formats import FORMATS
from comfyui_parallel_dit.dist_backend.weights.model_spec import ModelSpec
from comfyui_parallel_dit.dist_backend.weights.patches import Patch
from comfyui_parallel_dit.dist_backend.weights.quantisation import PLAIN_FP8
from comfyui_parallel_dit.dist_backend.worker.constants import ConstantCache
from comfyui_parallel_dit.dist_backend.worker.device import Device
from comfyui_parallel_dit.dist_backend.worker.progress import Progress
from comfyui_parallel_dit.dist_backend.worker.registry import ModelRegistry
from support import recordings
from support.cases import CASES, CONFORMANCE
from support.fake_cuda import GpuMistake, fake_cuda
from support.models import seeded
from support.quantised import GGUF, SAFETENSORS, write_quantised

# The workers in all, and the settings of `Worker`.
WAYS = {
    "ulysses": (3, {"split": Split(ulysses=3)}),
    "ring, sharded": (2, {"split": Split(ring=2), "shards": 2}),
    "tensor, offloaded": (2, {"tensor": 2, "kept": 0.0}),
}
MORE_WAYS = {
    "one worker": (1, {}),
    "ring of three, in 8 bits": (6, {"split": Split(ring=3, ulysses=2), "in_8_bits": True}),
    "batch rows": (2, {"split": Split(rows=2)}),
    "pipefusion": (2, {"stages": 2, "chunks": 2}),
    "sharded and offloaded": (2, {"split": Split(ulysses=2), "shards": 2, "kept": 0.5}),
    "more workers than text": (16, {"split": Split(ulysses=16)}),
}


class CpuGenerator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


class Link(FreeLink):
    def split(self, members, is_for_weights=False):
        return Link(len(members[0]), self._device) if any(0 in ranks for ranks in members) else None

    def all_gather(self, incoming, outgoing, receive):
        return self.all_to_all(incoming, outgoing, receive, receive)


class Worker:
    """Rank 0, as the pool's messages would set it up."""

    is_warm = True

    def __init__(self, watch, path, workers=1, fast=(), tensor=1, stages=1, shards=1, kept=1.0, lora=None, **call):
        self.watch, self.call, device, progress = watch, call, Device("cuda:0"), Progress()
        self.mesh = Mesh(Link(workers, device.torch) if workers > 1 else None, device.torch, CommStats())
        kernels = KernelSelector(device.torch)
        # The check needs values.
        kernels.problem = lambda *call: None
        progress.checkpoint = self.checkpoint
        self.registry = ModelRegistry(device, kernels, self.mesh, progress)
        spec = ModelSpec(str(path), file_stamp(str(path)), torch.bfloat16, torch.bfloat16, fast)
        self.ask(m.Load("model", spec, tensor, stages))
        for message in lora or ():
            self.ask(message)
        self.ask(m.PlaceWeights("model", Placement(shards, kept)))
        self.model = self.registry["model"]
        # PipeFusion makes a pass for each patch.
        self.model._module.register_forward_pre_hook(lambda *args: setattr(watch, "is_in_blocks", False))

    def checkpoint(self, place, peers=None):
        self.watch.is_in_blocks = self.is_warm and place.startswith("in block")
        return True

    def ask(self, message):
        return self.registry.handlers()[type(message)][0](message)

    def run(self, inputs, entry="forward", **changes):
        settings = self.call | changes
        call = m.Execute("model", [inputs], settings.pop("split", Split()), entry=entry, **settings)
        try:
            return self.model.run(call, ConstantCache().fetch, self.mesh, print)
        finally:
            self.watch.is_in_blocks = False

    def sample(self, case, approximations=(None, None)):
        """Two steps: the second uses what the first has kept."""
        recording = RECORDINGS[case]
        inputs = {name: each if name in STAY_FP32 else in_bf16(each) for name, each in recording["inputs"].items()}
        if recording["texts"]:
            rows = [self.run(in_bf16(text), "preprocess_text_embeds") for text in recording["texts"]]
            inputs["context"] = torch.zeros(torch.cat(rows).shape, dtype=torch.bfloat16)
        for step, each in enumerate(approximations):
            remembered = {"states": [("prompt", 0)], "approximations": each and [each], "run_cache_bytes": 2**20}
            out = self.run(inputs, exact=not step or "chunks" not in self.call, **remembered)
            shapes = map_leaves(lambda tensor: (tensor.shape, tensor.device.type), out)
            assert shapes == map_leaves(lambda tensor: (tensor.shape, "cuda"), recording["output"])


STAY_FP32 = ("timestep", "positions", "given", "guide_places", "next_sigma")
RECORDINGS = {case: recordings.load(case) for case in CASES}


def in_bf16(tree):
    return map_leaves(
        lambda each: each.bfloat16() if torch.is_tensor(each) and each.is_floating_point() else each, tree
    )


def lora(merge=False, kind="lora"):
    """Two on some rows of a fused layer, and one on a whole layer."""
    tensors = {"up": seeded("up", 256, 4), "down": seeded("down", 4, 256), "magnitude": seeded("size", 256, 1)}
    held = {role: TensorRef(role) for role in ("up", "down", "magnitude")[: 3 if kind == "dora" else 2]}
    patches = {
        "double_blocks.0.img_attn.qkv.weight": [Patch("lora", held, 0.5, rows=[at, 256]) for at in (0, 512)],
        "double_blocks.1.img_attn.proj.weight": [Patch("lora", held, strength) for strength in (1.0, 0.3)],
    }
    return [m.StorePatchTensors("model", tensors), m.SetPatches("model", patches, list(tensors), merge)]


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")

    def path_of(kind):
        if not (folder / kind).exists():
            write_quantised("flux_dev", kind, folder / kind)
        return folder / kind

    return path_of


@pytest.fixture(autouse=True)
def a_gpu_with_every_format(monkeypatch):
    monkeypatch.setattr(comfy_kitchen.tensor.base, "get_cuda_capability", lambda: (10, 0))
    # A GPU's generator needs a driver.
    monkeypatch.setattr(torch, "Generator", CpuGenerator)
    monkeypatch.setattr(comfy_kitchen.tensor.int8, "get_cuda_capability", lambda: (10, 0))


@pytest.mark.rotating("recordings on a fake GPU")
@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_recorded_call(model_file, case):
    path = model_file(CASES[case].model)
    with fake_cuda() as watch:
        (worker := Worker(watch, path, WAYS["ulysses"][0], **WAYS["ulysses"][1])).sample(case)
    module = worker.model._module
    left = [
        name for name, each in (*module.named_parameters(), *module.named_buffers()) if each.numel() and each.is_cpu
    ]
    assert left == []


@pytest.mark.sampled
@pytest.mark.parametrize("way", list(WAYS)[1:])
@pytest.mark.parametrize("family", [each.name for each in all_families()])
def test_every_family_in_every_placement(model_file, family, way):
    path = model_file(CASES[CONFORMANCE[family]].model)
    with fake_cuda() as watch:
        Worker(watch, path, WAYS[way][0], **WAYS[way][1]).sample(CONFORMANCE[family], [None])


@pytest.mark.sampled
@pytest.mark.parametrize("way", MORE_WAYS)
@pytest.mark.parametrize("case", ["flux_kontext", "ltx25_guides"])
def test_every_other_axis(model_file, case, way):
    path = model_file(CASES[case].model)
    with fake_cuda() as watch:
        Worker(watch, path, MORE_WAYS[way][0], **MORE_WAYS[way][1]).sample(case)


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("kind", [*SAFETENSORS, *GGUF])
@pytest.mark.parametrize(
    ("fast", "merge", "placement"),
    [((), False, {"kept": 0.0}), ((*FORMATS, PLAIN_FP8), False, {"shards": 2}), ((), True, {})],
    ids=["offloaded", "sharded with fast kernels", "merged"],
)
def test_every_format_with_a_lora_in_every_placement(quantised, kind, fast, merge, placement):
    path = quantised(kind)
    with fake_cuda() as watch:
        worker = Worker(watch, path, 2, fast, lora=lora(merge), split=Split(ulysses=2), **placement)
        # comfy-kitchen copies a format's rotation to the GPU once, at its first use.
        for worker.is_warm in (False, True)[kind not in ("int8_convrot", "w4a4", "w4a8") :]:
            worker.sample("flux_dev", [None])


def test_a_patch_that_rebuilds_its_matrix_at_each_step(quantised):
    path = quantised("fp8")
    with fake_cuda() as watch:
        Worker(watch, path, lora=lora(kind="dora")).sample("flux_dev", [None])


@pytest.mark.parametrize(
    "steps",
    [
        [Approximations(broadcast=(2, 2))] * 2,
        [
            Approximations(window=4, methods=[int(method)] * 4)
            for method in (AttentionMethod.KEEP_RESIDUAL, AttentionMethod.WINDOW)
        ],
        [Approximations(window=4, prompt_half=0)] * 2,
    ],
    ids=["broadcast", "window", "calibration"],
)
def test_the_lossy_methods_that_decide_nothing(model_file, steps):
    path = model_file("flux_dev")
    with fake_cuda() as watch:
        Worker(watch, path, 2, split=Split(ulysses=2)).sample("flux_dev", steps)


def test_the_first_block_cache_is_the_one_read_that_a_forward_makes(model_file):
    path = model_file("flux_dev")
    with fake_cuda() as watch, pytest.raises(GpuMistake, match="reads the GPU's values") as error:
        Worker(watch, path).sample("flux_dev", [Approximations(first_block=0.1)] * 2)
    assert any(each.name == "may_skip" for each in error.traceback)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda x: x + torch.ones(3), "mixes devices"),
        (lambda x: x[torch.arange(2)], "mixes devices"),
        (lambda x: torch.ones(3).exp(), "left on the CPU"),
        (lambda x: torch.ones(3).to(x.device), "host wait"),
        *((read, "reads the GPU's values") for read in (torch.Tensor.cpu, lambda x: x.tolist(), torch.unique)),
        *(
            (read, "reads the GPU's values")
            for read in (lambda x: float(x[0]), lambda x: x[x > 0], lambda x: x.any() and 1)
        ),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_each_kind_of_mistake_is_caught(mistake, complaint, inference):
    with fake_cuda() as watch, torch.inference_mode(inference), pytest.raises(GpuMistake, match=complaint):
        watch.is_in_blocks = True
        mistake(torch.ones(3, device="cuda"))
