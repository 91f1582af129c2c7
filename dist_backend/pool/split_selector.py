"""Giving the planner what it needs from the workers, and remembering its choices for a run."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..planning import planner
from ..planning.cost import ModelShape, Rates, Split, Work
from ..planning.gain import Sampled
from ..planning.placement import Placement
from ..planning.plan import Plan
from ..planning.planner import Option
from ..planning.probed_rates import combined
from ..protocol import messages as m
from ..protocol.codec import map_leaves
from ..utils import system
from ..weights.header import short_name
from ..weights.model_spec import ModelSpec
from ..weights.patches import Patches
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
        self._works: dict[str, Work] = {}
        self._choices: dict[str, list[Option]] = {}
        self._logged: set[tuple[ModelSpec, Split]] = set()
        self._held_speeds: dict[Split, Sequence[float]] = {}

    def work(self, model: LoadedModel, plan: Plan, inputs: Mapping[str, Any]) -> Work:
        shapes = map_leaves(lambda value: value.shape if isinstance(value, torch.Tensor) else None, inputs)
        key = repr((model.spec, shapes))
        if key not in self._works:
            self._works[key] = self._models.ask(m.CountTokens(model.spec.key, dict(inputs)), plan)[0]
        return self._works[key]

    def choose(self, model: LoadedModel, plan: Plan, patches: Patches, works: list[Work], keeps_state: bool) -> Choice:
        """Choose the split, and place the weights so as to leave room for the least that the activations can take.

        A run that keeps per-token state from step to step (`keeps_state`) keeps the shares that it began with.
        """
        jobs, batch = len(works), min(each.batch for each in works)
        work = max(works, key=lambda each: each.batch * sum(each.lengths.values()))
        self._models.ready(model, plan, patches, _least_needed(model, plan, work, jobs, batch))
        assert model.placement is not None and model.model_shape is not None
        splits = planner.allowed(plan, jobs, batch, _holds_parts(plan, model.placement), work.ulysses_only)
        splits = planner.with_exchanges(plan, splits, model.model_shape, work.ulysses_only)
        split, reason, predicted = self._best(model, plan, work, splits)
        self.last = self.with_shares(
            model, plan, Choice(split, (), 0, reason, predicted), _needed(model, plan, work, split), keeps_state
        )
        return self.last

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

    def _best(self, model: LoadedModel, plan: Plan, work: Work, splits: list[Split]) -> tuple[Split, Any, Any]:
        if len(splits) == 1:
            return splits[0], None, None
        key = repr((model.spec, plan, work, splits))
        if key not in self._choices:
            self._choices[key] = self._options(model, plan, work, splits, model.room)
        best, reason = self._choices[key][0], planner.explain(self._choices[key])
        if (model.spec, best.split) not in self._logged:
            self._logged.add((model.spec, best.split))
            log.info("Parallel DiT: for %s, %s.", short_name(model.spec.path), reason)
        return best.split, reason, best.seconds * best.split.jobs

    def advise(self, spec: ModelSpec, plan: Plan, work: Work) -> Advice:
        model, free = self._models.open(spec, plan), self._models.capacity(self._models.ask(m.GetFreeMemory(), plan))
        room = free - _least_needed(model, plan, work, 1, work.batch)
        placement = self._models.choose_placement(model, plan, model.footprint, room)
        weights = placement.bytes_needed(model.footprint)
        assert model.model_shape is not None
        splits = planner.allowed(plan, 1, work.batch, _holds_parts(plan, placement))
        splits = planner.with_exchanges(plan, splits, model.model_shape)
        undivided = replace(plan.undivided(), kernel=plan.kernel)
        (alone,) = self._options(model, undivided, work, [Split()], free)
        options = self._options(model, plan, work, splits, free - weights)
        return Advice(placement, weights, free, options, alone.seconds, self.rates(spec, plan))

    def _options(self, model: LoadedModel, plan: Plan, work: Work, splits: list[Split], room: int) -> list[Option]:
        assert model.model_shape is not None
        needs = functools.partial(_needed, model, plan, work)
        return planner.ranked(plan, splits, work, model.model_shape, self.rates(model.spec, plan), needs, room)

    def sampled(
        self, model: LoadedModel, plan: Plan, split: Split, work: Work, shape: ModelShape | None, could_cache: bool
    ) -> Sampled:
        """A call, as the estimate of the gain needs it. Nothing is measured for its sake."""
        name, rates = short_name(model.spec.path), self._rates.get((model.spec.compute_dtype, plan.kernel))
        return Sampled(name, plan, split, work, shape, model.placement or Placement(), rates, could_cache)

    def rates(self, spec: ModelSpec, plan: Plan) -> Rates:
        key = spec.compute_dtype, plan.kernel
        if key not in self._rates:
            ranks = self._models.ask(m.MeasureRates(spec.compute_dtype, plan.kernel, plan.machine_size), plan)
            self._rates[key] = combined(ranks, plan, system.usable_cores())
        return self._rates[key]


def _holds_parts(plan: Plan, placement: Placement) -> bool:
    """Whether each worker holds only a part of the weights, in which case none can idle."""
    return placement.shards * plan.tensor * plan.stages > 1


def _needed(model: LoadedModel, plan: Plan, work: Work, split: Split) -> int:
    assert model.model_shape is not None
    return planner.activation_bytes(plan, split, work, model.model_shape, model.footprint.token)


def _least_needed(model: LoadedModel, plan: Plan, work: Work, jobs: int, batch: int) -> int:
    splits = planner.allowed(plan, jobs, batch, True, work.ulysses_only)
    return min(_needed(model, plan, work, split) for split in splits)
