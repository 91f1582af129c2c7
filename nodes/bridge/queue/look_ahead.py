"""When a sampling starts, the same sampler of the next queued prompts runs beside it.

Such a prompt gets the stored result only if its sampler's real inputs equal those that were guessed. So a wrong guess
costs time, and never changes a picture.
"""

import asyncio
import functools
import heapq
import logging
import time
import weakref
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy_execution.graph_utils import ExecutionBlocker
from comfy_execution.utils import CurrentNodeContext
from server import PromptServer

from ....dist_backend.errors import InputError, OutOfMemoryError
from ....dist_backend.protocol.messages import EngineTrace
from ...native.calls import Randomness
from ...native.client import SharedStateError
from ..sampling.custom_samplings import CustomSampling
from ..sampling.sampling_group import Member
from ..sampling.samplings import KSampling, Sampling, hindrance_of, is_on_workers, likeness, run_together, shapes_of
from .guesses import SAMPLERS, Guess, Queued, Running, is_stock_node
from .input_keys import NoKeyError, key_of
from .stored import Result, StoredResults

# No prompt further down the queue is looked at.
_DEPTH = 64
# A client queues a batch one prompt at a time, so the first may reach its sampler before the second has arrived.
_ARRIVAL_SECONDS = 0.1
# What ComfyUI's function gives after a node's outputs: nothing to show, no new nodes, and no pending task.
_NOTHING_ELSE: tuple[Any, ...] = {}, False, False


@dataclass
class _Record:
    """Of one model."""

    # By the latent's shapes and whether CFG is on: a call's trace, from a sampling that had all the workers.
    traces: dict[str, EngineTrace] = field(default_factory=dict)
    # How many look-aheads in a row were wasted, and for how many samplings there is therefore none.
    wasted: int = 0
    pause: int = 0
    # After a batch, how many samplings wait for a next prompt to arrive: its odd last one, and the next batch's first.
    waits: int = 0

    def note_waste(self) -> None:
        self.wasted, self.pause = self.wasted + 1, 2**self.wasted


@dataclass
class _Guest:
    queued: Queued
    sampling: Sampling
    key: Hashable


