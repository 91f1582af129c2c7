"""Sending a model's calls to the workers, and keeping a run's constants, times and speeds."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..planning.placement_choice import Demand
from ..planning.plan import Plan
from ..protocol import messages as m
from ..utils.shares import balanced
from .constants import SentConstants
from .executor import Executor, Poll
from .model_manager import LoadedModel, ModelManager
from .profile import RunProfile
from .split_selector import SplitSelector


class Scheduler:
    def __init__(self, executor: Executor, models: ModelManager, poll: Poll) -> None:
        self._executor, self._models, self._poll = executor, models, poll
        self.constants = SentConstants()
        self.selector = SplitSelector()
        # The last request's stats, by rank. The list is replaced and never changed, because other threads read it.
        self.last_step: list[m.StepStats] = []
        self.profile = RunProfile()

    def forget(self) -> None:
        self.constants.forget()
        self.selector.forget()

    def upscale(self, model: LoadedModel, plan: Plan, tiles: Sequence[Tensor], activations: int) -> list[Tensor]:
        self._models.ready(model, plan, Demand(activations, 1))
        owners = balanced([each.numel() for each in tiles], len(plan.devices))
        results = self.help_with(m.Upscale(model.spec.key, list(tiles), owners), model, plan)
        return [results[owner][at] for at, owner in enumerate(owners)]

    def help_with(self, message: m.Request, model: LoadedModel, plan: Plan) -> list[Any]:
        """Every rank's answer to a request that is no part of a sampling."""
        answers = self._send(message, plan)
        self._models.end_run(model.spec, plan.patience)
        return [each.value for each in answers]

    def _send(self, message: m.Request, plan: Plan) -> list[m.Done]:
        try:
            answers = self._executor.ask(message, plan.patience, self._poll)
        except BaseException:
            self.forget()
            raise
        self.last_step = [replace(answer.stats, trace=None) for answer in answers]
        return answers

    def sample(self, call: m.CallEngine, plan: Plan, steps: Collection[int] | None) -> list[Any]:
        started, busy = time.perf_counter(), call.split.ranks(plan)
        graphs, answers = [each.compiled_graphs for each in self.last_step], self._send(call, plan)
        self.last_step = [
            each if rank in busy else replace(each, compute_seconds=0.0, wait_seconds=0.0)
            for rank, each in enumerate(self.last_step)
        ]
        self.profile.add(steps, time.perf_counter() - started, {rank: answers[rank].stats for rank in busy})
        if not plan.compile or graphs == [each.compiled_graphs for each in self.last_step]:
            seconds = [each.compute_seconds for each in self.last_step]
            self.selector.balance.observe(plan, call.split, call.speeds, seconds)
        return [answers[rank].value for rank in busy]
