"""Turning jobs into requests: who runs beside whom, under which split, and with what from earlier steps."""

import itertools
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from ..cost import Split, Work
from ..errors import InputError
from ..plan import Plan
from ..protocol import messages as m
from ..shortcuts import Shortcuts
from ..weights.patches import Patches
from .account import Account
from .constants import Constants
from .crew import Crew, OnStep, Poll
from .jobs import Course, Job
from .model import ModelSpec
from .models import Model, Models
from .splitting import Splitter


class Calls:
    def __init__(self, crew: Crew, models: Models, poll: Poll) -> None:
        self._crew, self._models, self._poll = crew, models, poll
        self._constants = Constants()
        self.splitter = Splitter(models, self._ask)
        # For each conditioning of this run, the model and the layout that its memory belongs to, and its epoch.
        self._remembered: dict[str, tuple[object, int]] = {}
        self._epochs = itertools.count()
        self.last_step: dict[int, dict[str, Any]] = {}
        self.account = Account()
        # What the last forward measured for a calibration, summed over the workers.
        self.measured: Tensor | None = None

    def forget(self) -> None:
        self._constants.forget()
        self.splitter.forget()
        self._remembered = {}

    def entry_point(self, spec: ModelSpec, plan: Plan, patches: Patches, entry: str, inputs: Mapping[str, Any]) -> Any:
        self._models.ready(self._models.open(spec, plan), plan, patches)
        _, keep, _ = self._constants.replace({})
        return self._ask(m.Call(spec.key, entry, [dict(inputs)], keep, {}, {}, plan.kernel), plan)[0]

    def run(self, spec: ModelSpec, plan: Plan, patches: Patches, jobs: Sequence[Job | Course]) -> list[Any]:
        """As many of the first jobs as can run side by side."""
        model = self._models.open(spec, plan)
        self._models.patch(model, plan, patches)
        # Teams wait for each other at every block, so all must have the same number of passes.
        rhythms = [(len(job.calls), list(job.steps)) if isinstance(job, Course) else None for job in jobs]
        jobs = jobs[: min([plan.most_at_once, *(at for at, each in enumerate(rhythms) if each != rhythms[0])])]
        works = [self.splitter.work(model, plan, job.everything) for job in jobs]
        shortcuts = [job.shortcuts for job in jobs if isinstance(job, Job) and job.shortcuts]
        for each in shortcuts:
            _require_possible(each, plan)
        named = {name for job in jobs for name in job.everything}
        _require_steerable(named, plan, shortcuts)
        remembers = plan.stages > 1 or bool(shortcuts)
        names = {*self._remembered, *(job.conditioning for job in jobs if isinstance(job, Job) and remembers)}
        kept = len(jobs[0].calls) if isinstance(jobs[0], Course) else max(1, -(-len(names) // len(jobs)))
        blocks = model.anatomy.blocks if model.anatomy else 0
        extras: dict[str, Any] = {
            "conditionings": kept,
            "kept": max((each.kept(blocks) for each in shortcuts), default=0),
            "ulysses_only": "nag" in named or any(each.window for each in shortcuts),
        }
        choice = self.splitter.choose(model, plan, patches, [replace(work, **extras) for work in works], remembers)
        if choice.split.ring > 1 and any(each.window for each in shortcuts):
            raise InputError("Fast attention cannot cross machines, which takes a ring. Use one machine, or remove it.")
        jobs, works = jobs[: choice.split.teams], works[: choice.split.teams]
        tokens = min(max(work.lengths.values()) for work in works)
        call = m.Call(
            *(spec.key, "forward", [], [], {}, asdict(choice.split), plan.kernel),
            patches=min(plan.patches or plan.stages, tokens) if plan.stages > 1 else 1,
            speeds=choice.speeds,
            once_bytes=choice.once_bytes,
            compile=plan.compile,
            in_8_bits=plan.in_8_bits,
            is_traced=plan.is_traced and self.account.has_room_for_a_trace,
        )
        if courses := [job for job in jobs if isinstance(job, Course)]:
            return self._courses(call, plan, courses)
        return self._forwards(call, model, plan, [job for job in jobs if isinstance(job, Job)], works)

    def transcode(
        self, spec: ModelSpec, plan: Plan, entry: str, tensors: Sequence[Tensor], whole: bool, activations: int
    ) -> list[Tensor]:
        self._models.ready(self._models.open(spec, plan), plan, {}, activations)
        owners, loads = [0] * len(tensors), [0] * len(plan.devices)
        for at in sorted(range(len(tensors)), key=lambda at: -tensors[at].numel()):
            owners[at] = loads.index(min(loads))
            loads[owners[at]] += tensors[at].numel()
        answers = self._ask(m.Transcode(spec.key, entry, list(tensors), owners if whole else None), plan)
        self._models.rest_one(spec, plan.patience)
        return [torch.cat([part for part in parts if part is not None], dim=-2) for parts in zip(*answers, strict=True)]

    def _ask(self, message: m.Message, plan: Plan) -> list[Any]:
        return [answer.value for answer in self._answers(message, plan) if answer.value is not None]

    def _answers(self, message: m.Message, plan: Plan, on_step: OnStep | None = None) -> list[m.Done]:
        try:
            answers = self._crew.ask(message, plan.patience, self._poll, on_step)
        except BaseException:
            self.forget()
            raise
        # A VAE's report leaves the model's kernels in place. It is replaced whole, because other threads read it.
        self.last_step = {rank: self.last_step.get(rank, {}) | answer.report for rank, answer in enumerate(answers)}
        return answers

    def _sample(
        self, call: m.Call, plan: Plan, steps: Collection[int] | None, on_step: OnStep | None = None
    ) -> list[Any]:
        started, split = time.perf_counter(), Split(**call.split)
        answers = self._answers(call, plan, on_step)[: split.busy(plan)]
        for rank in range(len(answers), len(plan.devices)):
            self.last_step[rank] |= {"compute_seconds": 0.0, "wait_seconds": 0.0}
        self.account.add(steps, time.perf_counter() - started, answers)
        self.splitter.balance.observe(plan, split, call.speeds, [each.report["compute_seconds"] for each in answers])
        measured = [each.extras["measured"] for each in answers if each.extras["measured"] is not None]
        self.measured = torch.stack(measured).double().sum(0) if measured else None
        return [answer.value for answer in answers if answer.value is not None]

    def _forwards(self, call: m.Call, model: Model, plan: Plan, jobs: list[Job], works: list[Work]) -> list[Any]:
        held, keep, hold = self._constants.replace([dict(job.constants) for job in jobs])
        inputs = [{**job.inputs, **constants} for job, constants in zip(jobs, held, strict=True)]
        call = replace(call, jobs=inputs, keep=keep, hold=hold)
        if any(job.shortcuts for job in jobs):
            call = replace(call, shortcuts=[asdict(job.shortcuts or Shortcuts()) for job in jobs])
        names = [job.conditioning for job in jobs if job.conditioning is not None]
        if (call.patches > 1 or call.shortcuts) and len(names) == len(jobs):
            # The parent decides what is still of use, so that every worker makes the same passes.
            known = True
            for team, (name, work) in enumerate(zip(names, works, strict=True)):
                layout = model.identity, call.split, call.speeds, call.patches, team, work
                if name not in self._remembered or self._remembered[name][0] != layout:
                    self._remembered[name], known = (layout, next(self._epochs)), False
            exact = call.patches == 1 or not known or any(job.step < plan.warmup for job in jobs)
            call = replace(call, memories=[(name, self._remembered[name][1]) for name in names], exact=int(exact))
        return self._sample(call, plan, [job.step for job in jobs] if names else None)

    def _courses(self, call: m.Call, plan: Plan, courses: list[Course]) -> list[Any]:
        first = courses[0]
        jobs = [
            {"start": each.start, "sigmas": each.sigmas, "mix": each.mix, "calls": [vars(one) for one in each.calls]}
            for each in courses
        ]
        exact = max(1, sum(step < plan.warmup for step in first.steps))
        call = replace(call, entry="course", jobs=jobs, keep=self._constants.replace({})[1], exact=exact)
        return self._sample(
            call, plan, first.steps, lambda done: first.on_step(first.steps[done.number], done.denoised)
        )


def _require_possible(shortcuts: Shortcuts, plan: Plan) -> None:
    node = "ParallelDiTFastAttention" if shortcuts.window else "ParallelDiTStepCache"
    if plan.stages > 1:
        raise InputError(f"{node} cannot be used with PipeFusion. Remove it, or set pipefusion_parallel_degree to 1.")
    if shortcuts.window and plan.ring > 1:
        raise InputError(f"{node} cannot use ring attention. Set ring_degree to 1, and use ulysses_degree instead.")
    if plan.compile and (shortcuts.window or shortcuts.broadcast):
        what = node if shortcuts.window else f"{node}'s attention_broadcast"
        raise InputError(f"{what} cannot be used with TorchCompileModel. Remove one, or use the first_block cache.")


def _require_steerable(inputs: Collection[str], plan: Plan, shortcuts: Sequence[Shortcuts]) -> None:
    if "nag" in inputs and plan.tensor > 1:
        raise InputError("NAGuidance needs all of a token's heads. Remove it, or set tensor_parallel_degree to 1.")
    if "skipped" in inputs and any(each.window for each in shortcuts):
        raise InputError("SkipLayerGuidanceDiT cannot be used with ParallelDiTFastAttention. Remove one.")
