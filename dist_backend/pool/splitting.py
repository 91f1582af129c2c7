"""Giving the planner what it needs from the workers, and remembering its choices for a run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from .. import planner
from ..cost import Compute, Rates, Split, Work
from ..placement import Placement
from ..plan import Plan
from ..protocol import messages as m
from ..protocol.values import dtype_name, map_leaves
from ..weights.header import short_name
from ..weights.patches import Patches
from .balance import Balance
from .logs import log
from .model import ModelSpec
from .models import Model, Models

# What is computed once a run may take half of the spare memory, and this share of what the weights take.
_ONCE_SHARE = 1 / 15
_LINKS = ("link", "latency", "far_link", "far_latency")


@dataclass(frozen=True)
class Choice:
    split: Split
    speeds: Sequence[float]
    once_bytes: int


@dataclass(frozen=True)
class Advice:
    """What would be chosen for a model and a size."""

    placement: Placement
    # On each device.
    weight_bytes: int
    free_bytes: int
    # Best first.
    options: list[planner.Option]
    one_worker_seconds: float


class Splitter:
    def __init__(self, models: Models, ask: Callable[[m.Message, Plan], list[Any]]) -> None:
        self._models, self._ask = models, ask
        self._rates: dict[tuple[torch.dtype, str], Rates] = {}
        self.balance = Balance()
        # The last split, and if the planner chose it, why.
        self.status: dict[str, Any] | None = None
        self.forget()

    def forget(self) -> None:
        self._works: dict[str, Work] = {}
        self._choices: dict[str, list[planner.Option]] = {}
        self._said: set[tuple[ModelSpec, Split]] = set()
        self._held_speeds: dict[Split, Sequence[float]] = {}

    def work(self, model: Model, plan: Plan, inputs: Mapping[str, Any]) -> Work:
        shapes = map_leaves(lambda value: value.shape if isinstance(value, torch.Tensor) else None, inputs)
        key = repr((model.spec, shapes))
        if key not in self._works:
            self._works[key] = Work(*self._ask(m.Count(model.spec.key, dict(inputs)), plan)[0])
        return self._works[key]

    def choose(self, model: Model, plan: Plan, patches: Patches, works: list[Work], remembers: bool) -> Choice:
        """Also places the weights, around the least that the activations can take.

        A run that `remembers` tokens from step to step keeps the shares that it began with.
        """
        jobs, batch = len(works), min(each.batch for each in works)
        work = max(works, key=lambda each: each.batch * sum(each.lengths.values()))
        self._models.ready(model, plan, patches, _least_needed(model, plan, work, jobs, batch))
        assert model.placement is not None
        splits = planner.allowed(plan, jobs, batch, _holds_parts(plan, model.placement), work.ulysses_only)
        split = self._best(model, plan, work, splits)
        needed, speeds = _needed(model, plan, work, split), self.balance.speeds(plan, split)
        if remembers:
            speeds = self._held_speeds.setdefault(split, speeds)
        if needed * max(speeds, default=1) > model.room:
            speeds = ()
        spare = max(0, model.room - needed * max(speeds, default=1))
        self.status = {**(self.status or {}), "speeds": list(speeds) or None}
        return Choice(split, speeds, int(min(spare / 2, model.weight_bytes * _ONCE_SHARE)))

    def _best(self, model: Model, plan: Plan, work: Work, splits: list[Split]) -> Split:
        if len(splits) == 1:
            self.status = asdict(splits[0]) | {"reason": None, "predicted_seconds": None}
            return splits[0]
        key = repr((model.spec, plan, work, splits))
        if key not in self._choices:
            self._choices[key] = self._options(model, plan, work, splits, model.room)
        best, reason = self._choices[key][0], planner.explain(self._choices[key])
        self.status = asdict(best.split) | {"reason": reason, "predicted_seconds": best.seconds * best.split.teams}
        if (model.spec, best.split) not in self._said:
            self._said.add((model.spec, best.split))
            log.info("Parallel DiT: for %s, %s.", short_name(model.spec.path), reason)
        return best.split

    def advise(self, spec: ModelSpec, plan: Plan, work: Work) -> Advice:
        model, free = self._models.open(spec, plan), self._models.free_bytes(plan) + self._models.weight_bytes
        room = free - _least_needed(model, plan, work, 1, work.batch)
        placement = self._models.choose_placement(model, plan, model.footprint, room)
        weights = placement.bytes_needed(model.footprint)
        splits = planner.allowed(plan, 1, work.batch, _holds_parts(plan, placement))
        undivided = replace(plan.undivided(), kernel=plan.kernel)
        (alone,) = self._options(model, undivided, work, [Split()], free)
        return Advice(placement, weights, free, self._options(model, plan, work, splits, free - weights), alone.seconds)

    def _options(self, model: Model, plan: Plan, work: Work, splits: list[Split], room: int) -> list[planner.Option]:
        assert model.anatomy is not None
        needs = functools.partial(_needed, model, plan, work)
        return planner.ranked(plan, splits, work, model.anatomy, self._measured(model.spec, plan), needs, room)

    def _measured(self, spec: ModelSpec, plan: Plan) -> Rates:
        key = spec.compute_dtype, plan.kernel
        if key not in self._rates:
            first, *_ = ranks = self._ask(m.Clock(dtype_name(spec.compute_dtype), plan.kernel, plan.machine_size), plan)
            slowest = {name: max(each["together"][name] for each in ranks) for name in first["together"]}
            link, latency, *far = (min(each[name] for each in ranks) for name in _LINKS)
            speeds = [slowest["product"] / each["together"]["product"] for each in ranks]
            alone, together = Compute(**first["alone"]), Compute(**slowest)
            self._rates[key] = Rates(alone, together, link, latency, first["pair_link"], speeds, *far)
        return self._rates[key]


def _holds_parts(plan: Plan, placement: Placement) -> bool:
    """A worker that holds a part of the weights cannot idle."""
    return placement.shards * plan.tensor * plan.stages > 1


def _needed(model: Model, plan: Plan, work: Work, split: Split) -> int:
    assert model.anatomy is not None
    return planner.activation_bytes(plan, split, work, model.anatomy, model.footprint.token)


def _least_needed(model: Model, plan: Plan, work: Work, jobs: int, batch: int) -> int:
    splits = planner.allowed(plan, jobs, batch, True, work.ulysses_only)
    return min(_needed(model, plan, work, split) for split in splits)
