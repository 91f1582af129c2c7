"""The protocol of the shared-memory transport: a ring buffer of bytes, with one writer and one reader.

Each end has a counter in shared host memory: the bytes that it has copied so far. It raises its counter only once a
copy has finished. The writer may be a ring's length ahead of the reader's counter, and the reader may catch up with the
writer's. Nothing else is shared, so no lock can be left held by a worker that is killed.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

# A ring is copied in at least this many pieces, so that its two ends work at the same time.
_PIECES = 4


class Copying(Protocol):
    """A CUDA event."""

    def query(self) -> bool: ...


# (target address, source address, bytes, the event to start after) -> the copy, or None if it has already finished.
Copy = Callable[[int, int, int, Any], Copying | None]


@dataclass(slots=True)
class Request:
    """One worker's part in one exchange."""

    # Kept so that their memory is not reused while it is being copied.
    tensors: object
    # On a GPU, the event after which they may be read and written.
    ready: Any
    unfinished: int = 0


class RingEnd:
    def __init__(self, is_writer: bool, counters: tuple[memoryview, memoryview], ring: range, copy: Copy) -> None:
        """`counters` are the writer's and the reader's. `ring` is its addresses in this process."""
        self._is_writer, self._start, self._capacity, self._copy = is_writer, ring.start, len(ring), copy
        self._own, self._other = counters if is_writer else counters[::-1]
        self._lead = len(ring) * is_writer
        self._begun = 0
        # The address and the size of what is left of each message.
        self._queued: deque[tuple[int, int, Request]] = deque()
        # Copies under way, each with the counter's value after it, and the request if it is a message's last piece.
        self._copying: deque[tuple[Copying | None, int, Request | None]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._queued or self._copying)

    def post(self, address: int, size: int, request: Request) -> None:
        """Queue the next `size` bytes to be written from `address`, or read to it."""
        request.unfinished += 1
        self._queued.append((address, size, request))

    def advance(self) -> bool:
        """Start every copy that has room and publish the finished ones. Returns whether anything moved."""
        moved = self._publish()
        while self._queued and (room := self._other[0] + self._lead - self._begun):
            (address, size, request), at = self._queued.popleft(), self._begun % self._capacity
            count = min(size, room, self._capacity - at, self._capacity // _PIECES)
            if count < size:
                self._queued.appendleft((address + count, size - count, request))
            target, source = (self._start + at, address) if self._is_writer else (address, self._start + at)
            self._begun += count
            copying = self._copy(target, source, count, request.ready)
            self._copying.append((copying, self._begun, request if count == size else None))
            self._publish()
            moved = True
        return moved

    def _publish(self) -> bool:
        before = len(self._copying)
        while self._copying and ((copying := self._copying[0][0]) is None or copying.query()):
            _, self._own[0], request = self._copying.popleft()
            if request:
                request.unfinished -= 1
        return len(self._copying) < before
