"""The shares of a run's calls, and the planner's last choice."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..planning.cost import Split
from ..planning.plan import Plan
from ..utils.shares import capped
from ..weights.header import short_name
from ..weights.model_spec import ModelSpec
from .balance import LoadBalancer
from .logs import log
from .model_manager import LoadedModel

# The run cache may take half of the spare memory, and at most this share of what the weights take.
_RUN_CACHE_SHARE = 1 / 15


@dataclass(frozen=True)
class Choice:
    split: Split
    speeds: Sequence[float]
    run_cache_bytes: int
    # If the planner chose the split: why, and how long it expects a call to take.
    reason: str | None
    predicted_seconds: float | None


class SplitSelector:
    def __init__(self) -> None:
        self.balance = LoadBalancer()
        # The run's latest of those with the most jobs, and the plan that it ran under.
        self.last: tuple[Choice, Plan] | None = None
        self.forget()

    def forget(self) -> None:
        self._logged: set[tuple[ModelSpec, Split]] = set()
        self._held_speeds: dict[Split, Sequence[float]] = {}
        self._most_jobs = 0
        self.balance.forget_calls()

    def with_shares(self, model: LoadedModel, plan: Plan, choice: Choice, keeps_state: bool) -> Choice:
        """Add the shares of the tokens, which follow the workers' speeds and rooms, and the run cache's budget."""
        split = choice.split
        even = model.demand.activations * split.jobs / split.workers
        rooms = list(map(min, split.by_sequence_rank(plan, model.rooms)))
        speeds = self.balance.speeds(plan, split)
        if (
            plan.by_speed
            and even
            and any(even * s > r + 1 for s, r in zip(speeds or [1] * len(rooms), rooms, strict=True))
        ):
            is_possible = min(rooms) > 0 and sum(rooms) + len(rooms) >= even * len(rooms)
            speeds = capped(speeds or [1] * len(rooms), [(each + 1) / even for each in rooms]) if is_possible else ()
        if keeps_state:
            speeds = self._held_speeds.setdefault(split, speeds)
        spare = min(room - even * share for room, share in zip(rooms, speeds or [1] * len(rooms), strict=True))
        budget = max(0, min(spare / 2, model.weight_bytes * _RUN_CACHE_SHARE))
        choice = replace(choice, speeds=speeds, run_cache_bytes=int(budget))
        if split.jobs >= self._most_jobs:
            self.last, self._most_jobs = (choice, plan), split.jobs
        return choice

    def announce(self, spec: ModelSpec, choice: Choice) -> None:
        if choice.reason and (spec, choice.split) not in self._logged:
            self._logged.add((spec, choice.split))
            log.info("Parallel DiT: for %s, %s.", short_name(spec.path), choice.reason)
