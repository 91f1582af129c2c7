"""Workers under torch's stream sanitizer: each use of a tensor waits for other streams, and the host never waits."""

import contextlib
import functools
from dataclasses import replace

import pytest
import torch

from comfyui_parallel_dit.dist_backend.errors import WorkerError
from comfyui_parallel_dit.dist_backend.models.families import all_families
from comfyui_parallel_dit.dist_backend.planning.approximations import Approximations, AttentionMethod
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import ModelSpec, Pool
from comfyui_parallel_dit.dist_backend.pool.link_settings import TRANSPORT_VARIABLE
from comfyui_parallel_dit.dist_backend.weights.formats import FORMATS
from comfyui_parallel_dit.dist_backend.weights.patches import Merge, Patch
from support import recordings
from support.cases import CASES, CONFORMANCE, TOLERANCE, distance
from support.faults import Faults
from support.models import seeded
from support.quantised import GGUF, SAFETENSORS, write_quantised
from support.steps import job
from support.virtual_gpu.machine import PeerToPeer, VirtualGpus

pytestmark = pytest.mark.slow

on_two = functools.partial(Plan, ("cuda:0", "cuda:1"), by_speed=False)
ULYSSES = on_two(2)
PLANS = {
    "ulysses": ULYSSES,
    "ring": on_two(ring=2),
    "cfg": on_two(cfg=2),
    **{name: on_two(2, exchange=name) for name in ("keys", "hidden", "recompute")},
    "sharded": on_two(2, fsdp=2),
    "offloaded": on_two(2, offload="sequential"),
    "sharded and offloaded": on_two(ring=2, fsdp=2, offload="sequential"),
    "tensor": on_two(tensor=2),
    "pipefusion": on_two(stages=2, patches=2),
}
LINKS = {
    "nccl": ("nccl", PeerToPeer.WORKS),
    "ipc": ("shared_memory", PeerToPeer.WORKS),
    "pinned": ("shared_memory", PeerToPeer.ABSENT),
    "gloo": ("gloo", PeerToPeer.ABSENT),
}
# It has five heads, so each worker's travel in several batches.
CASE = "minimax_keyframes"


class Sanitized:
    def __init__(self, folder, link, model_file, stack, count=2):
        self.transport, peer_to_peer = LINKS[link]
        self.gpus, self.faults = VirtualGpus(folder, count, 120, peer_to_peer, is_sanitized=True), Faults(folder)
        self._variables = self.faults.environment | {TRANSPORT_VARIABLE: self.transport, "TEST_AS_IF_FULL_SIZE": "1"}
        self.pool, self._model_file = stack.enter_context(Pool()), model_file

    def steps(
        self, plan, case=CASE, model=None, shortcuts=(None, None), patches=None, fault=("forbid waits", "blocks")
    ):
        """Two steps on the recorded call. The first may wait, as it chooses kernels. Returns the second's result."""
        model = model or ModelSpec.of(self._model_file(CASES[case].model))
        with self.gpus.for_new_processes(**self._variables):
            inputs = recordings.inputs_of(self.pool, model, plan, recordings.load(case))
            try:
                for step, each in enumerate(shortcuts):
                    (out,) = self.pool.call_each(model, plan, [job(inputs, step, each)], patches)
                    self.faults.set(*fault, rank=None)
                assert self.pool.status()["transport"] == self.transport
            finally:
                self.faults.clear()
                self.pool.rest()
        return out

    def check(self, plan, case=CASE, **options):
        out = self.steps(plan, case, **options)
        assert self.gpus.take_races() == ""
        return distance(out, recordings.load(case)["output"])


@pytest.fixture(scope="module")
def joined_by(tmp_path_factory, model_file):
    with contextlib.ExitStack() as stack:
        made = {}

        def joined_by(link, count=2):
            if (link, count) not in made:
                made[link, count] = Sanitized(tmp_path_factory.mktemp(link), link, model_file, stack, count)
            return made[link, count]

        yield joined_by


