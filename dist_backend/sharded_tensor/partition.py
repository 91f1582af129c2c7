"""Which worker holds each position along one dimension of a tensor, and moving tensors between such divisions."""

import enum
import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..parallel.group import Group
from ..utils.shares import end_to_end, shares
from .dispatcher import Role, one_step

# Up to this many runs of positions are copied as slices, and more through an index.
_MOST_SLICES = 4
# A shorter dim is more likely to be a batch, or a few tokens that are not worth an exchange.
FEWEST_TOKENS = 16


class Level(enum.IntEnum):
    """What an axis shares out. A tensor that is sharded along several has the highest on top."""

    FEATURES = 0
    TOKENS = 1
    ROWS = 2


@dataclass(eq=False)
class Axis:
    """A group of workers that share out one dimension."""

    group: Group
    level: Level = Level.TOKENS
    # By rank. With none, shares are even.
    speeds: tuple[float, ...] = ()


class Partition:
    """`owners[i]` is the rank that holds position i. Equal partitions are one object, so `is` compares them."""

    _known: ClassVar["weakref.WeakValueDictionary[tuple[Axis, bytes], Partition]"] = weakref.WeakValueDictionary()

    def __init__(self, axis: Axis, owners: np.ndarray) -> None:
        self.axis, self.owners = axis, owners
        self.counts: list[int] = np.bincount(owners, minlength=axis.group.size).tolist()
        self.count = self.counts[axis.group.rank]
        self._indices: dict[tuple[int, torch.device], Tensor] = {}

    @classmethod
    def of(cls, axis: Axis, owners: np.ndarray) -> "Partition":
        owners = np.ascontiguousarray(owners, dtype=np.int16).reshape(-1)
        return cls._known.get(key := (axis, owners.tobytes())) or cls._known.setdefault(key, cls(axis, owners))

    @classmethod
    def shared_out(cls, axis: Axis, length: int) -> "Partition":
        """One run for each worker, as long as its speed deserves."""
        return cls.of(axis, np.repeat(np.arange(axis.group.size), shares(length, axis.speeds or axis.group.size)))

    def held_before(self, position: int) -> int:
        """How many of the positions before this one are this worker's."""
        return int((self.owners[:position] == self.axis.group.rank).sum())

    @functools.cached_property
    def _runs(self) -> list[list[tuple[int, int]]]:
        """For each rank, the start and the length of each run of its positions."""
        runs = []
        for rank in range(self.axis.group.size):
            edges = np.flatnonzero(np.diff(self.owners == rank, prepend=False, append=False)).reshape(-1, 2)
            runs.append([(start, stop - start) for start, stop in edges.tolist()] or [(0, 0)])
        return runs

    @property
    def own_runs(self) -> list[tuple[int, int]]:
        return self._runs[self.axis.group.rank]

    def in_order(self) -> list[range]:
        """The spans to select, from every rank's part laid end to end, to restore the order of the positions."""
        runs = [run for each in self._runs for run in each]
        spans = zip(runs, end_to_end([length for _, length in runs]), strict=True)
        return [span for _, span in sorted(spans, key=lambda each: each[0])]

    def _index(self, rank: int, device: torch.device) -> Tensor:
        if (rank, device) not in self._indices:
            self._indices[rank, device] = torch.from_numpy(np.flatnonzero(self.owners == rank)).to(device)
        return self._indices[rank, device]

    def cut(self, whole: Tensor, dim: int, rank: int | None = None) -> Tensor:
        """The part of `whole` that a rank holds, by default this one."""
        rank = self.axis.group.rank if rank is None else rank
        if len(runs := self._runs[rank]) == 1:
            return whole.narrow(dim, *runs[0])
        if len(runs) <= _MOST_SLICES:
            return torch.cat([whole.narrow(dim, *run) for run in runs], dim)
        return whole.index_select(dim, one_step(Role.LOOKUP, self._index, rank, whole.device))

    def paste(self, parts: Sequence[Tensor], dim: int, whole: Tensor, first: int = 0) -> Tensor:
        """The inverse of `cut`, for the parts of the ranks from `first` on."""
        for rank, part in enumerate(parts, first):
            if len(runs := self._runs[rank]) > _MOST_SLICES:
                whole.index_copy_(dim, one_step(Role.LOOKUP, self._index, rank, whole.device), part)
                continue
            for run, piece in zip(runs, part.split([length for _, length in runs], dim), strict=True):
                whole.narrow(dim, *run).copy_(piece)
        return whole


class Sharding(NamedTuple):
    dim: int
    partition: Partition

    def local_shape(self, shape: Sequence[int], rank: int | None = None) -> list[int]:
        count = self.partition.count if rank is None else self.partition.counts[rank]
        return [count if dim == self.dim else size for dim, size in enumerate(shape)]


def exchange_parts(
    group: Group, outgoing: Sequence[Tensor], shapes: Sequence[Sequence[int]], on: torch.device
) -> list[Tensor]:
    """An all-to-all of tensors. They travel as bytes, since the transports lack some dtypes."""
    like = outgoing[0]
    sizes = [torch.Size(shape).numel() * like.itemsize for shape in shapes]
    flat = torch.cat([each.resolve_conj().reshape(-1) for each in outgoing]).to(on)
    flat = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    arrived = group.exchange(flat, [each.nbytes for each in outgoing], sizes).wait().to(like.device)
    parts = arrived.view(like.dtype).split([size // like.itemsize for size in sizes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def all_gather(local: Tensor, sharding: Sharding, whole: Tensor, on: torch.device) -> Tensor:
    """Fill `whole` from every rank's `local`. The group's transport works on the device `on`."""
    group = sharding.partition.axis.group
    shapes = [sharding.local_shape(whole.shape, rank) for rank in range(group.size)]
    parts = one_step(Role.EXCHANGE, exchange_parts, group, [local] * group.size, shapes, on)
    return sharding.partition.paste(parts, sharding.dim, whole)


def all_to_all(local: Tensor, shape: Sequence[int], old: Sharding, new: Sharding, on: torch.device) -> Tensor:
    """Shard a tensor along another dimension than before. `shape` is the whole tensor's."""
    group, wanted = old.partition.axis.group, new.local_shape(shape)
    outgoing = [new.partition.cut(local, new.dim, rank) for rank in range(group.size)]
    shapes = [old.local_shape(wanted, rank) for rank in range(group.size)]
    parts = one_step(Role.EXCHANGE, exchange_parts, group, outgoing, shapes, on)
    return old.partition.paste(parts, old.dim, local.new_empty(wanted))
