"""What a worker sent during one request, and how long it waited on the others."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch

_Result = TypeVar("_Result")


class CommStats:
    def __init__(self) -> None:
        # Recorded before and after each wait on a GPU. They are used again in every request.
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self.reset()

    def reset(self) -> None:
        self.exchanges = 0
        # Whether every worker should end the request with the same count.
        self.is_comparable = True
        self.sent_bytes = 0
        self.is_traced = False
        # Read by the heartbeat's thread.
        self.is_waiting = False
        self._host_seconds = 0.0
        self._events_used = 0

    def wait(self, action: Callable[[], _Result], on_gpu: bool = False) -> _Result:
        """Time an action that waits for other workers. With `on_gpu`, the time is how long the stream stood idle."""
        self.is_waiting = True
        if not on_gpu:
            started = time.perf_counter()
            result = torch.profiler.record_function("waiting on the link")(action)() if self.is_traced else action()
            self._host_seconds += time.perf_counter() - started
        elif torch.cuda.is_current_stream_capturing():
            # The events in a CUDA graph cannot be timed.
            result = action()
        else:
            if self._events_used == len(self._events):
                self._events.append((torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)))
            (before, after), stream = self._events[self._events_used], torch.cuda.current_stream()
            before.record(stream)
            result = action()
            after.record(stream)
            self._events_used += 1
        # Left set by an exception, which tells the worker that the failure came from the link.
        self.is_waiting = False
        return result

    def wait_seconds(self) -> float:
        """The total time spent waiting. Call this only after the device has finished its work."""
        on_gpu = sum(before.elapsed_time(after) for before, after in self._events[: self._events_used])
        return self._host_seconds + on_gpu / 1000
