"""Workers under torch's stream sanitizer: each use of a tensor waits for other streams, and the host never waits."""

import contextlib
import functools

import pytest

from comfyui_parallel_dit.dist_backend.errors import UnsupportedError
from comfyui_parallel_dit.dist_backend.planning.approximations import Approximations, AttentionMethod
from comfyui_parallel_dit.dist_backend.planning.placement import Placement
from comfyui_parallel_dit.dist_backend.planning.placement_choice import Fit, Placer
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import Pool
from comfyui_parallel_dit.dist_backend.pool.link_settings import TRANSPORT_VARIABLE
from support.cases import TOLERANCE, distance
from support.faults import Faults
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
    "exact stages": on_two(stages=2, patches=1),
}
LINKS = {
    "nccl": ("nccl", PeerToPeer.WORKS),
    "ipc": ("shared_memory", PeerToPeer.WORKS),
    "pinned": ("shared_memory", PeerToPeer.ABSENT),
    "gloo": ("gloo", PeerToPeer.ABSENT),
}
# It has five heads, so each worker's travel in several batches.
MODEL = "sd3"


class Sanitized:
    def __init__(self, folder, link, tiny, stack, count=2):
        self.transport, peer_to_peer = LINKS[link]
        self.gpus, self.faults = VirtualGpus(folder, count, 120, peer_to_peer, is_sanitized=True), Faults(folder)
        self._variables = self.faults.environment | {TRANSPORT_VARIABLE: self.transport, "TEST_AS_IF_FULL_SIZE": "1"}
        self.pool, self._tiny = stack.enter_context(Pool()), tiny

    def steps(self, plan, name=MODEL, shortcuts=(None,) * 3, fault=("forbid waits", "blocks")):
        """The last of several steps with the same inputs. The first two may wait, as they choose and record."""
        model = self._tiny(name)
        with self.gpus.for_new_processes(**self._variables):
            try:
                for step, each in enumerate(shortcuts):
                    if step == len(shortcuts) - 1:
                        self.faults.set(*fault, rank=None)
                    out = model.step(self.pool, plan, None, step, each)
                assert self.pool.status()["transport"] == self.transport
            finally:
                self.faults.clear()
                model.on(self.pool).end_run()
        return out

    def check(self, plan, name=MODEL, **options):
        out = self.steps(plan, name, **options)
        assert self.gpus.take_races() == ""
        return distance(out, self._tiny(name).expected)


@pytest.fixture(scope="module")
def joined_by(tmp_path_factory, tiny):
    with contextlib.ExitStack() as stack:
        made = {}

        def joined_by(link, count=2):
            if (link, count) not in made:
                made[link, count] = Sanitized(tmp_path_factory.mktemp(link), link, tiny, stack, count)
            return made[link, count]

        yield joined_by


@pytest.mark.sampled
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("link", LINKS)
def test_each_split_and_placement_over_each_transport(joined_by, link, plan):
    # gloo's exchanges go through the host, which has to wait for them. A stage reads the list of what it is sent.
    options = {"fault": (None, None)} if link == "gloo" or PLANS[plan].stages > 1 else {}
    assert joined_by(link).check(PLANS[plan], **options) < TOLERANCE


@pytest.mark.sampled
@pytest.mark.parametrize("placement", [Placement((1, 0.5), 2, (1.5, 0.5)), Placement((1, 0.3))], ids=str)
@pytest.mark.parametrize("link", LINKS)
def test_unequal_placements_over_each_transport(joined_by, monkeypatch, link, placement):
    monkeypatch.setattr(Placer, "choose", lambda self, rooms: Fit(placement, (0, 0), True))
    assert joined_by(link).check(ULYSSES, **{"fault": (None, None)} if link == "gloo" else {}) < TOLERANCE


def test_three_communicators_at_once_on_four_gpus_in_8_bits(joined_by):
    plan = Plan(tuple(f"cuda:{rank}" for rank in range(4)), 2, 2, fsdp=4, offload="sequential", in_8_bits=True)
    assert TOLERANCE < joined_by("nccl", 4).check(plan) < 0.1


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
    assert joined_by("nccl").check(ULYSSES, "flux", shortcuts=shortcuts) < TOLERANCE


def test_the_first_block_cache_waits_to_decide(joined_by):
    with pytest.raises(UnsupportedError, match=r"(?s)synchronizing CUDA operation.*skipped_blocks"):
        joined_by("nccl").steps(ULYSSES, "flux", shortcuts=[Approximations(first_block=0.1)] * 2)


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
