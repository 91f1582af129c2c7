"""Several of ComfyUI's samplings in step with each other, so that their forwards reach the workers together.

Each is stock code on a thread of its own, and only one thread runs at a time. One batch would not do: samplers draw
their noise for a whole batch from one seed, some models take only one row, and prompts differ in length.
"""

import contextvars
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch


class _Sampling:
    def __init__(self, task: Callable[[], Any], device: torch.device) -> None:
        self._task, self._device = task, device
        # The thread receives (result, error), and sends (whether it has ended, value, error).
        self._inbox: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[tuple[bool, Any, BaseException | None]] = queue.SimpleQueue()
        arguments = self._run_task, torch.is_inference_mode_enabled()
        self.thread = threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True)
        self.has_ended = False
        # The request that it is waiting on, or its result once it has ended.
        self.value: Any = None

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
        if self.thread.ident is None:
            self.thread.start()
        else:
            self._inbox.put((result, error))
        self.has_ended, self.value, error = self._outbox.get()
        return error


class SamplingGroup:
    def __init__(self, tasks: Sequence[Callable[[], Any]], device: torch.device) -> None:
        self._members = [_Sampling(task, device) for task in tasks]

    def ask(self, request: Any) -> Any:
        """Called on a task's thread. Blocks until `run` has served the request, and returns the answer."""
        return next(each for each in self._members if each.thread is threading.current_thread()).ask(request)

    def run(self, serve: Callable[[list[Any]], list[Any]]) -> list[Any]:
        """The tasks' results. `serve` answers one request from each task that has not ended."""
        waiting, results = self._members, [None] * len(self._members)
        try:
            while waiting:
                for member, result in zip(waiting, results, strict=True):
                    if error := member.resume(result):
                        raise error
                waiting = [each for each in waiting if not each.has_ended]
                results = serve([each.value for each in waiting]) if waiting else []
        except BaseException as error:
            # ComfyUI's cancel is not an `Exception`.
            self._unwind(error)
            raise
        return [each.value for each in self._members]

    def _unwind(self, error: BaseException) -> None:
        for member in self._members:
            while member.thread.ident and not member.has_ended:
                member.resume(error=error)
