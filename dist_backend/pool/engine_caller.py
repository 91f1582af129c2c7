"""What every client of an engine does for a call: choose the split, place the weights, and note how it went."""

import uuid
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves

from ..planning.config import FROM_HIDDEN_STATE
from ..planning.cost import Split
from ..planning.plan import Plan
from ..protocol import messages as m
from ..weights.model_spec import ModelSpec
from .diagnosis import EngineError
from .engine_session import EngineSession, NoStagesError, Shortcuts
from .pool import Pool
from .split_selector import Choice

DIVERGES = "a patch that does not do the same in every worker"
_PIPEFUSION = "PipeFusion"
_Result = TypeVar("_Result")
_OWN_LOADING = "the MODEL is of another pack's class, which loads its weights in a way of its own"
_NO_PROJECTIONS = "a layer that it would give all the tokens also computes something else, so qkv is used"


class Job(NamedTuple):
    # It has the call's `args`, `kwargs` and `batch`.
    call: Any
    shortcuts: Shortcuts
    # An estimate for the call, on one device.
    activation_bytes: int


class EngineCaller:
    # Whether a worker may miss a call. A mirror's may not, since each must see what the call changes.
    _may_idle = False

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
        self._forget_choices()

    @property
    def _plan_for_splits(self) -> Plan:
        return self.plan

    def _forget_choices(self) -> None:
        self._choices: dict[Hashable, Choice] = {}
        self._keeps_state = self._has_just_kept_state = False
        # For each conditioning with stale keys: the shapes and the workers that they are for.
        self._stale: dict[str, object] = {}

    def unload(self) -> None:
        self._pool.unload(self.spec)

    def use(self, plan: Plan) -> None:
        """Change the plan. The weights stay on the workers, unless it divides them otherwise."""
        if plan != self._as_asked:
            if len({(each.tensor, each.stages, each.stage_blocks) for each in (plan, self.plan)}) > 1:
                self.unload()
            self.plan = self._as_asked = plan
            self._left_out = {}
            self._forget_choices()

    def try_stages_again(self) -> None:
        """Call this when the model's patches have changed."""
        if self._left_out.pop(_PIPEFUSION, None):
            self.unload()
            self.plan = replace(self._as_asked, compile=self.plan.compile)

    def _in_stages_if_possible(self, work: Callable[[], _Result]) -> _Result:
        try:
            return work()
        except NoStagesError as error:
            self._left_out[_PIPEFUSION] = f"{error}. Its workers share out the tokens instead, which is exact"
        self.unload()
        self._forget_choices()
        plan = self.plan
        # Ulysses must stay inside a machine.
        degrees = {"ring": plan.ring * plan.stages} if plan.machines else {"ulysses": plan.ulysses * plan.stages}
        self.plan = replace(plan, **degrees, stages=1, patches=0, stage_blocks=())  # type: ignore[arg-type]
        return work()

    def _chunks(self, split: Split, jobs: Sequence[Job]) -> int:
        """One, which is exact, unless every job has stale keys to use. A model is called once for each."""
        plan, is_ready = self.plan, not self._has_just_kept_state
        for at, (call, shortcuts, _) in enumerate(jobs if plan.stages > 1 else ()):
            shapes = [each.shape for each in tree_leaves((call.args, call.kwargs)) if isinstance(each, Tensor)]
            is_ready &= self._stale.get(shortcuts.conditioning) == (layout := (split, at, shapes))
            is_ready &= bool(shortcuts.conditioning) and (shortcuts.step or 0) >= plan.warmup
            self._stale[shortcuts.conditioning] = layout
        return plan.patches or plan.stages if is_ready and plan.stages > 1 else 1

    def _choice(self, session: EngineSession, jobs: Sequence[Job]) -> Choice:
        """For as many of the first jobs as can go side by side."""
        return self._choices.get(_key_of(jobs)) or Choice(self._splits(session, jobs)[0], (), 0, None, None)

    def _place(self, session: EngineSession, choice: Choice, jobs: Sequence[Job]) -> bool:
        """False if the jobs must go one by one: they might not use the same layers, which workers gather together."""
        activations = max(each.activation_bytes for each in jobs) * choice.split.jobs // choice.split.workers
        session.place(activations, self.patched_weights, self.dtype)
        taken = jobs[: choice.split.jobs]
        return not session.is_sharded or len({_structure(each.call.args, each.call.kwargs) for each in taken}) == 1

    def _make_calls(
        self,
        session: EngineSession,
        choice: Choice,
        jobs: Sequence[Job],
        keeps_changes: bool = True,
        exact_kernel: str | None = None,
    ) -> list[m.EngineAnswer]:
        shortcuts = [each.shortcuts for each in jobs[: choice.split.jobs]]
        chunks = self._chunks(choice.split, jobs[: choice.split.jobs])
        answers = session.call(choice, shortcuts, keeps_changes, self._keeps_state, exact_kernel, chunks)
        trace = self._note(session, answers)
        if (key := _key_of(jobs)) not in self._choices:
            # Another split would lose what a lossy method has kept, and so give another picture.
            is_lossy = any(each.approximations for each in shortcuts)
            splits = [choice.split] if is_lossy else self._splits(session, jobs, trace)
            self._choices[key] = self._choose(session, splits, trace)
        # Each stage gathers its own blocks.
        histories = {(at * self.plan.stages // len(answers), each.gathered_shards) for at, each in enumerate(answers)}
        if len(histories) > self.plan.stages:
            raise EngineError(DIVERGES)
        return answers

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
        return session.splits(self._plan_for_splits, shortcuts, batch, trace, self._may_idle)

    def _choose(self, session: EngineSession, splits: list[Split], trace: m.EngineTrace) -> Choice:
        is_shared_out = splits[0].workers > splits[0].jobs
        if is_shared_out and not trace.is_split and not trace.shape.blocks:
            raise EngineError("a model with no list of blocks whose tokens could be shared out")
        weighs_gathers = is_shared_out and self.plan.automatic and self._may_decline and trace.gathers_in_a_block
        weighs_gathers = weighs_gathers and self.plan.tensor == self.plan.stages == 1 and not session.is_sharded
        if len(splits) == 1 and not weighs_gathers:
            return Choice(splits[0], (), 0, None, None)
        prediction = session.predict(splits, trace)
        choice = prediction.choice
        slower = (choice.predicted_seconds or 0) / choice.split.jobs / prediction.one_worker_seconds
        if weighs_gathers and slower > 1:
            raise EngineError(
                f"a forward that needs all its tokens {trace.gathers_in_a_block} time(s) in each block, for "
                f"{', '.join(trace.reasons)}, and so would take {slower:.1f} times as long on the workers"
            )
        return choice


def _key_of(jobs: Sequence[Job]) -> Hashable:
    """All that the choice of a split depends on within a run."""
    windows = (each.shortcuts.approximations and each.shortcuts.approximations.window for each in jobs)
    return len(jobs), min(each.call.batch for each in jobs), any(windows)


def _structure(*values: Any) -> str:
    """Which arguments and options a call has, whatever their values."""
    leaves, tree = tree_flatten(values)
    return f"{tree} {[each is None for each in leaves]}"
