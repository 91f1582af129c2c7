"""Measuring the rates that the planner works from."""

import itertools
import statistics
import time
from collections.abc import Callable, Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.choice import USUAL_HEAD_DIM
from ..attention.kernels import Kernel
from ..parallel.group import Group
from ..planning.cost import ComputeRates, Rates
from .device import Device

_ROUNDS = 7
# The computing probes are repeated in this many sweeps, so that one slow or quick moment does not set a rate.
_SWEEPS, _SWEEP_ROUNDS = 3, 2
_CALLS = 200
# The probes grow through these sizes until a product takes this long, or the next size would not fit. A fast GPU needs
# the largest to show its rate, which would take a slow device minutes.
_SIDES, _ENOUGH_SECONDS = (768, 2048, 4096), 0.002
# Their tensors together, as matrices of that side.
_SQUARES = 12


def measure_rates(world: Group, device: Device, kernel: Kernel, dtype: torch.dtype, machine: int) -> Rates:
    """Measure this worker's rates. Only rank 0's `alone` and `pair_link` count. Each machine has `machine` workers."""
    here = device.torch

    def timed(action: Callable[[], object], together: bool, rounds: int = _ROUNDS) -> list[float]:
        if together:
            world.barrier(here)
        times = []
        for _ in range(rounds + 1):
            device.finish()
            started = time.perf_counter()
            action()
            device.finish()
            times.append(time.perf_counter() - started)
        return times[1:]

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=here)

    def is_enough(side: int, following: int) -> bool:
        if _SQUARES * following**2 * dtype.itemsize > device.free_bytes(world.size):
            return True
        rows, weights = random(side // 2, side), random(4 * side, side)
        return min(timed(lambda: F.linear(rows, weights), False, _SWEEP_ROUNDS)) > _ENOUGH_SECONDS

    side = next((each for each, following in itertools.pairwise(_SIDES) if is_enough(each, following)), _SIDES[-1])
    matrix, tokens, one = random(side, side), random(1, 2 * side, side // 512, USUAL_HEAD_DIM), random(1)
    large = random(4 * side, side)
    # Each action, with how many units (multiply-adds, bytes or calls) it takes.
    probes: dict[str, tuple[Callable[[], object], int]] = {
        # As in a feed-forward, the weights are too large to stay in a cache.
        "product": (lambda: F.linear(matrix[: side // 2], large), 2 * side**3),
        "attention": (lambda: kernel(tokens, tokens, tokens), 2 * tokens.numel() * tokens.shape[1]),
        "byte": (lambda: large * large, large.nbytes),
        "call": (lambda: [F.rms_norm(one, (1,)) for _ in range(_CALLS)], _CALLS),
    }

    def sweep(together: bool) -> dict[str, list[float]]:
        return {
            name: [each / units for each in timed(action, together, _SWEEP_ROUNDS)]
            for name, (action, units) in probes.items()
        }

    def exchange(size: int, peers: Collection[int]) -> float:
        sizes = [size * (rank in peers) for rank in range(world.size)]
        flat = torch.zeros(sum(sizes), dtype=torch.uint8, device=here)
        return _typical(timed(lambda: world.exchange(flat, sizes, sizes).wait(), together=True))

    def link(peers: Collection[int], count: int) -> tuple[float, float]:
        """Bytes a second, and the latency. `peers` are `count` ranks with this one among them, or none."""
        size = _link_bytes(device, count)
        latency, seconds = exchange(1, peers), exchange(size, peers)
        return size * max(1, count - 1) / max(seconds - latency, seconds / 2), latency

    with_all, with_none = [], []
    for _ in range(_SWEEPS):
        with_all.append(sweep(together=True))
        world.barrier(here)
        with_none.append(sweep(together=False) if world.rank == 0 else with_all[-1])
    together, alone = _compute_rates(with_all), _compute_rates(with_none)
    first, across = world.rank // machine * machine, range(world.rank % machine, world.size, machine)
    started = time.process_time()
    near = link(range(first, first + machine), machine)
    sent = (_ROUNDS + 1) * _link_bytes(device, machine) * max(1, machine - 1)
    sending = 0 if device.is_gpu else min((time.process_time() - started) / sent, 1 / near[0])
    far = link(across, len(across)) if len(across) > 1 else (0, 0)
    pair = link(range(2 if world.rank < 2 else 0), 2)[0] if machine > 2 else 0
    return Rates(alone, together, *near, pair, far_link=far[0], far_latency=far[1], sending=sending)


def _typical(times: list[float]) -> float:
    """A mean and not the minimum: workers that share a core each have it to themselves now and then."""
    return statistics.fmean(sorted(times)[:-1])


def _compute_rates(sweeps: list[dict[str, list[float]]]) -> ComputeRates:
    return ComputeRates(**{name: _typical([each for sweep in sweeps for each in sweep[name]]) for name in sweeps[0]})


def _link_bytes(device: Device, count: int) -> int:
    return (2**26 if device.is_gpu else 2**22) // count**2
