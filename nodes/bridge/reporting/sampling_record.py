"""How one node's samplings of one model and size ran, and how long they took."""

import time
from collections.abc import Hashable
from dataclasses import asdict, dataclass, field
from typing import Any

from ....dist_backend.pool.profile import RunProfile
from ..ways import STOCK, Way
from .step_times import PARALLEL, Comparison, StepTimes

# The first step loads the weights, and in the second the planner may measure the workers.
_WARM_UP_STEPS = 2


@dataclass
class Clock:
    """For a sampling, or for several that overlap."""

    started: float = field(default_factory=time.perf_counter)
    # When each step ended.
    marks: list[float] = field(default_factory=list)
    # How many are under way, and the most that have been.
    open: int = 0
    width: int = 0

    def timed(self) -> tuple[float, int]:
        """The seconds and the number of the steps after the warm-up. A short sampling warms up for one step."""
        skipped = min(_WARM_UP_STEPS * self.width, len(self.marks) - self.width)
        return (self.marks[-1] - self.marks[skipped - 1], len(self.marks) - skipped) if skipped > 0 else (0, 0)


@dataclass
class SamplingRecord:
    node: str
    model: str
    # Equal for samplings whose steps take about as long.
    key: Hashable
    way: Way = field(default_factory=lambda: Way(STOCK))
    # Of the last run on the workers.
    profile: RunProfile | None = None
    samplings: int = 0
    steps: int = 0
    seconds: float = 0
    timed_seconds: float = 0
    timed_steps: int = 0
    is_complete: bool = True
    # The prompt that it ran beside, before its own turn.
    beside: str | None = None

    def add(self, clock: Clock) -> None:
        seconds, steps = clock.timed()
        self.timed_seconds, self.timed_steps = self.timed_seconds + seconds, self.timed_steps + steps
        self.seconds, self.steps = self.seconds + time.perf_counter() - clock.started, self.steps + len(clock.marks)

    @property
    def pace(self) -> float | None:
        return self.timed_seconds / self.timed_steps if self.timed_steps else None

    @property
    def place(self) -> str | None:
        """What its time is remembered under. None if the time is no fair one, as after a fallback."""
        if not (self.is_complete and self.pace) or self.way.reason:
            return None
        if self.way.engine == STOCK:
            return STOCK
        devices = self.profile.devices if self.profile else ()
        return PARALLEL if devices[1:] else next(iter(devices), None)

    def compare(self, times: StepTimes) -> Comparison:
        if not self.place:
            return Comparison(None, None)
        return times.compare(self.key)._replace(**{PARALLEL if self.place == PARALLEL else "one_device": self.pace})

    def describe(self, times: StepTimes) -> dict[str, Any]:
        comparison = self.compare(times)
        run = self.profile.summary(comparison.speedup) if self.profile else None
        return {
            "node": self.node,
            "model": self.model,
            "way": asdict(self.way),
            "complete": self.is_complete,
            "samplings": self.samplings,
            "steps": self.steps,
            "seconds": self.seconds,
            "seconds_a_step": self.pace,
            "one_device_seconds_a_step": comparison.one_device,
            "parallel_seconds_a_step": comparison.parallel,
            "speedup": comparison.speedup,
            "beside": self.beside,
        } | {name: run and run[name] for name in ("split", "advice", "workers")}
