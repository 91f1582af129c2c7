"""Two workers' swap of their tokens, in pieces, so that each piece is computed on while the next travels."""

import functools
import math
from collections.abc import Callable
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from ..parallel.group import Group
from ..parallel.stats import CommStats
from ..utils.shares import spans
from .dispatcher import Role, ShardingError, one_step
from .partition import Axis, Partition, Sharding

# The pieces' proportions. Nothing travels during the work on the last, so it is the smaller.
_PIECES = (2, 1)
# With fewer tokens on a worker, smaller products would lose more than the overlap gains.
_FEWEST_TO_CUT = 512


class _OnePiece(Group):
    """Rank 1 holds a piece of the other worker's tokens, and rank 0 stands for all the rest."""

    def __init__(self) -> None:
        super().__init__(None, CommStats())
        self.rank, self.size = 1, 2

    def exchange(self, *arguments: object) -> NoReturn:
        raise ShardingError("an attention's keys depend on other tokens than their own")


class Swap:
    """One for each way in which the tokens are shared out. A recording calls it again, so it is used many times."""

    def __init__(self, tokens: Sharding) -> None:
        self.tokens, self._group = tokens, tokens.partition.axis.group
        counts, rank = tokens.partition.counts, self._group.rank
        parts = _PIECES if min(counts) >= _FEWEST_TO_CUT else 1
        self._own, self._theirs = (spans(range(counts[each]), parts) for each in (rank, 1 - rank))
        is_theirs, axis = tokens.partition.owners != rank, Axis(_OnePiece())
        places = np.where(is_theirs, np.cumsum(is_theirs) - 1, -1)
        # Under these, a piece is a sharded tensor's local part.
        self.pieces = [Partition.of(axis, (each.start <= places) & (places < each.stop)) for each in self._theirs]
        self._arriving: list[Callable[[], Tensor]] = []

    def start(self, local: Tensor) -> None:
        one_step(Role.EXCHANGE, self._start, local)

    def _start(self, local: Tensor) -> None:
        self.wait_for_all()
        self._arriving = [self._send(local, *each) for each in zip(self._own, self._theirs, strict=True)]

    def _send(self, local: Tensor, own: range, theirs: range) -> Callable[[], Tensor]:
        group, dim = self._group, self.tokens.dim
        # A copy, since the model may write to its tensor meanwhile.
        part = local.narrow(dim, own.start, len(own)).clone(memory_format=torch.contiguous_format)
        shape = [len(theirs) if at == dim else size for at, size in enumerate(local.shape)]
        sizes = (group.only(1 - group.rank, each) for each in (part.numel(), math.prod(shape)))
        return functools.partial(_arrived, group.exchange(part.view(-1), *sizes).wait, shape)

    def piece(self, number: int) -> Tensor:
        """Waits for it."""
        return one_step(Role.EXCHANGE, self._piece, number)

    def _piece(self, number: int) -> Tensor:
        return self._arriving[number]()

    def finish(self) -> None:
        one_step(Role.EXCHANGE, self.wait_for_all)

    def wait_for_all(self) -> None:
        """And let go of them."""
        while self._arriving:
            self._arriving.pop(0)()


def _arrived(wait: Callable[[], Tensor], shape: list[int]) -> Tensor:
    return wait().view(shape)
