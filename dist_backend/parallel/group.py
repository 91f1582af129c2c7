"""A group of workers and its two collectives: an all-to-all with uneven sizes, and an all-reduce.

Ulysses, ring, pipelines and gathering are all written with the first. Every transport does it at uneven sizes, so the
CPU tests exercise every exchange that a GPU makes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from .stats import CommStats
from .transport.interface import Communicator, Handle


@dataclass
class Transfer:
    """An exchange under way."""

    work: Handle | None
    # Kept so that its memory is not reused while it is being read.
    outgoing: Tensor | None
    incoming: Tensor
    stats: CommStats

    def wait(self) -> Tensor:
        """What arrived, flat, in the order of the senders' ranks."""
        if self.work is not None:
            self.stats.wait(self.work.wait, self.incoming.is_cuda)
        self.work = self.outgoing = None
        return self.incoming


class Group:
    def __init__(self, communicator: Communicator | None, stats: CommStats) -> None:
        """With no communicator, the group is this worker alone."""
        self._communicator, self._stats = communicator, stats
        self.rank, self.size = (communicator.rank, communicator.size) if communicator else (0, 1)

    def exchange(self, flat: Tensor, send: Sequence[int], receive: Sequence[int]) -> Transfer:
        """Start sending the next `send[i]` elements of `flat` to each rank i, and receiving `receive[i]` from it."""
        if self._communicator is None:
            return Transfer(None, None, flat, self._stats)
        flat, incoming = flat.contiguous(), flat.new_empty(sum(receive))
        self._stats.exchanges += 1
        self._stats.sent_bytes += (sum(send) - send[self.rank]) * flat.element_size()
        return Transfer(self._communicator.all_to_all(incoming, flat, receive, send), flat, incoming, self._stats)

    @contextmanager
    def counted_once(self) -> Iterator[None]:
        """Count the exchanges inside as one. Their number depends on sizes, and workers' counts must stay equal."""
        before = self._stats.exchanges
        yield
        self._stats.exchanges = before + 1

    def only(self, rank: int, count: int) -> list[int]:
        """Sizes for an exchange that involves one other rank."""
        return [count if other == rank % self.size else 0 for other in range(self.size)]

    def barrier(self, device: torch.device) -> None:
        """A barrier: hold this rank's device until every rank has got here."""
        if self.size > 1:
            sizes = [1] * self.size
            self.exchange(torch.empty(self.size, dtype=torch.uint8, device=device), sizes, sizes).wait()

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, stacked. They must have the same shape."""
        sizes = [tensor.numel()] * self.size
        return self.exchange(tensor.flatten().repeat(self.size), sizes, sizes).wait().view(self.size, *tensor.shape)

    def all_reduce(self, part: Tensor) -> Tensor:
        """The sum of every rank's `part`, which it may overwrite."""
        communicator, part = self._communicator, part.contiguous()
        assert communicator is not None
        self._stats.exchanges += 1
        self._stats.sent_bytes += 2 * part.nbytes * (self.size - 1) // self.size
        self._stats.wait(lambda: communicator.all_reduce(part), part.is_cuda)
        return part
