"""What a worker sent during one request, and how long it waited on the others."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


class Meter:
    def __init__(self) -> None:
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
        self._stream_waits: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def waiting(self, on_stream: bool = False) -> Iterator[None]:
        """Time a wait. NCCL makes the GPU's stream wait and not the host, so that is timed with events."""
        self.is_waiting = True
        if on_stream and torch.cuda.is_current_stream_capturing():
            # The events in a CUDA graph cannot be timed.
            yield
        elif on_stream:
            before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            before.record()
            yield
            after.record()
            self._stream_waits.append((before, after))
        else:
            started = time.perf_counter()
            with torch.profiler.record_function("waiting on the link") if self.is_traced else nullcontext():
                yield
            self._host_seconds += time.perf_counter() - started
        # Left set by an exception, which tells the worker that the failure came from the link.
        self.is_waiting = False

    def wait_seconds(self) -> float:
        """The device must have finished its work."""
        return self._host_seconds + sum(before.elapsed_time(after) for before, after in self._stream_waits) / 1000
