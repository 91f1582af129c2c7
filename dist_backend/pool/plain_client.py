"""The client of a model that the workers build from its file, and that is called with plain data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..errors import UnsupportedError
from ..planning.cost import Split
from ..planning.placement_choice import Demand
from ..planning.plan import Plan
from ..protocol import messages as m
from ..protocol import plain
from ..protocol.codec import Value
from ..protocol.plain_calls import PlainCall, RandomStates, random_states, restore_random_states
from ..utils.shares import balanced
from ..weights.model_spec import ModelSpec
from .diagnosis import EngineError
from .engine_caller import EngineCaller, Job
from .engine_session import EngineSession
from .pool import Pool
from .scheduler import TeamCall

_CPU = torch.device("cpu")


class NotSentError(UnsupportedError):
    def __init__(self, what: str) -> None:
        super().__init__(text := f"{what}, which is not plain data", [text])
        self.what = what


class PlainClient(EngineCaller):
    """Raises `UnsupportedError` for what is better left to the host, with nothing changed.

    In each call, `home` is the device that the host would have computed on.
    """

    def __init__(
        self,
        pool: Pool,
        spec: ModelSpec,
        name: str,
        plan: Plan,
        adapter: str,
        kinds: plain.Kinds,
        settings: Mapping[str, Value] | None = None,
        may_decline: bool = True,
    ) -> None:
        super().__init__(pool, spec, name, plan, may_decline)
        self._opening = m.OpenEngine(self.spec.key, adapter, (spec.path, spec.stamp), dict(settings or {}))
        # What the adapter builds the model from, besides the file. Assign another object to have it built again.
        self.recipe: Any = None
        self._kinds, self._built = kinds, list[Any]()

    @property
    def _plan_for_splits(self) -> Plan:
        """The prompt and the negative prompt may be separate jobs, so CFG groups take jobs too."""
        return replace(self.plan, data=self.plan.data * self.plan.cfg, cfg=1)

    def call_each(self, jobs: Sequence[Job], home: torch.device) -> list[Any]:
        """The results of the jobs' `PlainCall`s, which run side by side as far as the plan allows."""
        return self._with_retries(lambda: self._call_each(jobs, home))

    def _call_each(self, jobs: Sequence[Job], home: torch.device) -> list[Any]:
        results: list[Any] = []
        with self._session() as session:
            while len(results) < len(jobs):
                results += self._call(session, jobs[len(results) :][: self._plan_for_splits.most_at_once], home)
        return results

    def _call(self, session: EngineSession, jobs: Sequence[Job], home: torch.device) -> list[Any]:
        choice = self._choice(session, jobs)
        self._send(session, [[each.call] for each in jobs[: choice.split.jobs]], home, is_kept=True)
        if others := self._place(session, choice, jobs):
            return self._call(session, others, home)
        results = self._read(self._make_calls(session, choice, jobs), home)
        return self._call(session, jobs[:1], home) if results is None else [result for (result,) in results]

    def start(self, job: Job, team: int, home: torch.device) -> TeamCall | None:
        return self._start(job, team, lambda session: self._send(session, [[job.call]], home, True, waits=False))

    def wait(self, calls: Sequence[TeamCall], home: torch.device) -> tuple[TeamCall, Any] | None:
        """One of them with its result. None if all have to be made again, through `call_each`."""
        if (made := self._wait(calls)) and not any(each.keeps_state for each in made.answers):
            return made, (self._read(made.answers, home) or [])[0][0]
        self.cancel()
        return None

    def help_with(
        self,
        calls: Sequence[PlainCall],
        home: torch.device,
        room: int,
        whole: bool = False,
        results_on: torch.device | None = None,
    ) -> list[Any]:
        """A VAE's results. The workers take a band of each call, or with `whole` share the calls out.

        `room` is the bytes that the largest call would need on one device.
        """
        with self._session(is_helper=True) as session:

            def run(split: Split, jobs: Sequence[Sequence[PlainCall]]) -> list[list[Any]] | None:
                self._send(session, jobs, home, is_kept=False)
                session.place(Demand(room * split.jobs // split.workers, 1))
                return self._read(session.help_with(split), home, results_on)

            if whole:
                sizes = [sum(map(Tensor.numel, _tensors_in(each.args))) for each in calls]
                owners = balanced(sizes, count := min(len(calls), session.workers))
                jobs = [[call for call, owner in zip(calls, owners, strict=True) if owner == at] for at in range(count)]
                if results := run(Split(jobs=count), jobs):
                    return [results[owner].pop(0) for owner in owners]
            results = run(Split(ulysses=session.workers), [calls])
        assert results is not None
        return results[0]

    def _send(
        self,
        session: EngineSession,
        jobs: Sequence[Sequence[PlainCall]],
        home: torch.device,
        is_kept: bool,
        waits: bool = True,
    ) -> None:
        """With `is_kept`, the workers keep the large tensors in case they come again."""
        content, blobs = list[Any](), list[Tensor]()
        for calls in jobs:
            data, own = self._packed((random_states(home), [each.as_tuple() for each in calls]), home)
            content.append([data, len(blobs), len(blobs) + len(own)])
            blobs += own
        session.update({"jobs": content}, blobs, is_first=not is_kept, waits=waits)

    def _packed(self, value: Any, home: torch.device) -> tuple[Value, list[Tensor]]:
        try:
            data, tensors = plain.pack(value, home, self._kinds)
        except plain.NotPlainError as error:
            raise NotSentError(str(error)) from None
        return data, [plain.bytes_of(each).cpu() for each in tensors]

    def _read(
        self, answers: Sequence[m.EngineAnswer], home: torch.device, results_on: torch.device | None = None
    ) -> list[list[Any]] | None:
        """Each job's results. None if several have drawn random numbers, which they must then draw in turn."""
        leaders = [each for each in answers if each.content is not None]
        if len(leaders) > 1 and any(each.keeps_state for each in leaders):
            return None
        self.trace, results = leaders[0].trace, list[list[Any]]()
        for leader in leaders:
            parts = zip(*(each.blobs for each in answers if each.job == leader.job and each.blobs), strict=True)
            blobs = [torch.cat(each) if each[1:] else each[0] for each in parts]
            states: RandomStates | None
            own, states = plain.unpack(leader.content, blobs, results_on or home, self._kinds)
            if states:
                restore_random_states(states, home)
            results.append(own)
        return results

    @contextmanager
    def _session(self, is_helper: bool = False) -> Iterator[EngineSession]:
        try:
            with self._pool.engine(self.spec, self._name, self._opening, self.plan, is_helper) as session:
                if list(map(id, self._built)) != [id(session.identity), id(self.recipe)]:
                    self._built, (data, blobs) = [], self._packed(self.recipe, _CPU)
                    session.update({"recipe": data}, blobs, is_first=True)
                    self._built = [session.identity, self.recipe]
                yield session
        except EngineError as error:
            raise UnsupportedError(str(error)) from error

    def end_run(self) -> None:
        self._end_run()


def _tensors_in(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]
