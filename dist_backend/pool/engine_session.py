"""The pool's side of a model that an engine runs: sending it updates, fitting it on the devices, and calling it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, UnsupportedError
from ..planning import planner
from ..planning.approximations import Approximations
from ..planning.config import FROM_HIDDEN_STATE
from ..planning.cost import ModelShape, Split, seconds
from ..planning.gain import Sampled
from ..planning.placement import Placement, requested_placement
from ..planning.placement_choice import Demand
from ..planning.plan import Plan
from ..planning.traffic import Call
from ..protocol import messages as m
from ..protocol.codec import Value
from ..weights.header import short_name
from .model_manager import LoadedModel, ModelManager
from .scheduler import Scheduler, TeamCall
from .split_selector import Choice

# A message is held whole on both sides, so a model's bytes go in several.
_BATCH_BYTES = 256 * 2**20
# The torch calls that cut, pack and paste for one gather.
_GATHER_CALLS = 20
# Samplings side by side delay the first of them, so they must be faster by this factor.
_WORTH_DELAYING = 1.05
# Unequal teams wait for each other for about a step in each group of samplings, so short ones are taken more at a time.
_STEPS_FOR_A_TEAM, _MOST_FOR_A_TEAM = 16, 4
_UNKNOWN = ModelShape((), (), 0, 0, 0, swaps=FROM_HIDDEN_STATE)


@dataclass(frozen=True)
class Prediction:
    choice: Choice
    one_worker_seconds: float


class NoStagesError(UnsupportedError):
    """The model cannot run in stages, and the call has changed nothing. Its text says why."""


@dataclass(frozen=True)
class Shortcuts:
    """What a job's call may approximate."""

    # Until `Pool.rest`, calls with the same name share what the approximations keep.
    conditioning: str = ""
    step: int | None = None
    approximations: Approximations | None = None


