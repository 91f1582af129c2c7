"""Checking and measuring the links between workers."""

import itertools
import time
from collections.abc import Callable

import torch

from .group import Group
from .transport.interface import LinkError

_TEST_ELEMENTS = 2**16
_PROBE_BYTES = 32 * 2**20
_PROBE_ROUNDS = 4


def self_test(world: Group, device: torch.device) -> None:
    """Exchange a known pattern between all the workers. Broken peer-to-peer hangs here, or delivers wrong bytes."""

    def pattern(sender: int, receiver: int) -> torch.Tensor:
        return torch.arange(_TEST_ELEMENTS, dtype=torch.int32) * 31 + sender * 1009 + receiver

    ranks, sizes = range(world.size), [_TEST_ELEMENTS] * world.size
    got = world.exchange(torch.cat([pattern(world.rank, rank) for rank in ranks]).to(device), sizes, sizes).wait()
    for rank, part in enumerate(got.cpu().split(sizes)):
        if not torch.equal(part, pattern(rank, world.rank)):
            raise LinkError(f"The data from rank {rank} arrived changed.")


def fastest(action: Callable[[], torch.Tensor], world: Group, device: torch.device) -> float:
    """The least seconds that `action` takes while every worker does it too."""
    times = []
    for _ in range(_PROBE_ROUNDS):
        world.barrier(device)
        # Reading one byte back waits for the GPU.
        torch.zeros(1, device=device).cpu()
        started = time.perf_counter()
        action().flatten()[:1].cpu()
        times.append(time.perf_counter() - started)
    return min(times)


def measure_gathering(world: Group, device: torch.device) -> float:
    """Bytes a second that reach this worker from all the others."""
    share = torch.zeros(_PROBE_BYTES // (4 * world.size), dtype=torch.uint8, device=device)
    return len(share) * (world.size - 1) / fastest(lambda: world.all_gather(share), world, device)


def measure_bandwidth(world: Group, device: torch.device) -> list[float | None]:
    """Bytes a second that this worker sends to each other one while receiving as much, one pair at a time."""
    speeds: list[float | None] = [None] * world.size
    probe = torch.zeros(_PROBE_BYTES, dtype=torch.uint8, device=device)
    for pair in itertools.combinations(range(world.size), 2):
        peer = sum(pair) - world.rank if world.rank in pair else None
        sizes = [0] * world.size if peer is None else world.only(peer, _PROBE_BYTES)

        def swap(sizes: list[int] = sizes) -> torch.Tensor:
            return world.exchange(probe[: sum(sizes)], sizes, sizes).wait()

        seconds = fastest(swap, world, device)
        if peer is not None:
            speeds[peer] = _PROBE_BYTES / seconds
    return speeds
