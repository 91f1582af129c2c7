"""Sending a model's calls to the workers, and keeping a run's constants, times and speeds."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..planning.cost import Split
from ..planning.placement_choice import Demand
from ..planning.plan import Plan
from ..protocol import messages as m
from ..utils.shares import balanced
from .constants import SentConstants
from .executor import Executor, Pending, Poll
from .model_manager import LoadedModel, ModelManager
from .profile import RunProfile
from .split_selector import SplitSelector


@dataclass(eq=False)
class TeamCall:
    """One job's call, which its team makes at a pace of its own."""

    pending: Pending
    split: Split
    team: int
    step: int | None

    @property
    def answers(self) -> list[Any]:
        """Empty until the call has been made."""
        return [each.value for each in self.pending.done()]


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

    def start(self, call: m.CallEngine, plan: Plan, team: int, step: int | None) -> TeamCall:
        return TeamCall(self._executor.post(call, call.split.team(plan, team)), call.split, team, step)

    def wait(self, calls: Sequence[TeamCall], plan: Plan) -> TeamCall | None:
        """One that has been made. None if they were stopped for another request's sake."""
        try:
            self._executor.wait([each.pending for each in calls], plan.patience, self._poll)
        except BaseException:
            self.forget()
            raise
        if call := next((each for each in calls if each.answers), None):
            ranks = call.split.team(plan, call.team)
            stats = {rank: each.stats for rank, each in zip(ranks, call.pending.done(), strict=True)}
            self.last_step = [stats.get(rank, each) for rank, each in enumerate(self.last_step)]
            seconds = max(each.compute_seconds + each.wait_seconds for each in stats.values())
            self.profile.add(None if call.step is None else [call.step], seconds / call.split.jobs, stats)
            self.selector.balance.observe_team(plan, ranks, seconds)
        return call

    def post(self, message: m.Request) -> None:
        """A failure shows in the next wait."""
        self._executor.post(message)

    def cancel(self) -> None:
        self._executor.cancel()
        self.forget()
