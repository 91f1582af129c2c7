"""Turning jobs into requests: who runs beside whom, under which split, and with which stale keys."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from ..cost import Work
from ..plan import Plan
from ..protocol import messages as m
from ..weights.patches import Patches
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
        # For each conditioning of this run, the model and the layout that its stale keys belong to.
        self._remembered: dict[str, tuple[object, str]] = {}
        self.last_step: dict[int, dict[str, Any]] = {}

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
        names = {*self._remembered, *(job.conditioning for job in jobs if isinstance(job, Job))}
        kept = len(jobs[0].calls) if isinstance(jobs[0], Course) else -(-len(names) // len(jobs))
        split = self.splitter.choose(model, plan, patches, [replace(work, conditionings=kept) for work in works])
        jobs, works = jobs[: split.teams], works[: split.teams]
        tokens = min(max(work.lengths.values()) for work in works)
        count = min(plan.patches or plan.stages, tokens) if plan.stages > 1 else 1
        call = m.Call(spec.key, "forward", [], [], {}, asdict(split), plan.kernel, count)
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

    def _ask(self, message: m.Message, plan: Plan, on_step: OnStep | None = None) -> list[Any]:
        try:
            answers = self._crew.ask(message, plan.patience, self._poll, on_step)
        except BaseException:
            self.forget()
            raise
        self.last_step = {rank: answer.report for rank, answer in enumerate(answers) if answer.report} or self.last_step
        return [answer.value for answer in answers if answer.value is not None]

    def _forwards(self, call: m.Call, model: Model, plan: Plan, jobs: list[Job], works: list[Work]) -> list[Any]:
        held, keep, hold = self._constants.replace([dict(job.constants) for job in jobs])
        inputs = [{**job.inputs, **constants} for job, constants in zip(jobs, held, strict=True)]
        call = replace(call, jobs=inputs, keep=keep, hold=hold)
        names = [job.conditioning for job in jobs if job.conditioning is not None]
        if call.patches > 1 and len(names) == len(jobs):
            # The parent decides, so that every worker makes the same passes.
            layouts = [(model.identity, repr((call.split, call.patches, *each))) for each in enumerate(works)]
            known = [self._remembered.get(name) for name in names] == layouts
            self._remembered.update(zip(names, layouts, strict=True))
            call = replace(call, memories=names, exact=int(not known or any(job.step < plan.warmup for job in jobs)))
        return self._ask(call, plan)

    def _courses(self, call: m.Call, plan: Plan, courses: list[Course]) -> list[Any]:
        first = courses[0]
        jobs = [
            {"start": each.start, "sigmas": each.sigmas, "mix": each.mix, "calls": [vars(one) for one in each.calls]}
            for each in courses
        ]
        exact = max(1, sum(step < plan.warmup for step in first.steps))
        call = replace(call, entry="course", jobs=jobs, keep=self._constants.replace({})[1], exact=exact)
        return self._ask(call, plan, lambda done: first.on_step(first.steps[done.number], done.denoised))