class LookAhead:
    def __init__(self, run_node: Callable[..., Awaitable[Any]]) -> None:
        self._run_node, self._stored = run_node, StoredResults()
        self._records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
        # For each prompt and node that has been tried, whether it was sampled. And the prompt that they ran beside.
        self._tried: dict[tuple[str, str], bool] = {}
        self._hosts: set[str] = set()

    def end_prompt(self) -> None:
        waiting = {each.id for each in _queued()}
        self._stored.keep_for(waiting)
        self._tried, self._hosts = {key: each for key, each in self._tried.items() if key[0] in waiting}, set()

    async def outputs(
        self, cache: Any, prompt_id: str, at: str, inputs: dict[str, list[Any]], run: Callable[[], Awaitable[Any]]
    ) -> Any:
        """What `run` would give for this node of the running prompt."""
        own = next((each for each in _running() if each.id == prompt_id), None)
        if own is None or at not in own.prompt:
            # It has been added to the graph by another node.
            self._stored.keep_for(())
            return await run()
        kind = own.prompt[at]["class_type"]
        if result := self._stored_result(own, kind, inputs):
            result.replay()
            return result.outputs, *_NOTHING_ELSE
        if not (sampling := _sampling_of(kind, inputs)):
            return await run()
        record = self._records.setdefault(sampling.model.router, _Record())
        if self._tried.get((prompt_id, at)):
            record.note_waste()
        guests = await self._guests(own, at, sampling, record, Running(own.prompt, cache, self._run_node))
        if guests and (outputs := self._run_beside(own, at, sampling, guests, record)):
            return outputs, *_NOTHING_ELSE
        found = await run()
        if is_on_workers(sampling.model) and (trace := sampling.model.router.client.trace):
            record.traces = dict([*record.traces.items(), (_size_of(sampling), trace)][-_DEPTH:])
        return found

    def _stored_result(self, own: Queued, kind: str, inputs: dict[str, list[Any]]) -> Result | None:
        if not self._stored.by_key:
            return None
        is_foreseen = self._stored.has_any_for(own.id)
        if not is_stock_node(kind):
            # It may change a model in place. In another workflow it may change anything.
            has_model = any(_is_or_has_a_model(each) for listed in inputs.values() for each in listed)
            if has_model or not (is_foreseen or own.id in self._hosts):
                self._stored.keep_for(())
        elif is_foreseen and any(key[0] == kind for key in self._stored.by_key):  # type: ignore[index]
            with suppress(NoKeyError):
                result = self._stored.by_key.get(key_of(kind, inputs))
                if result and result.is_sampling and (sampling := _sampling_of(kind, inputs)):
                    self._records[sampling.model.router].wasted = 0
                return result
        return None

    async def _guests(
        self, own: Queued, at: str, sampling: Sampling, record: _Record, running: Running
    ) -> list[_Guest]:
        deadline, record.waits = time.monotonic() + _ARRIVAL_SECONDS * bool(record.waits), max(0, record.waits - 1)
        while not _queued() and time.monotonic() < deadline:
            await asyncio.sleep(_ARRIVAL_SECONDS / 20)
        kind, preview = own.prompt[at]["class_type"], own.extra_data.get("preview_method")
        waiting = [
            each
            for each in _queued()
            if each.prompt.get(at, {}).get("class_type") == kind and each.extra_data.get("preview_method") == preview
            if (each.id, at) not in self._tried
        ]
        record.pause, is_paused = max(0, record.pause - 1), record.pause
        if not waiting or is_paused or self._stored.is_full or not _may_share(sampling):
            return []
        trace = record.traces.get(_size_of(sampling))
        count = sampling.model.router.client.samplings_at_once(trace, 1 + len(waiting), sampling.steps[0])
        guests: list[_Guest] = []
        for queued in waiting:
            if len(guests) + 1 < count and (guest := await self._guest(queued, at, sampling, running)):
                guests += [guest] * all(each.key != guest.key for each in guests)
        return guests

    async def _guest(self, queued: Queued, at: str, host: Sampling, running: Running) -> _Guest | None:
        guess, kind = Guess(queued, running, self._stored), queued.prompt[at]["class_type"]
        self._tried[queued.id, at] = False
        try:
            if not guess.differs_at(at):
                return None
            guess.check(at)
            inputs, _ = await guess.inputs(at)
            sampling, key = _sampling_of(kind, inputs), key_of(kind, inputs)
            is_alike = sampling and (likeness(sampling), sampling.steps) == (likeness(host), host.steps)
            is_new = key not in self._stored.by_key
            return _Guest(queued, sampling, key) if sampling and is_alike and is_new and _may_share(sampling) else None
        except Exception:
            # If it is the prompt's fault, its own turn will report it.
            logging.debug("Parallel DiT: the prompt %s cannot be sampled ahead.", queued.id, exc_info=True)
            return None

    def _run_beside(
        self, own: Queued, at: str, sampling: Sampling, guests: list[_Guest], record: _Record
    ) -> list[list[Any]] | None:
        """The running prompt's outputs. None if it has to start again, alone."""
        model, device = sampling.model, sampling.model.load_device
        logging.info("Parallel DiT: %d queued prompt(s) are sampled beside this one.", len(guests))
        self._hosts.add(own.id)
        record.waits = 2

        def run_own() -> tuple[Any, Randomness]:
            with CurrentNodeContext(own.id, at, 0):
                return _outputs(sampling.run(model)), Randomness.read(device)

        members, randomness = [host := Member(run_own, device)], Randomness.read(device)
        for guest in guests:
            result = Result(
                {guest.queued.id}, is_sampling=True, is_wanted=functools.partial(_is_queued, guest.queued.id)
            )
            task = functools.partial(self._run_guest, guest, at, result)
            members.append(Member(task, device, result.noting_progress))
        try:
            run_together(model, members, len(members))
        except (SharedStateError, InputError, OutOfMemoryError) as error:
            logging.info("Parallel DiT: the queued prompts are left to their own turns (%.200r).", error)
            record.note_waste()
            self._stored.keep_for(())
        outputs, randomness = host.value if host.has_succeeded else (None, randomness)
        randomness.restore(device)
        return outputs

    def _run_guest(self, guest: _Guest, at: str, result: Result) -> None:
        try:
            with CurrentNodeContext(guest.queued.id, at, 0), result.noting_randomness():
                result.outputs = _outputs(guest.sampling.run(guest.sampling.model))
        except Exception:
            logging.debug("Parallel DiT: the prompt %s was not sampled ahead.", guest.queued.id, exc_info=True)
        else:
            self._stored.by_key[guest.key], self._tried[guest.queued.id, at] = result, True


def _queued() -> list[Queued]:
    waiting = PromptServer.instance.prompt_queue.get_current_queue_volatile()[1]
    return [Queued(*each[:4]) for each in heapq.nsmallest(_DEPTH, waiting, key=lambda each: each[0])]


def _is_queued(prompt_id: str) -> bool:
    return any(each.id == prompt_id for each in _queued())


def _running() -> list[Queued]:
    return [Queued(*each[:4]) for each in list(PromptServer.instance.prompt_queue.currently_running.values())]


def _sampling_of(kind: str, inputs: dict[str, list[Any]]) -> Sampling | None:
    """If the node is a stock sampler that is to make one sampling, on the workers."""
    if kind not in SAMPLERS or not is_stock_node(kind) or any(len(each) != 1 for each in inputs.values()):
        return None
    given = {name: each[0] for name, each in inputs.items()}
    if any(isinstance(each, ExecutionBlocker) for each in given.values()):
        return None
    sampling = CustomSampling(given) if "guider" in given else KSampling(given, kind)
    is_usual = isinstance(latent := given.get("latent_image"), dict) and hasattr(latent.get("samples"), "is_nested")
    return sampling if is_usual and is_on_workers(sampling.model) else None


def _may_share(sampling: Sampling) -> bool:
    """Hooks in a prompt keep state in the model, and a pack's ControlNet or noise may keep it anywhere."""
    try:
        key_of("", dict(sampling.inputs))
    except NoKeyError:
        return False
    return not hindrance_of(sampling)


def _size_of(sampling: Sampling) -> str:
    return repr((shapes_of(sampling), sampling.steps[1]))


def _outputs(result: Any) -> list[list[Any]]:
    return [[result]] if isinstance(result, dict) else [[each] for each in result.result]


def _is_or_has_a_model(value: Any) -> bool:
    return isinstance(getattr(value, "model_patcher", value), ModelPatcher)
