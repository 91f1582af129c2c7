"""A worker's progress: what it is doing, whether it is stuck, and at which checkpoint a cancel stops it."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..protocol.messages import Heartbeat
from ..utils.system import cpu_seconds_with_children, main_thread_cpu_seconds

# The share of a core above which a worker counts as computing.
_BUSY = 0.05


class Stop(BaseException):
    """Unwinds a cancelled request. Not an `Exception`, so that no library swallows it."""


class Progress:
    """Counts checkpoints. Every rank passes the same ones in a request, with the same exchanges between them.

    So ranks that stop after the same number of checkpoints leave nothing in flight, and they can agree on that
    number through the parent. A run that nobody cancels pays for no agreement at all.
    """

    def __init__(self) -> None:
        self.activity = "importing its libraries"
        self.is_waiting: Callable[[], bool] = lambda: False
        # Off while a GPU computes: a stuck CUDA call spins a core just as work would.
        self.cpu_time_counts = True
        # How many checkpoints the request has, if it knows.
        self.expected = 0
        self._changed = threading.Condition()
        self._request = self._passed = self._progress = 0
        self._paused: int | None = None
        self._stop_after: Sequence[int] | None = None
        self._last_checkpoint = time.monotonic()
        self._longest_stretch = 0.0
        self._sample = time.monotonic(), main_thread_cpu_seconds()
        # While compiling, the CPU time at the last heartbeat. Reading it takes milliseconds, so it starts at 0.
        self._compiling: float | None = None

    def begin(self, request: int, activity: str) -> None:
        with self._changed:
            self._request, self._passed, self.expected, self.activity = request, 0, 0, activity
            self._progress += 1
            self._last_checkpoint = time.monotonic()

    def checkpoint(self, activity: str, peers: slice = slice(None)) -> bool:
        """Pass a checkpoint. False once a cancel has stopped this worker's `peers`, but not yet the other ranks.

        From then on the worker need only keep up its exchanges with those others.
        """
        wanted = True
        with self._changed:
            self._longest_stretch = max(self._longest_stretch, time.monotonic() - self._last_checkpoint)
            if self._paused == self._request:
                while self._stop_after is None:
                    self._changed.wait()
                if self._passed >= max(self._stop_after):
                    raise Stop
                wanted = self._passed < max(self._stop_after[peers])
            self._passed += 1
            self._progress += 1
            self._last_checkpoint = time.monotonic()
            self.activity = activity
        return wanted

    @contextmanager
    def compiling(self, what: str = "compiling") -> Iterator[None]:
        """Count CPU time as progress during a compile, on a GPU too, and that of the compiler's child processes."""
        activity, self.activity, self._compiling = self.activity, what, 0.0
        try:
            yield
        finally:
            with self._changed:
                self.activity, self._compiling, self._last_checkpoint = activity, None, time.monotonic()

    def pause(self, request: int) -> int:
        """Hold `request` at its next checkpoint, and say how many it has passed."""
        with self._changed:
            self._paused, self._stop_after = request, None
            return self._passed if request == self._request else 0

    def stop_after(self, passed: Sequence[int]) -> None:
        with self._changed:
            self._stop_after = passed
            self._changed.notify_all()

    def heartbeat(self) -> tuple[int, Heartbeat]:
        """The next heartbeat. CPU time outside a wait counts as progress, so a slow block or import is not killed."""
        with self._changed:
            (then, used_then), self._sample = self._sample, (time.monotonic(), main_thread_cpu_seconds())
            busy = self._sample[1] - used_then > _BUSY * (self._sample[0] - then)
            waiting = self.is_waiting()
            if busy and self.cpu_time_counts and not waiting:
                self._progress += 1
            if self._compiling is not None:
                before, self._compiling = self._compiling, cpu_seconds_with_children()
                self._progress += abs(self._compiling - before) > _BUSY * (self._sample[0] - then)
            activity = f"{self.activity}, waiting for other workers" if waiting else self.activity
            share = self._passed / self.expected if self.expected else None
            return self._request, Heartbeat(activity, self._progress, self._longest_stretch, share)
