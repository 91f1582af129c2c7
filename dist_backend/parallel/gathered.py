"""A buffer of bytes that is kept in shards, for where FSDP cannot do that: uneven shards, or no process group."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..weights.store.flat_buffer import ALIGNMENT, LocalBuffer
from .group import Transfer
from .stats import CommStats
from .transport.interface import Communicator


def spans_of(size: int, portions: Sequence[float]) -> list[range]:
    """The bytes that each worker stores."""
    units, total = -(-size // ALIGNMENT), sum(portions)
    ends = (round(units * each / total) * ALIGNMENT for each in itertools.accumulate(portions, initial=0))
    return list(itertools.starmap(range, itertools.pairwise(ends)))


class GatheredBuffer(LocalBuffer):
    def __init__(
        self, size: int, group: Communicator, portions: Sequence[float], device: torch.device, stats: CommStats
    ) -> None:
        super().__init__(size, device)
        self._group, self._stats, self._spans = group, stats, spans_of(size, portions)
        self.span = self._spans[group.rank]
        self._whole: Tensor | None = None
        self._gathering: list[Transfer] = []

    def request(self) -> None:
        group, share = self._group, self.share()
        self._whole = share.new_empty(self._spans[-1].stop)
        parts = self._whole.split(list(map(len, self._spans)))
        self._stats.exchanges += 1
        self._stats.sent_bytes += len(share) * (group.size - 1)
        # One exchange for each distance, so that every shard arrives in its place and none is copied to be sent.
        for distance in range(1, group.size):
            source, target = (group.rank - distance) % group.size, (group.rank + distance) % group.size
            receive = [len(parts[source]) * (rank == source) for rank in range(group.size)]
            send = [len(share) * (rank == target) for rank in range(group.size)]
            work = group.all_to_all(parts[source], share, receive, send)
            self._gathering.append(Transfer(work, share, parts[source], self._stats))
        parts[group.rank].copy_(share)

    def open(self) -> Tensor:
        assert self._whole is not None
        self._wait()
        return self._whole

    def close(self) -> None:
        self._wait()
        self._whole = None

    def _wait(self) -> None:
        while self._gathering:
            self._gathering.pop().wait()