@pytest.mark.sampled
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("link", LINKS)
def test_each_split_and_placement_over_each_transport(joined_by, link, plan):
    # gloo's exchanges go through the host, which has to wait for them.
    options = {"fault": (None, None)} if link == "gloo" else {}
    assert joined_by(link).check(PLANS[plan], **options) < TOLERANCE


def test_three_communicators_at_once_on_four_gpus_in_8_bits(joined_by):
    plan = Plan(tuple(f"cuda:{rank}" for rank in range(4)), 2, 2, fsdp=4, offload="sequential", in_8_bits=True)
    assert TOLERANCE < joined_by("nccl", 4).check(plan) < 0.1


@pytest.mark.sampled
@pytest.mark.parametrize("plan", ["ulysses", "sharded and offloaded"])
@pytest.mark.parametrize("family", [each.name for each in all_families()])
def test_each_family(joined_by, family, plan):
    assert joined_by("nccl").check(PLANS[plan], CONFORMANCE[family]) < TOLERANCE


@pytest.mark.sampled
@pytest.mark.parametrize("lora", ["apart", "merged", "dora"])
@pytest.mark.parametrize("is_fast", [False, True])
@pytest.mark.parametrize("plan", ["sharded", "offloaded"])
@pytest.mark.parametrize("kind", [*SAFETENSORS, *GGUF])
def test_each_format_with_a_lora(joined_by, tmp_path, kind, plan, is_fast, lora):
    write_quantised("flux_dev", kind, path := tmp_path / "packed")
    tensors = {"up": 0.1 * seeded("up", 256, 4), "down": 0.1 * seeded("down", 4, 256)}
    tensors |= {"magnitude": torch.ones(256, 1)} if lora == "dora" else {}
    merge = Merge(torch.float32, torch.float16, torch.bfloat16, seed=1) if lora == "merged" else None
    patches = {"double_blocks.1.img_attn.proj.weight": [Patch("lora", tensors, merge=merge)]}
    model = replace(ModelSpec.of(path, torch.bfloat16), fast=(*FORMATS,) if is_fast else ())
    # The values are other tests' matter. GGUF's files even hold other weights.
    assert joined_by("nccl").check(PLANS[plan], "flux_dev", model=model, patches=patches) < 10


def test_a_table_that_a_kernel_makes_during_a_fetch_is_waited_for(joined_by, tmp_path):
    joined_by("nccl").pool.release()
    test_each_format_with_a_lora(joined_by, tmp_path, "w4a4", "offloaded", False, "merged")


@pytest.mark.parametrize(
    "shortcuts",
    [
        [Approximations(broadcast=(2, 2))] * 2,
        [
            Approximations(window=4, methods=[int(method)] * 4)
            for method in (AttentionMethod.KEEP_RESIDUAL, AttentionMethod.WINDOW)
        ],
    ],
    ids=["broadcast", "window"],
)
def test_the_lossy_methods_that_decide_nothing(joined_by, shortcuts):
    # The inputs are those of the step before, so what is reused is right.
    assert joined_by("nccl").check(ULYSSES, "flux_dev", shortcuts=shortcuts) < TOLERANCE


def test_the_first_block_cache_is_the_one_wait_that_a_step_makes(joined_by):
    with pytest.raises(WorkerError, match=r"(?s)synchronizing CUDA operation.*may_skip"):
        joined_by("nccl").steps(ULYSSES, "flux_dev", shortcuts=[Approximations(first_block=0.1)] * 2)


@pytest.mark.parametrize(
    ("link", "plan", "wait"),
    [
        ("ipc", "ulysses", "wait in cuda_driver.py"),
        ("nccl", "offloaded", "wait in _wait"),
        ("nccl", "ulysses", "wait for an exchange"),
    ],
)
def test_the_sanitizer_catches_a_wait_that_is_left_out(joined_by, link, plan, wait):
    joined_by(link).steps(PLANS[plan], fault=("skip", wait))
    assert "CSAN detected a possible data race" in joined_by(link).gpus.take_races()
