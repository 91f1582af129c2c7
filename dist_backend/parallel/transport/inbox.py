"""Where the shared-memory transport's ring buffers are. Each worker owns those that it reads.

| Workers                        | A ring is in                           |
|--------------------------------|----------------------------------------|
| On the CPU                     | the reader's shared host memory        |
| On GPUs that reach each other  | the reader's GPU, opened by CUDA IPC   |
| On GPUs that do not            | the reader's shared host memory, pinned |
"""

import ctypes
import functools
import mmap
from collections.abc import Sequence

import torch

from ...protocol.messages import InboxAddress
from ...utils import system
from .cuda_driver import CudaDriver
from .ring_buffer import Copy, RingEnd

# Activations have one lane and sharded weights the other, so that attention never queues behind the next block.
LANES = 2
# The bytes of one lane's rings into a worker, by whether it is on a GPU. Longer messages pass through in pieces.
_LANE_BYTES = {True: 64 * 2**20, False: 32 * 2**20}
_SMALLEST_RING = 2**20
# The counters come first, each on a cache line of its own. Rings start on multiples of this too, for pinning.
_HEADER_BYTES = 2**16
_CACHE_LINE = 64


def _ring_bytes(is_gpu: bool, peers: int) -> int:
    return max(_SMALLEST_RING, _LANE_BYTES[is_gpu] // peers // _HEADER_BYTES * _HEADER_BYTES)


def _copy_on_host(target: int, source: int, size: int, ready: None) -> None:
    ctypes.memmove(target, source, size)


def _fault_in(ring: range) -> None:
    """Read each page, as pinning does. Its first use is ten times slower, which would mislead the planner's probes."""
    for address in ring[:: mmap.PAGESIZE]:
        ctypes.string_at(address, 1)


class Inbox:
    def __init__(self, rank: int, devices: Sequence[torch.device], peer_to_peer: bool) -> None:
        self.rank, self.devices = rank, devices
        own, self._peers = devices[rank], [peer for peer in range(len(devices)) if peer != rank]
        self._driver = CudaDriver(own) if own.type == "cuda" else None
        self._capacity = _ring_bytes(own.type == "cuda", len(self._peers))
        rings = LANES * len(self._peers) * self._capacity
        self.direct_peers = {peer for peer in self._peers if self._driver and peer_to_peer and self._reaches(peer)}
        self._segment, name = system.create_shared_memory(_HEADER_BYTES + rings)
        self._on_gpu, handle = self._driver.export(rings) if self._driver and self.direct_peers else (0, None)
        self.address = InboxAddress(name, handle)

    def _reaches(self, peer: int) -> bool:
        """Whether this GPU and the peer's can access each other. Both workers come to the same answer."""
        pair = self.devices[self.rank], self.devices[peer]
        if pair[0] == pair[1]:
            return True
        # On Windows a worker sees only its own GPU.
        is_visible = pair[1].index < torch.cuda.device_count()
        return is_visible and all(torch.cuda.can_device_access_peer(*each) for each in (pair, pair[::-1]))

    def connect(self, addresses: Sequence[InboxAddress]) -> list[dict[int, tuple[RingEnd, RingEnd]]]:
        """By lane and by peer, the end that writes to it and the end that reads from it."""
        driver = self._driver

        @functools.cache
        def copier(lane: int, is_writer: bool, is_direct: bool) -> Copy:
            direction = "DtoD" if is_direct else "DtoH" if is_writer else "HtoD"
            return driver.copier(direction) if driver else _copy_on_host

        def end(lane: int, writer: int, reader: int, segment: mmap.mmap, on_gpu: int) -> RingEnd:
            number = lane * len(self._peers) + writer - (writer > reader)
            rings = on_gpu or ctypes.addressof(ctypes.c_char.from_buffer(segment, _HEADER_BYTES))
            ring = range(rings + number * self._capacity, rings + (number + 1) * self._capacity)
            if driver and not on_gpu:
                driver.pin(ring)
            elif not driver:
                _fault_in(ring)
            # These views also keep the segment mapped.
            written, read = (memoryview(segment)[(2 * number + at) * _CACHE_LINE :][:8].cast("Q") for at in (0, 1))
            is_writer = writer == self.rank
            return RingEnd(is_writer, (written, read), ring, copier(lane, is_writer, bool(on_gpu)))

        lanes: list[dict[int, tuple[RingEnd, RingEnd]]] = [{} for _ in range(LANES)]
        for peer in self._peers:
            segment, theirs, ours = system.open_shared_memory(addresses[peer].segment, len(self._segment)), 0, 0
            if driver and peer in self.direct_peers:
                theirs, ours = driver.open(addresses[peer].ipc_handle or ""), self._on_gpu
            for lane, ends in enumerate(lanes):
                writing = end(lane, self.rank, peer, segment, theirs)
                ends[peer] = writing, end(lane, peer, self.rank, self._segment, ours)
        return lanes
