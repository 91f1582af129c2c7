"""Several of ComfyUI's samplings at once, so that each team of workers has a forward to compute.

Each is stock code on a thread of its own, and only one thread runs at a time. One batch would not do: samplers draw
their noise for a whole batch from one seed, some models take only one row, and prompts differ in length.
"""

import contextvars
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch

from ....dist_backend.pool.engine_caller import EngineCaller
from ....dist_backend.pool.scheduler import TeamCall
from ...native.client import SharedStateError


class Model(Protocol):
    """The methods are those of `Router`."""

    @property
    def client(self) -> EngineCaller: ...
    def run_each(self, jobs: list[Any]) -> list[Any]: ...
    def start(self, job: Any, team: int) -> TeamCall | None: ...
    def wait(self, calls: Sequence[TeamCall]) -> tuple[TeamCall, Any] | None: ...


class Member:
    def __init__(
        self,
        task: Callable[[], Any],
        device: torch.device,
        turn: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        """Its thread runs only inside a `turn`."""
        self._task, self._device, self._turn = task, device, turn
        # The thread receives (result, error), and sends (whether it has ended, value, error).
        self._inbox: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[tuple[bool, Any, BaseException | None]] = queue.SimpleQueue()
        arguments = self._run_task, torch.is_inference_mode_enabled()
        self.thread = threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True)
        self.has_ended = self.has_succeeded = False
        # The request that it is waiting on, or its result once it has ended.
        self.value: Any = None
        self.calls = 0

    def _run_task(self, inference: bool) -> None:
        try:
            with torch.inference_mode(inference), torch.no_grad():
                self._outbox.put((True, self._task(), None))
        except BaseException as error:
            self._outbox.put((True, None, error))

    def ask(self, request: Any) -> Any:
        # Some samplers draw from the global generators, which the other members reseed meanwhile.
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            self._outbox.put((False, request, None))
            result, error = self._inbox.get()
        if error:
            raise error
        return result

    def resume(self, result: Any = None, error: BaseException | None = None) -> BaseException | None:
        """Let it run until it asks again or ends. Returns the error that it ended with."""
        with self._turn():
            if self.thread.ident is None:
                self.thread.start()
            else:
                self._inbox.put((result, error))
            self.has_ended, self.value, error = self._outbox.get()
        self.has_succeeded, self.calls = self.has_ended and not error, self.calls + 1
        return error


class SamplingGroup:
    def __init__(self, members: Sequence[Member], model: Model, width: int) -> None:
        """At most `width` of them are under way at a time."""
        self._members, self._model, self._width = members, model, width
        self._unstarted = deque(members)
        # Those whose requests have yet to be sent, and those whose requests a team has.
        self._asking: list[Member] = []
        self._computing: dict[TeamCall, Member] = {}

    def ask(self, request: Any) -> Any:
        """Called on a member's thread. Blocks until `run` has served the request, and returns the answer."""
        return next(each for each in self._members if each.thread is threading.current_thread()).ask(request)

    def run(self) -> None:
        """Until all have ended, or one raises."""
        try:
            while self._start_members() or self._computing:
                self._start_calls()
                self._finish_a_call() if self._computing else self._call_together()
        except BaseException as error:
            # ComfyUI's cancel is not an `Exception`.
            if self._computing:
                self._model.client.cancel()
            for member in self._members:
                while member.thread.ident and not member.has_ended:
                    member.resume(error=error)
            raise

    def _keeps_state_on_its_workers(self, member: Member) -> bool:
        return bool(member.value.sent.shortcuts.approximations) or self._model.client.plan.has_stale_keys

    def _start_members(self) -> bool:
        """Returns whether any is asking."""
        if not any(map(self._keeps_state_on_its_workers, self._asking)):
            while self._unstarted and len(self._asking) + len(self._computing) < self._width:
                self._resume(self._unstarted.popleft(), None)
        return bool(self._asking)

    def _resume(self, member: Member, result: Any) -> None:
        if error := member.resume(result):
            raise error
        self._asking += [member] * (not member.has_ended)

    def _start_calls(self) -> None:
        """Each free team takes the sampling that is furthest behind, so that they all end at about the same time."""
        client, left = self._model.client, len(self._asking) + len(self._computing)
        teams = client.teams.split.jobs if client.teams else 0
        # The last few are given all the workers, unless that would take another compile.
        if left < teams and not client.plan.compile:
            return
        free = [team for team in range(teams) if all(each.team != team for each in self._computing)]
        for team, member in zip(free, sorted(self._asking, key=lambda each: each.calls), strict=False):
            if not (call := self._model.start(member.value, team)):
                client.teams = None
                return
            self._asking.remove(member)
            self._computing[call] = member

    def _finish_a_call(self) -> None:
        if made := self._model.wait([*self._computing]):
            self._resume(self._computing.pop(made[0]), made[1])
        else:
            self._asking += self._computing.values()
            self._computing = {}

    def _call_together(self) -> None:
        asking = sorted(self._asking, key=self._members.index)
        if not (keeps_state := any(map(self._keeps_state_on_its_workers, asking))):
            # One round shows the teams. In a second, a fast one would wait for a slow one.
            asking = sorted(asking, key=lambda each: each.calls)[: self._model.client.plan.most_at_once]
        self._asking = [each for each in self._asking if each not in asking]
        for member, result in zip(asking, self._model.run_each([each.value for each in asking]), strict=True):
            self._resume(member, result)
        if keeps_state and 0 < len(self._asking) < len(asking):
            # The others would go to other workers, which lack what they have kept.
            raise SharedStateError
