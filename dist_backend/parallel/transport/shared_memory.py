"""Exchanges between the workers of one machine, through ring buffers that they share. For where there is no NCCL.

There is no thread. Bytes move whenever the worker starts an exchange, waits for one, or comes to a block.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...protocol.messages import InboxAddress
from ...utils import system
from ...utils.shares import shares
from .inbox import Inbox
from .interface import Handle
from .ring_buffer import Request, RingEnd

# For how long a wait only yields its core, before it starts to sleep. A GPU idles for as long as its host oversleeps.
_SPIN_SECONDS = {"cuda": 0.2, "cpu": 0.004}
# A sleep is this share of the wait so far, so that it adds little to the wait.
_SLEEP_SHARE = 1 / 32
_LONGEST_SLEEP = 0.002


class SharedMemory:
    name = "shared_memory"

    def __init__(self, inbox: Inbox, addresses: Sequence[InboxAddress]) -> None:
        self._rank, size = inbox.rank, len(inbox.devices)
        self._lanes = inbox.connect(addresses)
        self._spin_seconds = _SPIN_SECONDS[inbox.devices[inbox.rank].type] * (size <= system.usable_cores())
        # An ordered set.
        self._busy: dict[RingEnd, None] = {}
        self.world = SharedMemoryGroup(self, self._rank, [self._lanes[0].get(rank) for rank in range(size)])

    def split(self, members: list[list[int]], is_for_weights: bool = False) -> "SharedMemoryGroup | None":
        for ranks in members:
            if self._rank in ranks:
                lane = self._lanes[is_for_weights]
                return SharedMemoryGroup(self, ranks.index(self._rank), [lane.get(rank) for rank in ranks])
        return None

    def progress(self) -> bool:
        self._advance()
        return bool(self._busy)

    def post(self, end: RingEnd, address: int, size: int, request: Request) -> None:
        if size:
            end.post(address, size, request)
            self._busy[end] = None

    def wait(self, request: Request) -> None:
        """Wait for `request` with no deadline: the pool's watchdog ends a worker whose peer never answers."""
        since = time.perf_counter()
        while request.unfinished:
            if self._advance():
                since = time.perf_counter()
            elif (waited := time.perf_counter() - since) < self._spin_seconds:
                system.yield_core()
            else:
                time.sleep(min(waited * _SLEEP_SHARE, _LONGEST_SLEEP))

    def _advance(self) -> bool:
        moved = False
        for end in list(self._busy):
            moved |= end.advance()
            if not end.is_busy:
                del self._busy[end]
        return moved


@dataclass(frozen=True, slots=True)
class _Exchange:
    transport: SharedMemory
    request: Request

    def wait(self) -> None:
        self.transport.wait(self.request)


class SharedMemoryGroup:
    def __init__(self, transport: SharedMemory, rank: int, ends: Sequence[tuple[RingEnd, RingEnd] | None]) -> None:
        """`ends` write to and read from each rank. This worker's own are None."""
        self._transport, self.rank, self.size, self._ends = transport, rank, len(ends), ends

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, receive: Sequence[int], send: Sequence[int]) -> Handle:
        return self._start(incoming, outgoing, receive, send, is_same_for_all=False)

    def _all_gather(self, incoming: Tensor, outgoing: Tensor, receive: Sequence[int]) -> Handle:
        return self._start(incoming, outgoing, receive, [len(outgoing)] * self.size, is_same_for_all=True)

    def all_reduce(self, tensor: Tensor) -> None:
        """Each rank adds up one part, so all end with the same bits."""
        flat, counts = tensor.view(-1), shares(tensor.numel(), self.size)
        own = counts[self.rank]
        self.all_to_all(parts := flat.new_empty(self.size * own), flat, [own] * self.size, counts).wait()
        self._all_gather(flat, parts.view(self.size, own).sum(0), counts).wait()

    def _start(
        self, incoming: Tensor, outgoing: Tensor, receive: Sequence[int], send: Sequence[int], is_same_for_all: bool
    ) -> Handle:
        ready = torch.cuda.current_stream().record_event() if incoming.is_cuda else None
        request, post, width = Request((incoming, outgoing), ready), self._transport.post, outgoing.element_size()
        source, target = outgoing.data_ptr(), incoming.data_ptr()
        for ends, sent, received in zip(self._ends, send, receive, strict=True):
            if ends:
                post(ends[0], source, sent * width, request)
                post(ends[1], target, received * width, request)
            source += 0 if is_same_for_all else sent * width
            target += received * width
        self._transport.progress()
        if own := receive[self.rank]:
            part = outgoing if is_same_for_all else outgoing.narrow(0, sum(send[: self.rank]), own)
            incoming.narrow(0, sum(receive[: self.rank]), own).copy_(part)
        return _Exchange(self._transport, request)
