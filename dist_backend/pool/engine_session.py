"""The pool's side of a model that an engine runs: sending it updates, fitting it on the devices, and calling it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..planning import planner
from ..planning.cost import ModelShape, Split, seconds
from ..planning.placement import Placement
from ..planning.plan import Plan
from ..protocol import messages as m
from ..weights.header import short_name
from .logs import log
from .model_manager import LoadedModel, ModelManager
from .scheduler import Scheduler
from .split_selector import Choice

# A message is held whole on both sides, so a model's bytes go in several.
_BATCH_BYTES = 256 * 2**20
# The torch calls that cut, pack and paste for one gather.
_GATHER_CALLS = 20


@dataclass(frozen=True)
class Prediction:
    choice: Choice
    one_worker_seconds: float


def engine_plan(plan: Plan) -> Plan:
    """An engine keeps the whole model on each worker, so the workers that would hold its parts share out tokens."""
    ulysses = plan.ulysses * plan.tensor * plan.stages
    return replace(plan, ulysses=ulysses, tensor=1, stages=1, fsdp=1, patches=0, stage_blocks=(), compile=None)


class EngineSession:
    """Valid while the pool is held for it."""

    def __init__(self, models: ModelManager, scheduler: Scheduler, model: LoadedModel, plan: Plan) -> None:
        self._models, self._scheduler, self._model, self._plan = models, scheduler, model, plan
        self._key = model.spec.key
        # Differs once the workers have lost what they were sent.
        self.identity = model.identity

    def update(self, pickled: Tensor, blobs: Sequence[Tensor], **fields: Any) -> None:
        *earlier, last = _batches(blobs)
        stored = 0
        for batch in earlier:
            self._models.ask(m.StoreBlobs(stored, batch), self._plan)
            stored += len(batch)
        # A cancel waits for this, since it would leave it unknown whether the workers have the update.
        ranks = self._models.finish(m.UpdateEngine(self._key, pickled, stored, last, **fields), self._plan)
        self._model.footprint = replace(self._model.footprint, movable=ranks[0].total_bytes)
        if not all(each.is_placed for each in ranks):
            self._model.placement, self._model.held = None, [each.held_bytes for each in ranks]

    def place(self, activations: int) -> None:
        """Put the weights on the devices, or as many as leave room for that many bytes."""
        model, plan, started = self._model, self._plan, time.monotonic()
        if model.placement and model.plan == plan and activations <= model.activations:
            return
        model.activations, total = activations, model.footprint.movable
        budget = 0 if plan.offload == "sequential" else min(total, self._models.room_for(model, plan, total))
        kept = min(1.0, max(0, budget) / max(1, total))
        if (
            model.placement is None
            or abs(kept - model.placement.kept) > 0.05
            or (kept == 1) != (model.placement.kept == 1)
        ):
            model.placement = None
            with self._models.loading_of(model.spec):
                model.held = self._models.ask(m.PlaceEngine(self._key, budget), plan)
            model.placement = model.announced = Placement(kept=kept)
            took = time.monotonic() - started
            log.info("Parallel DiT: loaded %s, %s, in %.1f s", short_name(model.spec.path), model.placement, took)
        model.plan = plan

    def splits(self, jobs: int, batch: int, trace: m.EngineTrace | None = None) -> list[Split]:
        """Those that exchange the least come first. Until a call has been traced, nothing is known of the heads."""
        allowed = planner.allowed(self._plan, jobs, batch, everyone=True)
        allowed = planner.with_exchanges(self._plan, allowed, trace.shape if trace else ModelShape((), (), 0, 0, 0))
        return sorted(allowed, key=lambda each: (-each.jobs, batch % each.rows, -each.rows, each.ring))

    def predict(self, splits: list[Split], trace: m.EngineTrace) -> Prediction:
        plan, rates = self._plan, self._scheduler.selector.rates(self._model.spec, self._plan)

        def with_gathers(option: planner.Option) -> planner.Option:
            others = 1 - option.split.jobs / option.split.workers
            # Each gather also waits for the slowest worker, and copies the whole tensor on every one.
            each = (rates.latency + _GATHER_CALLS * rates.together.call) * bool(others)
            gathering = trace.gathered_bytes * (others / rates.link + 2 * rates.together.byte * bool(others))
            gathering += trace.gathers_in_a_block * trace.shape.blocks * each
            return replace(option, seconds=option.seconds + gathering / option.split.jobs)

        ranked = planner.ranked(plan, splits, trace.work, trace.shape, rates, lambda split: 0, 0)
        options = sorted(map(with_gathers, ranked), key=lambda option: option.seconds)
        choice = Choice(options[0].split, (), 0, planner.explain(options), options[0].seconds * options[0].split.jobs)
        return Prediction(choice, seconds(plan.undivided(), Split(), trace.work, trace.shape, rates))

    def call(
        self, choice: Choice, steps: Sequence[int] | None, keeps_changes: bool, exact_kernel: str | None = None
    ) -> list[m.EngineAnswer]:
        """Every rank's answer. With an `exact_kernel` the call uses that, and none of the plan's approximations."""
        plan, scheduler = self._plan, self._scheduler
        kernel, in_8_bits = exact_kernel or plan.kernel, plan.in_8_bits and not exact_kernel
        is_traced = plan.is_traced and scheduler.profile.has_room_for_a_trace
        scheduler.selector.last = choice
        answers: list[m.EngineAnswer] = scheduler.sample(
            m.CallEngine(self._key, choice.split, kernel, in_8_bits, is_traced, keeps_changes), plan, steps
        )
        if trace := answers[0].trace:
            scheduler.profile.last_call = scheduler.selector.sampled(
                self._model, plan, choice.split, trace.work, trace.shape, could_cache=False
            )
        return answers

    def fetch(self, numbers: Sequence[int], was_answered: bool) -> Tensor:
        data = self._models.finish(m.FetchFromEngine(self._key, numbers, was_answered), self._plan)[0]
        assert data is not None
        return data


def _batches(blobs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    size = 0
    for blob in blobs:
        if batch and size + blob.nbytes > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(blob)
        size += blob.nbytes
    yield batch
