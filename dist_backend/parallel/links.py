"""Checking and measuring the links between workers."""

import itertools
import time

import torch

from ..errors import ParallelDiTError
from .group import Group

_TEST_ELEMENTS = 2**16
_PROBE_BYTES = 32 * 2**20
_PROBE_ROUNDS = 4


class LinkError(ParallelDiTError):
    """Data arrived changed."""


def self_test(world: Group, device: torch.device) -> None:
    """Broken peer-to-peer either hangs here or delivers the wrong bytes."""

    def letter(sender: int, receiver: int) -> torch.Tensor:
        return torch.arange(_TEST_ELEMENTS, dtype=torch.int32) * 31 + sender * 1009 + receiver

    ranks, sizes = range(world.size), [_TEST_ELEMENTS] * world.size
    got = world.exchange(torch.cat([letter(world.rank, rank) for rank in ranks]).to(device), sizes, sizes).wait()
    for rank, part in enumerate(got.cpu().split(sizes)):
        if not torch.equal(part, letter(rank, world.rank)):
            raise LinkError(f"The data from rank {rank} arrived changed.")


def measure_bandwidth(world: Group, device: torch.device) -> list[float | None]:
    """Bytes a second that this worker sends to each other one while receiving as much, one pair at a time."""
    speeds: list[float | None] = [None] * world.size
    probe = torch.zeros(_PROBE_BYTES, dtype=torch.uint8, device=device)
    for pair in itertools.combinations(range(world.size), 2):
        peer = sum(pair) - world.rank if world.rank in pair else None
        sizes = [0] * world.size if peer is None else world.only(peer, _PROBE_BYTES)
        times = []
        for _ in range(_PROBE_ROUNDS):
            # Reading one byte back waits for the GPU.
            world.meet(device)
            probe[:1].cpu()
            started = time.perf_counter()
            world.exchange(probe[: sum(sizes)], sizes, sizes).wait()[:1].cpu()
            times.append(time.perf_counter() - started)
        if peer is not None:
            speeds[peer] = _PROBE_BYTES / min(times)
    return speeds
