"""Giving the planner what it needs from the workers, and remembering its choices for a run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ..planning import planner
from ..planning.cost import ModelShape, Rates, Split, Work, seconds
from ..planning.gain import Sampled
from ..planning.placement import Footprint, Placement
from ..planning.plan import Plan
from ..planning.planner import Option
from ..planning.probed_rates import combined
from ..protocol import messages as m
from ..utils import system
from ..weights.header import short_name
from ..weights.model_spec import ModelSpec
from .balance import LoadBalancer
from .logs import log
from .model_manager import LoadedModel, ModelManager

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


@dataclass(frozen=True)
class Advice:
    """What would be chosen for a model and a size."""

    placement: Placement
    # On each device.
    weight_bytes: int
    free_bytes: int
    # Best first.
    options: list[Option]
    one_worker_seconds: float
    # What the predictions were made from.
    rates: Rates | None = None


class SplitSelector:
    def __init__(self, models: ModelManager) -> None:
        self._models = models
        self._rates: dict[tuple[torch.dtype, str], Rates] = {}
        self.balance = LoadBalancer()
        self.last: Choice | None = None
        self.forget()

    def forget(self) -> None:
        self._logged: set[tuple[ModelSpec, Split]] = set()
        self._held_speeds: dict[Split, Sequence[float]] = {}

    def with_shares(self, model: LoadedModel, plan: Plan, choice: Choice, needed: int, keeps_state: bool) -> Choice:
        """Add the workers' speeds and the run cache's budget, for a call whose even shares have `needed` bytes."""
        speeds = self.balance.speeds(plan, choice.split)
        if keeps_state:
            speeds = self._held_speeds.setdefault(choice.split, speeds)
        if needed * max(speeds, default=1) > model.room:
            speeds = ()
        spare = max(0, model.room - needed * max(speeds, default=1))
        return replace(
            choice, speeds=speeds, run_cache_bytes=int(min(spare / 2, model.weight_bytes * _RUN_CACHE_SHARE))
        )

    def announce(self, spec: ModelSpec, choice: Choice) -> None:
        if choice.reason and (spec, choice.split) not in self._logged:
            self._logged.add((spec, choice.split))
            log.info("Parallel DiT: for %s, %s.", short_name(spec.path), choice.reason)

    def advise(self, plan: Plan, dtype: torch.dtype, shape: ModelShape, footprint: Footprint, work: Work) -> Advice:
        free, rates = self._models.capacity(self._models.ask(m.GetFreeMemory(), plan)), self.rates(dtype, plan)

        def needs(split: Split) -> int:
            return planner.activation_bytes(plan, split, work, shape, footprint.token)

        least = min(map(needs, planner.allowed(plan, 1, work.batch, True)))
        placement = self._models.choose_placement(plan, footprint, free - least)
        weights = placement.bytes_needed(footprint)
        splits = planner.allowed(plan, 1, work.batch, placement.shards * plan.tensor * plan.stages > 1)
        splits = planner.with_exchanges(plan, splits, shape)
        options = planner.ranked(plan, splits, work, shape, rates, needs, free - weights)
        return Advice(placement, weights, free, options, seconds(plan.undivided(), Split(), work, shape, rates), rates)

    def sampled(
        self, model: LoadedModel, plan: Plan, split: Split, work: Work, shape: ModelShape | None, could_cache: bool
    ) -> Sampled:
        """A call, as the estimate of the gain needs it. Nothing is measured for its sake."""
        name, rates = short_name(model.spec.path), self._rates.get((model.compute_dtype, plan.kernel))
        return Sampled(name, plan, split, work, shape, model.placement or Placement(), rates, could_cache)

    def rates(self, dtype: torch.dtype, plan: Plan) -> Rates:
        key = dtype, plan.kernel
        if key not in self._rates:
            ranks = self._models.ask(m.MeasureRates(dtype, plan.kernel, plan.machine_size), plan)
            self._rates[key] = combined(ranks, plan, system.usable_cores())
        return self._rates[key]
