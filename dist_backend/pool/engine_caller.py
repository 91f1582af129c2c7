"""What every client of an engine does for a call: choose the split, place the weights, and note how it went."""

import math
import uuid
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves

from ..errors import OutOfMemoryError, ParallelDiTError, UnsupportedError
from ..planning import planner
from ..planning.config import FROM_HIDDEN_STATE
from ..planning.cost import Split
from ..planning.kept_memory import KeptMemory, kept_tensors
from ..planning.placement_choice import Demand
from ..planning.plan import ALONE, PLACEMENTS, SHARDED, STAGED, WHOLE, Plan
from ..planning.traffic import row_chunks
from ..protocol import messages as m
from ..weights.header import short_name
from ..weights.model_spec import ModelSpec
from .diagnosis import EngineError
from .engine_session import EngineSession, NoStagesError, Shortcuts
from .logs import log
from .pool import Pool
from .scheduler import TeamCall
from .split_selector import Choice

DIVERGES = "a patch that does not do the same in every worker"
_PIPEFUSION = "PipeFusion"
_Result = TypeVar("_Result")
_OWN_LOADING = "the MODEL is of another pack's class, which loads its weights in a way of its own"
_NO_PROJECTIONS = "it does not suit the way in which this model makes its keys and values, so qkv is used"


class Job(NamedTuple):
    # It has the call's `args`, `kwargs` and `batch`.
    call: Any
    shortcuts: Shortcuts
    # An estimate for the call, on one device.
    activation_bytes: int


class StartAgainError(Exception):
    """The workers that a call needs have missed a change, so the model has to be sent afresh."""


class _NoTokensError(EngineError):
    """Sharing out the tokens is impossible, or slower than one device."""


