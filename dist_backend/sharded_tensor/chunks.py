"""The chunks of tokens or of rows that go through stages. They are the ranks of a larger axis, and take turns."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ..parallel.group import Group, Transfer
from .dispatcher import DISPATCHER, Role, one_step
from .partition import Sharding, exchange_parts
from .tensor import local_part


class ChunkGroup(Group):
    """One chunk's view of the workers of all the chunks. It can only gather, and only after the last block.

    The other chunks' parts are those of their own turns in this call, or else zeros.
    """

    def __init__(self, workers: Group, chunk: int, chunks: int) -> None:
        self.workers, self.first = workers, chunk * workers.size
        self.rank, self.size = self.first + workers.rank, chunks * workers.size
        self.begin_pass({}, lambda is_gather: None)

    def begin_pass(self, parts: dict[tuple[int, int], Tensor], on_exchange: Callable[[bool], None]) -> None:
        """A call's chunks share `parts`. `on_exchange` is told whether each exchange is a gather, and may raise."""
        self._parts, self._on_exchange, self._exchanges = parts, on_exchange, 0

    def all_gather(self, tensor: Tensor) -> Tensor:
        # It is for a sum over the tokens, which no chunk but the last could know.
        self._on_exchange(False)
        return super().all_gather(tensor)

    def exchange(self, flat: Tensor, send: Sequence[int], receive: Sequence[int]) -> Transfer:
        self._on_exchange(len(set(send)) == 1 and send[0] == receive[self.rank])
        self._exchanges += 1
        ranks = range(self.first, self.first + self.workers.size)
        sizes = [receive[rank] for rank in ranks]
        transfer = self.workers.exchange(flat[: send[0] * len(ranks)], send[: len(ranks)], sizes)
        self._parts |= {
            (self._exchanges, rank): each for rank, each in zip(ranks, transfer.wait().split(sizes), strict=True)
        }
        parts = (self._parts.get((self._exchanges, rank), flat.new_zeros(size)) for rank, size in enumerate(receive))
        transfer.incoming = torch.cat(list(parts))
        return transfer


class StaleKeys:
    """The latest keys and values of all the tokens, at each attention. There is one in a worker's arrangement."""

    def __init__(self) -> None:
        self.begin_pass({})

    def begin_pass(self, kept: dict[Hashable, Tensor]) -> None:
        """`kept` belongs to one conditioning."""
        self._kept = kept
        self.enter("")

    def enter(self, block: str) -> None:
        self._block, self._count = block, 0

    def refreshed(self, tensor: Tensor, sharding: Sharding) -> Tensor:
        """The whole tensor, in which the other chunks' tokens are as those last left them."""
        return one_step(Role.EXCHANGE, self._refresh, local_part(tensor, sharding, "attention"), sharding)

    def _refresh(self, local: Tensor, sharding: Sharding) -> Tensor:
        group, (dim, partition) = sharding.partition.axis.group, sharding
        workers, first = (group.workers, group.first) if isinstance(group, ChunkGroup) else (group, 0)
        shape = [*local.shape[:dim], len(partition.owners), *local.shape[dim + 1 :]]
        self._count += 1
        if (key := (self._block, self._count, *shape)) not in self._kept:
            self._kept[key] = local.new_zeros(shape)
        ranks = range(first, first + workers.size)
        shapes = [sharding.local_shape(shape, rank) for rank in ranks]
        parts = exchange_parts(workers, [local] * len(ranks), shapes, DISPATCHER.device) if ranks[1:] else [local]
        return partition.paste(parts, dim, self._kept[key], first)
