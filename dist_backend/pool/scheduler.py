"""Turning jobs into requests: which jobs run together, under which split, and with what state from earlier steps."""

import itertools
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..errors import InputError, UnsupportedError
from ..planning.approximations import Approximations
from ..planning.cost import Split, Work
from ..planning.plan import Plan
from ..protocol import messages as m
from ..utils.shares import balanced
from ..weights.model_spec import ModelSpec
from ..weights.patches import Patches
from .constants import SentConstants
from .executor import Executor, OnStep, Poll
from .jobs import DenoiseLoop, Job
from .model_manager import LoadedModel, ModelManager
from .profile import RunProfile
from .split_selector import SplitSelector


class Scheduler:
    def __init__(self, executor: Executor, models: ModelManager, poll: Poll) -> None:
        self._executor, self._models, self._poll = executor, models, poll
        self.constants = SentConstants()
        self.selector = SplitSelector(models)
        # For each conditioning of this run: the model and layout that its state was made for, and the state's epoch.
        self._states: dict[str, tuple[object, int]] = {}
        self._epochs = itertools.count()
        self._epoch = next(self._epochs)
        # The last request's stats, by rank. The list is replaced and never changed, because other threads read it.
        self.last_step: list[m.StepStats] = []
        self.profile = RunProfile()

    def forget(self) -> None:
        self.constants.forget()
        self.selector.forget()
        self._states, self._epoch = {}, next(self._epochs)

    def entry_point(self, spec: ModelSpec, plan: Plan, patches: Patches, entry: str, inputs: Mapping[str, Any]) -> Any:
        self._models.ready(self._models.open(spec, plan), plan, patches)
        _, keep, _ = self.constants.replace({})
        call = m.Execute(spec.key, [dict(inputs)], Split(), plan.kernel, entry, keep, epoch=self._epoch)
        return self._send(call, plan)[0].value

    def run(self, spec: ModelSpec, plan: Plan, patches: Patches, jobs: Sequence[Job | DenoiseLoop]) -> list[Any]:
        """Run as many of the first jobs as can go side by side, and return their results."""
        model = self._models.open(spec, plan)
        self._models.patch(model, plan, patches)
        # Jobs wait for each other at every block, so all must have the same number of passes.
        passes = [(len(job.calls), list(job.steps)) if isinstance(job, DenoiseLoop) else None for job in jobs]
        jobs = jobs[: min([plan.most_at_once, *(at for at, each in enumerate(passes) if each != passes[0])])]
        works = [self.selector.work(model, plan, job.everything) for job in jobs]
        approximations = [job.shortcuts for job in jobs if isinstance(job, Job) and job.shortcuts]
        for each in approximations:
            require_possible(each, plan)
        named = {name for job in jobs for name in job.everything}
        _require_editable(named, plan, approximations)
        has_window = any(each.window for each in approximations)
        keeps_state = plan.stages > 1 or bool(approximations)
        names = {*self._states, *(job.conditioning for job in jobs if isinstance(job, Job) and keeps_state)}
        kept = len(jobs[0].calls) if isinstance(jobs[0], DenoiseLoop) else max(1, -(-len(names) // len(jobs)))
        blocks = model.model_shape.blocks if model.model_shape else 0
        tensors = max((each.kept(blocks) for each in approximations), default=0)
        ulysses_only = "nag" in named or has_window
        sized = [replace(work, conditionings=kept, kept=tensors, ulysses_only=ulysses_only) for work in works]
        choice = self.selector.choose(model, plan, patches, sized, keeps_state)
        if choice.split.ring > 1 and has_window:
            raise InputError("Fast attention cannot cross machines, which takes a ring. Use one machine, or remove it.")
        jobs, works = jobs[: choice.split.jobs], works[: choice.split.jobs]
        tokens = min(max(work.lengths.values()) for work in works)
        call = m.Execute(
            *(spec.key, [], choice.split, plan.kernel),
            chunks=min(plan.patches or plan.stages, tokens) if plan.stages > 1 else 1,
            speeds=choice.speeds,
            run_cache_bytes=choice.run_cache_bytes,
            compile=plan.compile,
            in_8_bits=plan.in_8_bits,
            is_traced=plan.is_traced and self.profile.has_room_for_a_trace,
            epoch=self._epoch,
        )
        self.profile.last_call = self.selector.sampled(
            model, plan, choice.split, works[0], model.model_shape, could_cache=not keeps_state
        )
        if loops := [job for job in jobs if isinstance(job, DenoiseLoop)]:
            return self._loops(call, plan, loops)
        return self._forwards(call, model, plan, [job for job in jobs if isinstance(job, Job)], works)

    def upscale(self, model: LoadedModel, plan: Plan, tiles: Sequence[Tensor], activations: int) -> list[Tensor]:
        self._models.ready(model, plan, {}, activations)
        owners = balanced([each.numel() for each in tiles], len(plan.devices))
        results = self.help_with(m.Upscale(model.spec.key, list(tiles), owners), model, plan)
        return [results[owner][at] for at, owner in enumerate(owners)]

    def help_with(self, message: m.Request, model: LoadedModel, plan: Plan) -> list[Any]:
        """Every rank's answer to a request that is no part of a sampling."""
        answers = self._send(message, plan)
        self._models.end_run(model.spec, plan.patience)
        return [each.value for each in answers]

    def _send(self, message: m.Request, plan: Plan, on_step: OnStep | None = None) -> list[m.Done]:
        try:
            answers = self._executor.ask(message, plan.patience, self._poll, on_step)
        except BaseException:
            self.forget()
            raise
        self.last_step = [replace(answer.stats, trace=None) for answer in answers]
        return answers

    def sample(
        self, call: m.Execute | m.CallEngine, plan: Plan, steps: Collection[int] | None, on_step: OnStep | None = None
    ) -> list[Any]:
        started, busy = time.perf_counter(), call.split.busy(plan)
        answers = self._send(call, plan, on_step)[:busy]
        stats, idle = [answer.stats for answer in answers], self.last_step[busy:]
        self.last_step = self.last_step[:busy] + [replace(each, compute_seconds=0.0, wait_seconds=0.0) for each in idle]
        self.profile.add(steps, time.perf_counter() - started, stats)
        self.selector.balance.observe(plan, call.split, call.speeds, [each.compute_seconds for each in stats])
        return [answer.value for answer in answers if answer.value is not None]

    def _forwards(
        self, call: m.Execute, model: LoadedModel, plan: Plan, jobs: list[Job], works: list[Work]
    ) -> list[Any]:
        held, keep, hold = self.constants.replace([dict(job.constants) for job in jobs])
        inputs = [{**job.inputs, **constants} for job, constants in zip(jobs, held, strict=True)]
        call = replace(call, jobs=inputs, keep=keep, hold=hold)
        if any(job.shortcuts for job in jobs):
            call = replace(call, approximations=[job.shortcuts or Approximations() for job in jobs])
        names = [job.conditioning for job in jobs if job.conditioning is not None]
        if (call.chunks > 1 or call.approximations) and len(names) == len(jobs):
            # The parent decides which states are still valid, so that every worker makes the same passes.
            known = True
            for job, (name, work) in enumerate(zip(names, works, strict=True)):
                layout = model.identity, call.split, call.speeds, call.chunks, job, work
                if name not in self._states or self._states[name][0] != layout:
                    self._states[name], known = (layout, next(self._epochs)), False
            exact = call.chunks == 1 or not known or any(job.step < plan.warmup for job in jobs)
            call = replace(call, states=[(name, self._states[name][1]) for name in names], exact=int(exact))
        return self.sample(call, plan, [job.step for job in jobs] if names else None)

    def _loops(self, call: m.Execute, plan: Plan, loops: list[DenoiseLoop]) -> list[Any]:
        first = loops[0]
        jobs = [m.Loop(each.start, each.sigmas, each.mix, each.calls) for each in loops]
        exact = max(1, sum(step < plan.warmup for step in first.steps))
        call = replace(call, jobs=jobs, keep=self.constants.replace({})[1], exact=exact)
        return self.sample(call, plan, first.steps, lambda done: first.on_step(first.steps[done.number], done.denoised))


def require_possible(approximations: Approximations, plan: Plan) -> None:
    node = "ParallelDiTFastAttention" if approximations.window else "ParallelDiTStepCache"
    if plan.stages > 1:
        raise InputError(f"{node} cannot be used with PipeFusion. Remove it, or set pipefusion_parallel_degree to 1.")
    if approximations.window and plan.ring > 1:
        raise InputError(f"{node} cannot use ring attention. Set ring_degree to 1, and use ulysses_degree instead.")
    if plan.compile and (approximations.window or approximations.broadcast):
        what = node if approximations.window else f"{node}'s attention_broadcast"
        raise InputError(f"{what} cannot be used with TorchCompileModel. Remove one, or use the first_block cache.")


def _require_editable(inputs: Collection[str], plan: Plan, approximations: Sequence[Approximations]) -> None:
    if "nag" in inputs and plan.tensor > 1:
        raise UnsupportedError("NAGuidance needs all of a token's heads. Set tensor_parallel_degree to 1.")
    if "skipped" in inputs and any(each.window for each in approximations):
        raise InputError("SkipLayerGuidanceDiT cannot be used with ParallelDiTFastAttention. Remove one.")