class EngineCaller:
    # The last call's choice, if it had several jobs and would be made again.
    teams: Choice | None

    def __init__(self, pool: Pool, spec: ModelSpec, name: str, plan: Plan, may_decline: bool) -> None:
        """With `may_decline`, a model that would run slower than on one device counts as unsupported."""
        self.spec, self.plan = replace(spec, engine=uuid.uuid4().hex), plan
        self._pool, self._name, self._may_decline = pool, name, may_decline
        self._as_asked, self._left_out = plan, dict[str, str]()
        # For the status: how many of the model's weights have a LoRA, and what a node may have made it compute in.
        self.patched_weights, self.dtype = 0, spec.compute_dtype
        # Of the last call: its trace, why each setting that did not apply did not, and its sums for a calibration.
        self.trace: m.EngineTrace | None = None
        self.left_out: dict[str, str] = {}
        self.measured: Tensor | None = None
        # The first trace of the latest run, for which the weights are placed, and how many calls a run has.
        self._basis: m.EngineTrace | None = None
        self._calls, self._usual_calls = 0, Demand.calls
        self._kept = KeptMemory()
        # The last run's choices, with which the next one starts at the same sizes.
        self._earlier: dict[Hashable, Choice] = {}
        self._latest: dict[Hashable, Choice] = {}
        # Whether the workers have shown that they cannot skip the model's blocks, or cannot take its rows in turn.
        self._refuses_stages = self._refuses_row_chunks = False
        # Since the workers ran out of memory: by rank, the most bytes of weights; and in how many runs they have.
        self._ceilings: Sequence[float] = ()
        self._has_run_out, self._runs_out = False, 0
        # Of the latest call: the bytes of weights that each rank was to have, and whether its rows went in turn.
        self._expected: Sequence[int] = ()
        self._chunks_were_rows = False
        self._forget_choices()

    def _may_idle(self, trace: m.EngineTrace) -> bool:
        """Whether some workers may miss the calls like this one."""
        return True

    def _may_be_staged(self) -> bool:
        return True

    def _require_ranks(self, ranks: Sequence[int]) -> None:
        """Raise `StartAgainError` unless these can make the next call."""

    def _can_start_again(self) -> bool:
        """Whether nothing was lost with the workers."""
        return True

    def _start_again(self) -> None:
        self.unload()

    def _session(self) -> AbstractContextManager[EngineSession]:
        raise NotImplementedError

    def samplings_at_once(self, trace: m.EngineTrace | None, waiting: int, steps: int) -> int:
        """How many of the `waiting` samplings to run together, given the trace of one like them if there is any."""
        if trace is None or self.plan.most_at_once == 1 or not self._pool.holds(self.spec):
            return min(self.plan.data, waiting)
        with self._session() as session:
            return session.samplings_at_once(trace, waiting, steps)

    def _start(self, job: Job, team: int, send: Callable[[EngineSession], object]) -> TeamCall | None:
        """Have one of the `teams` begin this job's call. None if all the workers have to take part in it."""
        if not (self.teams and self._pool.holds(self.spec)) or job.shortcuts.approximations:
            return None
        with self._session() as session:
            if not session.has_room_in_teams(job.activation_bytes):
                return None
            send(session)
            return session.start(self.teams, team, job.shortcuts)

    def _wait(self, calls: Sequence[TeamCall]) -> TeamCall | None:
        """One of them that has been made. None if all have been stopped, and should be made again together."""
        made = None
        try:
            with suppress(OutOfMemoryError, UnsupportedError):
                # If the workers have been lost meanwhile, others make the calls again.
                if self._pool.holds(self.spec):
                    with self._session() as session:
                        made = session.wait(calls)
        finally:
            self.teams = self.teams if made else None
        return made

    def cancel(self) -> None:
        """Stop the calls that teams are making."""
        self.teams = None
        with suppress(ParallelDiTError):
            if self._pool.holds(self.spec):
                with self._session() as session:
                    session.cancel()

    def _end_run(self) -> None:
        if self._calls:
            self._kept.end_run()
            self._usual_calls, self._calls, self._earlier, self._latest = self._calls, 0, self._latest, {}
            # Another program may have taken the memory for a moment. After a second time, the ceilings stay.
            self._runs_out, self._has_run_out = self._runs_out + self._has_run_out, False
            self._ceilings = self._ceilings if self._runs_out > 1 else ()
        self._forget_choices()

    @property
    def _plan_for_splits(self) -> Plan:
        return self.plan

    def _forget_choices(self) -> None:
        self._choices: dict[Hashable, Choice] = {}
        self._keeps_state = self._has_just_kept_state = False
        self.teams = None
        # For each conditioning with stale keys: the shapes, workers and stages that they are for.
        self._stale: dict[str, object] = {}

    def unload(self) -> None:
        self._pool.unload(self.spec)

    def use(self, plan: Plan) -> None:
        """Change the plan. The weights stay on the workers, unless it cuts the layers otherwise."""
        if plan != self._as_asked:
            if plan.tensor != self.plan.tensor:
                self.unload()
            self.plan = self._as_asked = plan
            self._left_out, self._ceilings, self._earlier, self._latest = {}, (), {}, {}
            self._forget_choices()

    def note_new_patches(self) -> None:
        """What was learned under the old ones may no longer hold."""
        self._refuses_stages, self._refuses_row_chunks, self._earlier = False, False, {}
        if not self._as_asked.by_rows:
            self.plan, self._left_out = replace(self._as_asked, compile=self.plan.compile), {}

    def _with_retries(self, work: Callable[[], _Result]) -> _Result:
        """Each of the errors that it catches has left the call's effects undone."""
        while True:
            try:
                return work()
            except StartAgainError:
                pass
            except NoStagesError as error:
                self._leave_stages(str(error))
            except OutOfMemoryError as error:
                self._take_less_memory(error)
            self._start_again()
            self._choices, self._earlier, self._stale, self.teams = {}, {}, {}, None

    def _take_less_memory(self, error: OutOfMemoryError) -> None:
        if self._has_run_out or not self._expected or not self._can_start_again():
            self._has_run_out, self._ceilings = False, ()
            raise error
        ceilings = list(self._ceilings or [math.inf] * len(self._expected))
        ceilings[error.rank] = self._expected[error.rank] / 2
        self._has_run_out, self._ceilings = True, tuple(ceilings)
        cause, name = str(error).partition(". ")[0], short_name(self.spec.path)
        log.warning("Parallel DiT: %s. %s is tried once more, with half as many weights on that device.", cause, name)

    def _leave_stages(self, reason: str) -> None:
        if self._chunks_were_rows:
            self._refuses_row_chunks = True
        elif self.plan.stages == 1:
            self._refuses_stages = True
            log.info("Parallel DiT: %s cannot run in stages, since %s.", short_name(self.spec.path), reason)
        else:
            self._share_tokens_instead(reason)
        self._chunks_were_rows = False

    def share_rows_instead(self, reason: str, under_any_patches: bool = False) -> None:
        """From now on the workers take batch rows and whole samplings, and never a part of the tokens."""
        plan = self.plan
        settings = {
            "ulysses_degree": plan.ulysses > 1 and not plan.automatic,
            "ring_degree": plan.ring > 1,
            "tensor_parallel_degree": plan.tensor > 1,
            "fsdp_degree": plan.fsdp > 1,
            _PIPEFUSION: plan.stages > 1,
            "exchange": plan.exchange != "auto",
            "exchange_8bit": plan.in_8_bits,
        }
        text = f"{reason}. Each worker has all of it, and takes batch rows or whole samplings"
        self._left_out |= {name: text for name, is_set in settings.items() if is_set}
        self.plan = plan.for_rows()
        self._as_asked = self.plan if under_any_patches else self._as_asked

    def _share_tokens_instead(self, reason: str) -> None:
        self._left_out[_PIPEFUSION] = f"{reason}. Its workers share out the tokens instead, which is exact"
        plan = self.plan
        # Ulysses must stay inside a machine.
        degrees = {"ring": plan.ring * plan.stages} if plan.machines else {"ulysses": plan.ulysses * plan.stages}
        self.plan = replace(plan, **degrees, stages=1, patches=0, stage_blocks=())  # type: ignore[arg-type]

    def _chunks(self, plan: Plan, stage_blocks: Sequence[int], split: Split, jobs: Sequence[Job]) -> int:
        """Of tokens if every job has stale keys to use, or of rows in exact stages. A model is called once for each."""
        is_ready = not self._has_just_kept_state
        if not plan.has_stale_keys:
            is_ready &= plan.stages > 1 and bool(self._calls) and not self._refuses_row_chunks
            return row_chunks(min(each.call.batch for each in jobs) // split.rows, plan.stages) if is_ready else 1
        for at, (call, shortcuts, _) in enumerate(jobs):
            is_ready &= self._stale.get(shortcuts.conditioning) == (layout := (split, at, _shapes(call), stage_blocks))
            is_ready &= bool(shortcuts.conditioning) and (shortcuts.step or 0) >= plan.warmup
            self._stale[shortcuts.conditioning] = layout
        return plan.patches or plan.stages if is_ready else 1

    def _choice(self, session: EngineSession, jobs: Sequence[Job]) -> Choice:
        """For as many of the first jobs as can go side by side."""
        known = self._choices.get(_key_of(session, jobs))
        if not known and not any(each.shortcuts.approximations for each in jobs):
            known = self._earlier.get(_sized_key_of(session, jobs))
        return known or Choice(self._splits(session, jobs)[0], (), 0, None, None)

    def _place(self, session: EngineSession, choice: Choice, jobs: Sequence[Job]) -> Sequence[Job] | None:
        """None if the call can be made. Otherwise the jobs for which a split has to be chosen again."""
        try:
            session.place(self._demand(session, jobs), self.patched_weights, self.dtype)
        finally:
            self._expected = session.expected_bytes
        if self._choice(session, jobs).split != choice.split:
            return jobs
        self._require_ranks(choice.split.ranks(session.placement.applied_to(self.plan)))
        # The jobs might not use the same layers, which the workers gather together.
        structures = {_structure(each.call.args, each.call.kwargs) for each in jobs[: choice.split.jobs]}
        return jobs[:1] if session.is_sharded and len(structures) > 1 else None

    def _demand(self, session: EngineSession, jobs: Sequence[Job]) -> Demand:
        batch, kinds = min(each.call.batch for each in jobs), {*PLACEMENTS}
        is_lossy = any(each.shortcuts.approximations for each in jobs)
        if is_lossy or self._refuses_stages or not self._may_be_staged():
            kinds -= {STAGED}
        if is_lossy and self._calls:
            # Other workers would lack what the method has kept.
            kinds &= {ALONE} if session.placement.kind == ALONE else {WHOLE, SHARDED}
        split = max(planner.allowed(self._plan_for_splits, len(jobs), batch, True), key=lambda each: each.jobs)
        shape, work = (self._basis.shape, self._basis.work) if self._basis else (None, None)
        activations, share = max(each.activation_bytes for each in jobs), split.jobs / split.workers
        if is_lossy or self.plan.has_stale_keys:
            activations += self._kept_bytes(jobs) // split.jobs
        return Demand(activations, share, split.jobs, shape, work, frozenset(kinds), self._usual_calls, self._ceilings)

    def _kept_bytes(self, jobs: Sequence[Job]) -> int:
        if self._calls and (basis := self._basis):
            for call, shortcuts, _ in jobs:
                tensors = kept_tensors(self.plan, shortcuts.approximations, basis.shape.blocks)
                self._kept.note(shortcuts.conditioning, tensors, call.batch, basis.shape, basis.work)
        case = _shapes(jobs[0].call)[:1], kept_tensors(self.plan, jobs[0].shortcuts.approximations, 1)
        return self._kept.expected(case)

    def _make_calls(
        self,
        session: EngineSession,
        choice: Choice,
        jobs: Sequence[Job],
        keeps_changes: bool = True,
        exact_kernel: str | None = None,
    ) -> list[m.EngineAnswer]:
        shortcuts = [each.shortcuts for each in jobs[: choice.split.jobs]]
        plan = session.placement.applied_to(self.plan)
        chunks = self._chunks(plan, session.placement.stage_blocks, choice.split, jobs[: choice.split.jobs])
        self._chunks_were_rows = chunks > 1 and not plan.has_stale_keys
        answers = session.call(choice, shortcuts, keeps_changes, self._keeps_state, exact_kernel, chunks)
        trace = self._note(session, answers)
        self._basis, self._chunks_were_rows = self._basis if self._calls else trace, False
        self._calls += 1
        if (key := _key_of(session, jobs)) not in self._choices:
            # Another split would lose what a lossy method has kept, and so give another picture.
            is_lossy = any(each.approximations for each in shortcuts)
            splits = [choice.split] if is_lossy else self._splits(session, jobs, trace)
            try:
                self._choices[key] = self._choose(session, splits, trace)
            except _NoTokensError as error:
                if self.plan.by_rows or is_lossy or not (session.has_own_weights and self._can_take_rows(jobs)):
                    raise
                log.info("Parallel DiT: %s is shared out by rows, as it has %s.", short_name(self.spec.path), error)
                self.share_rows_instead(f"the model has {error}")
                return answers
            self._latest |= {} if is_lossy else {_sized_key_of(session, jobs): self._choices[key]}
        is_settled = choice.split.jobs > 1 and self._choices[key].split == choice.split
        self.teams = self._choices[key] if is_settled else None
        # Each stage gathers its own blocks.
        histories = {(at * plan.stages // len(answers), each.gathered_shards) for at, each in enumerate(answers)}
        if len(histories) > plan.stages:
            raise EngineError(DIVERGES)
        return answers

    def _can_take_rows(self, jobs: Sequence[Job]) -> bool:
        return len(jobs) > 1 or jobs[0].call.batch > 1

    def _note(self, session: EngineSession, answers: Sequence[m.EngineAnswer]) -> m.EngineTrace:
        self.trace = trace = next(each.trace for each in answers if each.trace)
        asked = {"fsdp_degree": self.plan.fsdp, "tensor_parallel_degree": self.plan.tensor}
        unshardable = [name for name, degree in asked.items() if degree > 1 and not session.is_shardable]
        self.left_out = self._left_out | dict.fromkeys(unshardable, _OWN_LOADING) | dict(trace.left_out)
        if (exchange := self.plan.exchange) in FROM_HIDDEN_STATE and exchange not in trace.shape.swaps:
            self.left_out[f"the exchange {exchange}"] = _NO_PROJECTIONS
        sums = [each.measured for each in answers if each.measured is not None]
        self.measured = torch.stack(sums).double().sum(0) if sums else None
        self._has_just_kept_state = any(each.keeps_state for each in answers)
        self._keeps_state |= self._has_just_kept_state
        return trace

    def _splits(self, session: EngineSession, jobs: Sequence[Job], trace: m.EngineTrace | None = None) -> list[Split]:
        shortcuts, batch = [each.shortcuts for each in jobs], min(each.call.batch for each in jobs)
        return session.splits(self._plan_for_splits, shortcuts, batch, trace, bool(trace and self._may_idle(trace)))

    def _choose(self, session: EngineSession, splits: list[Split], trace: m.EngineTrace) -> Choice:
        is_shared_out = splits[0].workers > splits[0].jobs
        if is_shared_out and not trace.is_split and not trace.shape.blocks:
            raise _NoTokensError("no list of blocks whose tokens could be shared out")
        weighs_gathers = is_shared_out and self.plan.automatic and self._may_decline and trace.gathers_in_a_block
        weighs_gathers = weighs_gathers and self.plan.tensor == self.plan.stages == 1 and not session.is_sharded
        if len(splits) == 1 and not weighs_gathers:
            return Choice(splits[0], (), 0, None, None)
        prediction = session.predict(splits, trace)
        choice = prediction.choice
        slower = (choice.predicted_seconds or 0) / choice.split.jobs / prediction.one_worker_seconds
        if weighs_gathers and slower > 1:
            raise _NoTokensError(
                f"a model that needs all its tokens {trace.gathers_in_a_block} time(s) in each block, for "
                f"{', '.join(trace.reasons)}, and so would take {slower:.1f} times as long on the workers"
            )
        return choice


def _key_of(session: EngineSession, jobs: Sequence[Job]) -> Hashable:
    """All that the choice of a split depends on within a run."""
    windows = (each.shortcuts.approximations and each.shortcuts.approximations.window for each in jobs)
    return len(jobs), min(each.call.batch for each in jobs), any(windows), repr(session.placement)


def _sized_key_of(session: EngineSession, jobs: Sequence[Job]) -> Hashable:
    """With the latent's shape. A prompt's length matters little."""
    return _key_of(session, jobs), _shapes(jobs[0].call)[:1]


def _shapes(call: Any) -> tuple[torch.Size, ...]:
    """Of its tensors. The latent's is the first."""
    return tuple(each.shape for each in tree_leaves((call.args, call.kwargs)) if isinstance(each, Tensor))


def _structure(*values: Any) -> str:
    """Which arguments and options a call has, whatever their values."""
    leaves, tree = tree_flatten(values)
    return f"{tree} {[each is None for each in leaves]}"
