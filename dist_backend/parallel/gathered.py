"""A buffer of bytes that is kept in shards and gathered through shared memory, where FSDP has no process group."""

import torch
from torch import Tensor

from ..weights.store.flat_buffer import ALIGNMENT, LocalBuffer
from .group import Transfer
from .stats import CommStats
from .transport.shared_memory import SharedMemoryGroup


def shard_of(size: int, shards: int, rank: int) -> range:
    """The bytes that one worker stores. All store as many, so the last may reach past `size`."""
    share = -(-size // (shards * ALIGNMENT)) * ALIGNMENT
    return range(rank * share, (rank + 1) * share)


class GatheredBuffer(LocalBuffer):
    def __init__(self, size: int, group: SharedMemoryGroup, device: torch.device, stats: CommStats) -> None:
        super().__init__(size, device)
        self._group, self._stats = group, stats
        self.span = shard_of(size, group.size, group.rank)
        self._gathering: Transfer | None = None

    def request(self) -> None:
        share, sizes = self.share(), [len(self.span)] * self._group.size
        self._stats.exchanges += 1
        self._stats.sent_bytes += sum(sizes[1:])
        whole = share.new_empty(sum(sizes))
        self._gathering = Transfer(self._group.all_gather(whole, share, sizes), share, whole, self._stats)

    def open(self) -> Tensor:
        assert self._gathering is not None
        return self._gathering.wait()

    def close(self) -> None:
        gathering, self._gathering = self._gathering, None
        if gathering:
            gathering.wait()