class EngineSession:
    """Valid while the pool is held for it."""

    def __init__(self, models: ModelManager, scheduler: Scheduler, model: LoadedModel, plan: Plan) -> None:
        self._models, self._scheduler, self._model, self._plan = models, scheduler, model, plan
        self._key = model.spec.key
        # Differs once the workers have lost what they were sent.
        self.identity = model.identity

    @property
    def workers(self) -> int:
        return len(self._plan.devices)

    @property
    def placement(self) -> Placement:
        """Until the weights are placed, where they are expected to be."""
        model, plan = self._model, self._plan
        known = model.placement or model.announced
        return known if known and model.plan == plan else requested_placement(plan, model.footprint)

    @property
    def expected_bytes(self) -> Sequence[int]:
        return self._model.expected

    @property
    def is_sharded(self) -> bool:
        return self.placement.shards > 1

    @property
    def has_own_weights(self) -> bool:
        """Whether each worker could make a call by itself."""
        return not self.is_sharded and not self.placement.stage_blocks and self._plan.tensor == 1

    @property
    def is_shardable(self) -> bool:
        return self._model.footprint.is_shardable

    def update(
        self, content: Value, blobs: Sequence[Tensor], is_first: bool, waits: bool = True, **fields: Any
    ) -> None:
        """After a run's first update, large tensors that the workers have been sent before are not sent again.

        Unless it `waits`, a busy worker takes it after its call, and it may not change the weights.
        """
        *earlier, last = _batches(blobs)
        stored, model, constants = 0, self._model, self._scheduler.constants
        try:
            for batch in earlier:
                self._models.ask(m.StoreBlobs(stored, batch), self._plan)
                stored += len(batch)
            references, keep, hold = constants.replace([] if is_first else last)
            message = m.UpdateEngine(
                self._key, self._plan.tensor, content, stored, references or last, keep, hold, **fields
            )
            if not waits:
                return self._scheduler.post(message)
            # A cancel waits for this, since it would leave it unknown whether the workers have the update.
            ranks = self._models.finish(message, self._plan)
        except BaseException:
            constants.forget()
            raise
        model.footprint = next(each.footprint for each in ranks if each)
        if model.placement and not all(
            each.is_placed for each in map(ranks.__getitem__, model.placement.ranks) if each
        ):
            held = [each.held_bytes if each else model.held_on(rank) for rank, each in enumerate(ranks)]
            model.placement, model.announced, model.held = None, None, held

    def place(self, demand: Demand, patched_weights: int = 0, dtype: torch.dtype | None = None) -> None:
        """Put the weights on the devices, in a way that leaves room for the activations."""
        self._model.patched_weights, self._model.dtype = patched_weights, dtype
        self._models.ready(self._model, self._plan, demand)

    def splits(
        self, plan: Plan, shortcuts: Sequence[Shortcuts], batch: int, trace: m.EngineTrace | None, may_idle: bool
    ) -> list[Split]:
        """For some of those jobs. Those that exchange the least come first.

        Until a call has been traced, nothing is known of the heads.
        """
        approximations = [each.approximations for each in shortcuts if each.approximations]
        plan, placement = self.placement.applied_to(plan), self.placement
        for each in approximations:
            _require_possible(each, plan)
        if placement.alone is not None:
            return [Split(first=placement.alone)]
        has_window, shape = any(each.window for each in approximations), trace.shape if trace else _UNKNOWN
        # Once its size is known, a small call may leave workers idle, unless each has a part of the weights.
        everyone = not (trace and may_idle) or self.is_sharded or plan.tensor * plan.stages > 1
        allowed = planner.allowed(plan, len(shortcuts), batch, everyone, has_window)
        if has_window and all(each.ring > 1 for each in allowed):
            raise InputError("Fast attention cannot cross machines, which takes a ring. Use one machine, or remove it.")
        allowed = planner.with_exchanges(plan, allowed, shape, has_window)
        if self._model.placement and self._model.plan == self._plan:
            allowed = planner.fitting(plan, allowed, self._needs, self._model.rooms)
        return sorted(allowed, key=lambda each: (-each.jobs, -each.workers, batch % each.rows, -each.rows, each.ring))

    def samplings_at_once(self, trace: m.EngineTrace, waiting: int, steps: int) -> int:
        """How many of the `waiting` samplings to run together. Each has calls like that of an earlier run."""
        plan, model = self._plan, self._model
        if (placement := model.announced) is None or placement.alone is not None or placement.applied_to(plan) != plan:
            return min(plan.data, waiting)
        everyone = placement.shards * plan.tensor * plan.stages > 1
        splits = planner.with_exchanges(plan, planner.allowed(plan, waiting, trace.work.batch, everyone), trace.shape)
        splits = planner.fitting(plan, splits, self._needs, model.rooms)
        fewest = [each for each in splits if each.jobs == min(each.jobs for each in splits)]
        best, usual = (self.predict(each, trace, placement).choice for each in (splits, fewest))
        gain = (usual.predicted_seconds or 0) / usual.split.jobs / (best.predicted_seconds or 1) * best.split.jobs
        teams = (best if gain >= _WORTH_DELAYING else usual).split.jobs
        # With some to spare, a faster team takes more of them.
        differ = teams > 1 and self._scheduler.selector.balance.teams_differ
        return min(
            waiting, teams * (min(_MOST_FOR_A_TEAM, max(2, _STEPS_FOR_A_TEAM // max(1, steps))) if differ else 1)
        )

    def _needs(self, split: Split) -> float:
        return self._model.demand.activations * split.jobs / split.workers

    def predict(self, splits: list[Split], trace: m.EngineTrace, placement: Placement | None = None) -> Prediction:
        plan, placement, measured = self._plan, placement or self.placement, self._models.measurements
        rates = measured.rates(self._model.compute_dtype, plan)

        def with_gathers(option: planner.Option) -> planner.Option:
            others = 1 - option.split.jobs / option.split.workers
            # Each gather also waits for the slowest worker, and copies the whole tensor on every one.
            each = (rates.latency + _GATHER_CALLS * rates.together.call) * bool(others)
            gathering = trace.gathered_bytes * (others / rates.link + 2 * rates.together.byte * bool(others))
            gathering += trace.gathers_in_a_block * trace.shape.blocks * each
            return replace(option, seconds=option.seconds + gathering / option.split.jobs)

        ranked = planner.ranked(plan, planner.on_the_fastest(plan, splits, rates), trace.work, trace.shape, rates)
        if placement.offloaded or placement.shards > 1:
            call = Call(plan, self._model.footprint, trace.shape, trace.work, rates, measured.links(plan))
            ranked = [replace(each, seconds=call.shared(placement, each.split) / each.split.jobs) for each in ranked]
        options = sorted(map(with_gathers, ranked), key=lambda option: option.seconds)
        choice = Choice(options[0].split, (), 0, planner.explain(options), options[0].seconds * options[0].split.jobs)
        return Prediction(choice, seconds(plan.undivided(), Split(), trace.work, trace.shape, rates))

    def call(
        self,
        choice: Choice,
        shortcuts: Sequence[Shortcuts],
        keeps_changes: bool,
        keeps_state: bool,
        exact_kernel: str | None = None,
        chunks: int = 1,
    ) -> list[m.EngineAnswer]:
        """Every busy rank's answer. With an `exact_kernel` the call uses that, and sends nothing in 8 bits.

        A run that `keeps_state` for each token keeps the shares that it began with.
        """
        plan, scheduler, model = self.placement.applied_to(self._plan), self._scheduler, self._model
        # Other shares would need another compile.
        keeps_state |= plan.stages > 1 or bool(plan.compile) or any(each.approximations for each in shortcuts)
        message = replace(self._message(choice, shortcuts, keeps_state), keeps_changes=keeps_changes, chunks=chunks)
        message = replace(message, kernel=exact_kernel, in_8_bits=False) if exact_kernel else message
        steps = [each.step for each in shortcuts if each.step is not None]
        answers = scheduler.sample(message, plan, steps or None)
        if refusal := next((each for each in answers if isinstance(each, m.NoStages)), None):
            raise NoStagesError(refusal.reason)
        held = dict(zip(choice.split.ranks(plan), (each.held_bytes for each in answers), strict=True))
        model.held = [held.get(rank, each) for rank, each in enumerate(model.held)]
        name = short_name(model.spec.path)
        scheduler.profile.note_split(Sampled(name, plan, choice.split, self.placement, not keeps_state))
        return answers

    def _message(self, choice: Choice, shortcuts: Sequence[Shortcuts], keeps_state: bool) -> m.CallEngine:
        plan, scheduler = self.placement.applied_to(self._plan), self._scheduler
        choice = scheduler.selector.with_shares(self._model, plan, choice, keeps_state)
        scheduler.selector.announce(self._model.spec, choice)
        return m.CallEngine(
            *(self._key, choice.split, plan.kernel),
            in_8_bits=plan.in_8_bits,
            is_traced=plan.is_traced and scheduler.profile.has_room_for_a_trace,
            speeds=choice.speeds,
            run_cache_bytes=choice.run_cache_bytes,
            compile=plan.compile,
            approximations=[(each.conditioning, each.approximations) for each in shortcuts],
            has_stale_keys=plan.has_stale_keys,
            by_rows=plan.by_rows,
        )

    def has_room_in_teams(self, activations: int) -> bool:
        """Whether the weights are placed for such calls, and no team needs another's."""
        model = self._model
        is_placed = model.placement is not None and model.plan == self._plan
        return is_placed and self.has_own_weights and activations <= model.demand.activations

    def start(self, choice: Choice, team: int, shortcuts: Shortcuts) -> TeamCall:
        """Have one team of a split that has run before make the last update's call. It may change nothing."""
        message = self._message(choice, [shortcuts], keeps_state=True)
        message = replace(message, is_for_one_team=True, keeps_changes=False, is_traced=False)
        return self._scheduler.start(message, self._plan, team, shortcuts.step)

    def wait(self, calls: Sequence[TeamCall]) -> TeamCall | None:
        return self._scheduler.wait(calls, self._plan)

    def cancel(self) -> None:
        self._scheduler.cancel()

    def help_with(self, split: Split) -> list[m.EngineAnswer]:
        """The busy workers' answers to calls that are no part of a sampling."""
        answers = self._scheduler.help_with(m.CallEngine(self._key, split, is_helper=True), self._model, self._plan)
        return [each for each in answers if each]

    def fetch(self, numbers: Sequence[int], was_answered: bool, ranks: Sequence[int] | None) -> Tensor:
        answers = self._models.finish(m.FetchFromEngine(self._key, numbers, was_answered, ranks), self._plan)
        return next(each for each in answers if each is not None)


def _require_possible(approximations: Approximations, plan: Plan) -> None:
    node = "ParallelDiTFastAttention" if approximations.window else "ParallelDiTStepCache"
    if plan.stages > 1:
        raise InputError(f"{node} cannot be used with PipeFusion. Remove it, or set pipefusion_parallel_degree to 1.")
    if approximations.window and plan.ring > 1:
        raise InputError(f"{node} cannot use ring attention. Set ring_degree to 1, and use ulysses_degree instead.")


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
