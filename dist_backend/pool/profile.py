"""Where one run's time went: a line for the log, a summary for the status, and on request a Chrome trace."""

import json
import statistics
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from pathlib import Path
from typing import Any

from ..planning.describe import degrees, in_words
from ..planning.gain import Sampled, best_change
from ..protocol.messages import StepStats
from .logs import log

# A call of a real model makes tens of thousands of events on each rank.
_TRACED_CALLS = 4


class RunProfile:
    def __init__(self) -> None:
        self._steps: set[Hashable] = set()
        self._seconds = self._busy = self._waiting = 0.0
        # By rank: the seconds spent computing, and waiting.
        self._ranks: dict[int, tuple[float, float]] = {}
        # The latest of those with the most samplings. The last few samplings of a run are given all the workers.
        self._call: Sampled | None = None
        self._traced = 0
        self._events: list[dict[str, Any]] = []
        self._origin: int | None = None

    @property
    def has_room_for_a_trace(self) -> bool:
        return self._traced < _TRACED_CALLS

    def describe(self) -> dict[str, float] | None:
        """None until the run's first step has ended."""
        steps = len(self._steps)
        return {"steps": steps, "seconds_a_step": self._seconds / steps} if steps else None

    @property
    def devices(self) -> tuple[str, ...]:
        return self._call.plan.devices if self._call else ()

    def summary(self, speedup: float | None = None) -> dict[str, Any] | None:
        """The status's `last_run`, given its measured gain over one device. None if the run made no step."""
        pace, call = self.describe(), self._call
        if pace is None or call is None:
            return None
        steps, ranks = len(self._steps), [self._ranks.get(at, (0.0, 0.0)) for at in range(len(call.plan.devices))]
        return pace | {
            "model": call.model,
            "estimated_speedup": speedup,
            "split": {"text": degrees(call.plan, call.split), "words": in_words(call.plan, call.split)},
            "advice": best_change(call, speedup, self._waiting / (self._busy + self._waiting), steps),
            "workers": [
                {"device": device, "compute_seconds": busy / steps, "wait_seconds": idle / steps}
                for device, (busy, idle) in zip(call.plan.devices, ranks, strict=True)
            ],
        }

    def note_split(self, call: Sampled) -> None:
        if self._call is None or call.split.jobs >= self._call.split.jobs:
            self._call = call

    def add(self, steps: Collection[int] | None, seconds: float, ranks: Mapping[int, StepStats]) -> None:
        """Record a call. `ranks` has the stats of the workers that took part. With no `steps`, it counts as one."""
        self._steps |= {object()} if steps is None else set(steps)
        self._seconds += seconds
        self._busy += statistics.fmean(each.compute_seconds for each in ranks.values())
        self._waiting += statistics.fmean(each.wait_seconds for each in ranks.values())
        self._traced += any(each.trace is not None for each in ranks.values())
        for rank, stats in ranks.items():
            computing, waiting = self._ranks.get(rank, (0.0, 0.0))
            self._ranks[rank] = computing + stats.compute_seconds, waiting + stats.wait_seconds
            if stats.trace is not None:
                self._add_trace(rank, json.loads(stats.trace.numpy().tobytes().decode(errors="replace")))

    def close(self, trace_folder: Callable[[], Path]) -> None:
        if self._steps:
            each, waiting = self._seconds / len(self._steps), self._waiting / (self._busy + self._waiting)
            line = "Parallel DiT: %d step(s) at %.3g s each, %.0f%% of it waiting on the link."
            log.info(line, len(self._steps), each, 100 * waiting)
        if self._events:
            try:
                path = self._write(trace_folder())
                log.info("Parallel DiT: wrote %s. Open it in Perfetto or chrome://tracing.", path)
            except OSError as error:
                log.warning("Parallel DiT: the trace could not be written: %s", error)
            self._events = []

    def _add_trace(self, rank: int, trace: dict[str, Any]) -> None:
        base = trace.get("baseTimeNanoseconds", 0)
        self._origin = base if self._origin is None else self._origin
        self._events.append({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}})
        for event in trace["traceEvents"]:
            if event["ph"] == "X" and event.get("cat") != "Trace":
                # A GPU's streams are numbered apart from the threads, so they can share the rank's rows.
                self._events.append(event | {"pid": rank, "ts": event["ts"] + (base - self._origin) / 1000})

    def _write(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"parallel-dit-trace-{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() // 10**6 % 1000:03}.json"
        path.write_text(json.dumps({"traceEvents": self._events}))
        return path
