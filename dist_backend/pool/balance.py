"""Load balancing for unequal devices: each worker's share of tokens and heads follows its measured speed."""

import statistics
from collections import deque
from collections.abc import Hashable, Sequence

from ..planning.cost import Split
from ..planning.plan import Plan
from ..utils import system
from .logs import log

# The time of a shorter call says more about the host than about the device. The key is whether that is a GPU.
_SHORTEST_SECONDS = {True: 0.02, False: 0.25}
# Speeds nearer than this are taken as equal. A CPU core's drifts with whatever else the machine is doing.
_EQUAL = {True: 1.15, False: 1.4}
# Unequal shares are changed only when a speed changes by more than this factor.
_WORTH_MOVING = 1.05


class LoadBalancer:
    """Tracks a speed for each sequence rank, which is that of the slowest worker with that rank."""

    def __init__(self) -> None:
        self._speeds: dict[Hashable, Sequence[float]] = {}
        self._last_seen: dict[Hashable, Sequence[float]] = {}
        # By a team's ranks, the times of its latest calls in this run.
        self._team_seconds: dict[range, deque[float]] = {}
        # Whether the teams differed in speed when they last ran samplings side by side.
        self.teams_differ = False

    def forget_calls(self) -> None:
        self._team_seconds = {}

    def observe_team(self, plan: Plan, ranks: range, seconds: float) -> None:
        self._team_seconds.setdefault(ranks, deque(maxlen=3)).append(seconds)
        times, on_gpu = list(map(statistics.median, self._team_seconds.values())), plan.devices[0] != "cpu"
        if times[1:]:
            self.teams_differ = min(times) >= _SHORTEST_SECONDS[on_gpu] and max(times) >= _EQUAL[on_gpu] * min(times)

    def speeds(self, plan: Plan, split: Split) -> Sequence[float]:
        """The speeds by sequence rank, averaging 1. Empty for even shares."""
        return self._speeds.get((split, plan.tensor, plan.stages), ()) if plan.by_speed else ()

    def observe(self, plan: Plan, split: Split, used: Sequence[float], seconds: Sequence[float]) -> None:
        """Record a call in which each rank computed for `seconds`, on shares that followed the `used` speeds."""
        size, on_gpu = split.ring * split.ulysses, plan.devices[0] != "cpu"
        busy = [seconds[rank] for rank in split.ranks(plan)]
        takes_turns = not on_gpu and len(busy) > system.usable_cores()
        if not plan.by_speed or size == 1 or takes_turns or min(busy) < _SHORTEST_SECONDS[on_gpu]:
            return
        slowest = map(max, split.by_sequence_rank(plan, seconds))
        seen = _averaging_one([share / time for share, time in zip(used or [1.0] * size, slowest, strict=True)])
        key, current = (split, plan.tensor, plan.stages), self.speeds(plan, split) or [1.0] * size
        earlier, self._last_seen[key] = self._last_seen.get(key, current), seen
        # A speed changes only as far as two calls in a row agree, so that one hiccup moves nothing.
        agreed = _averaging_one([statistics.median(each) for each in zip(current, earlier, seen, strict=True)])
        if max(agreed) / min(agreed) < _EQUAL[on_gpu]:
            self._speeds.pop(key, None)
        elif any(max(new / old, old / new) > _WORTH_MOVING for new, old in zip(agreed, current, strict=True)):
            self._speeds[key] = agreed
            shares = ", ".join(f"{each / size:.0%}" for each in agreed)
            log.info("Parallel DiT: the workers differ in speed, so their shares of the tokens will be %s.", shares)


def _averaging_one(values: Sequence[float]) -> list[float]:
    return [value / statistics.fmean(values) for value in values]
