"""The ComfyUI engine as ComfyUI's process sees it: it keeps the workers' copy of a model up to date, and calls it."""

import pickle
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import comfy.model_management as management
import torch
from comfy.cli_args import args
from torch import Tensor

from ...dist_backend.errors import ParallelDiTError, UnsupportedError, WorkerError
from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import ModelSpec, Pool
from ...dist_backend.pool.diagnosis import EngineError
from ...dist_backend.pool.engine_session import EngineSession, engine_plan
from ...dist_backend.pool.split_selector import Choice
from ...dist_backend.protocol import messages as m
from .calls import Call, Weights
from .mirror.classify import TENSORS
from .mirror.heap import Heap, MirrorError, Update
from .mirror.origins import search_path
from .mirror.tensors import RemoteTensor


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class EngineClient:
    """Raises `UnsupportedError` for what is better left to stock ComfyUI, with nothing changed."""

    def __init__(self, pool: Pool, spec: ModelSpec, name: str, plan: Plan, may_decline: bool) -> None:
        """With `may_decline`, a model that would run slower than on one device counts as unsupported."""
        self.spec, self.plan = replace(spec, engine=uuid.uuid4().hex), engine_plan(plan)
        self._pool, self._name, self._may_decline = pool, name, may_decline
        self._opening = m.OpenEngine(self.spec.key, search_path(), _as_tensor(pickle.dumps(vars(args))))
        # Which loading of the model the heap belongs to, and whether the workers have had the whole of every update.
        self._identity: object = None
        self._is_whole = True
        # Those of the last calls, which the next run is likely to have too.
        self._weights: Weights
        self._patches: tuple[Any, ...] = ()
        self._heap = self._new_heap()
        self.trace: m.EngineTrace | None = None
        self._begin_run()

    def _new_heap(self) -> Heap:
        heap, fetch = Heap(management.get_torch_device(), is_worker=False), weakref.WeakMethod(self._fetch)
        heap.fetch = lambda tensor: (fetch() or _lost)(tensor)
        self._next_number, self._was_answered = -1, True
        return heap

    def _begin_run(self) -> None:
        self._is_first, self._keeps_state = True, False
        self._choices: dict[tuple[int, int], Choice] = {}

    def call_each(
        self, weights: Weights, calls: Sequence[Call], activations: int, steps: list[int] | None
    ) -> list[Any]:
        """The calls' results. They run side by side if the plan allows, and if the model keeps no state."""
        results: list[Any] = []
        with self._session() as session:
            while len(results) < len(calls):
                wave = calls[len(results) :][: 1 if self._keeps_state else self.plan.most_at_once]
                results += self._call(session, weights, wave, activations, steps)
        return results

    def _call(
        self, session: EngineSession, weights: Weights, calls: Sequence[Call], activations: int, steps: list[int] | None
    ) -> list[Any]:
        splits = session.splits(*(key := (len(calls), min(each.batch for each in calls))))
        choice = self._choices.get(key) or Choice(splits[0], (), 0, None, None)
        self._send(session, weights, tuple(calls[: choice.split.jobs]))
        session.place(activations * choice.split.jobs // choice.split.workers)
        answers = session.call(choice, steps)
        leaders = [each for each in answers if each.pickled is not None]
        self.trace = trace = leaders[0].trace
        assert trace is not None
        if key not in self._choices:
            self._choices[key] = self._choose(session, session.splits(*key, trace), trace)
        if choice.split.jobs > 1:
            self._keeps_state = any(each.keeps_state for each in answers)
            return [] if self._keeps_state else [self._read_alone(each) for each in leaders]
        if len({each.next_number for each in answers}) > 1:
            raise EngineError("a patch that does not do the same in every worker")
        ((result, randomness),) = self._read(leaders[0])
        self._next_number, self._was_answered = leaders[0].next_number, True
        randomness.restore(self._heap.device)
        return [result]

    def _choose(self, session: EngineSession, splits: list[Any], trace: m.EngineTrace) -> Choice:
        is_shared_out = splits[0].workers > splits[0].jobs
        if is_shared_out and not trace.is_split and not trace.shape.blocks:
            raise EngineError("a model with no list of blocks whose tokens could be shared out")
        weighs_gathers = is_shared_out and self.plan.automatic and self._may_decline and trace.gathers_in_a_block
        if len(splits) == 1 and not weighs_gathers:
            return Choice(splits[0], (), 0, None, None)
        prediction = session.predict(splits, trace)
        slower = (
            (prediction.choice.predicted_seconds or 0) / prediction.choice.split.jobs / prediction.one_worker_seconds
        )
        if weighs_gathers and slower > 1:
            raise EngineError(
                f"a forward that needs all its tokens {trace.gathers_in_a_block} time(s) in each block, for "
                f"{', '.join(trace.reasons)}, and so would take {slower:.1f} times as long on the workers"
            )
        return prediction.choice

    def _send(self, session: EngineSession, weights: Weights, calls: tuple[Call, ...]) -> None:
        """With no `calls`, the workers only let go of the last ones' arguments."""
        self._is_whole, self._weights = False, weights
        self._patches = tuple((each.options, each.overrides) for each in calls) or self._patches
        try:
            update, dropped = self._write(weights, calls)
        except (MirrorError, ParallelDiTError):
            raise
        except Exception as error:
            raise MirrorError(f"a patch that cannot be sent to the workers ({error!r:.200})") from error
        fields = {"dropped": dropped, "first_number": self._next_number, "was_answered": self._was_answered}
        session.update(_as_tensor(update.pickled), update.blobs, **fields)
        self._is_whole, self._is_first, self._was_answered = True, False, not calls
        for node in self._heap.nodes.values() if calls else ():
            if node.is_remote:
                node.value.value = node.fingerprint = None

    def _write(self, weights: Weights, calls: tuple[Call, ...]) -> tuple[Update, list[int]]:
        heap, writer = self._heap, self._heap.writer()
        if not self._was_answered:
            # The workers may have written to their copies before they stopped.
            for node in heap.nodes.values():
                if node.kind is TENSORS and not node.is_weight and not node.is_remote:
                    node.fingerprint = None
        changed = heap.changed()
        writer.value(weights, are_weights=True)
        writer.changes(changed, are_weights=self._is_first)
        writer.value(tuple(each.hook_patches for each in calls), are_weights=True)
        writer.value(calls)
        dropped = heap.collect(weights, (calls, self._patches), everything=self._is_first)
        writer.values_of(heap.rewritten(weights_too=self._is_first))
        return writer.finish(), dropped

    def _read(self, answer: m.EngineAnswer) -> list[Any]:
        assert answer.pickled is not None
        return self._heap.read(Update(answer.pickled.numpy().tobytes(), answer.blobs))

    def _read_alone(self, answer: m.EngineAnswer) -> Any:
        """The result of one of several jobs, whose workers have numbered their objects alike and not kept them."""
        ((result, _),) = self._read(answer)
        self._heap.drop([number for number in self._heap.nodes if number <= self._next_number])
        return result

    @contextmanager
    def _session(self) -> Iterator[EngineSession]:
        if not self._is_whole:
            self._pool.unload(self.spec)
        try:
            with self._pool.engine(self.spec, self._name, self._opening, self.plan) as session:
                if session.identity is not self._identity:
                    self._heap, self._identity, self._is_first = self._new_heap(), session.identity, True
                yield session
        except (EngineError, MirrorError) as error:
            raise UnsupportedError(str(error), [str(error).partition("\n")[0]]) from error

    def _fetch(self, tensor: RemoteTensor) -> Tensor:
        node = self._heap.by_id.get(id(tensor))
        if node is None or not self._pool.holds(self.spec):
            _lost(tensor)
        assert node is not None
        with self._pool.engine(self.spec, self._name, self._opening, self.plan) as session:
            value = session.fetch(node.number).view(tensor.dtype).view(tensor.shape).to(tensor.device)
        tensor.value = value
        self._heap.watch(node)
        return value

    def end_run(self) -> None:
        """Bring back what patches still keep in the workers, which may be gone by the next run, and free the rest."""
        if not self._is_first:
            with suppress(ParallelDiTError):
                for tensor in self._heap.remote_in_use():
                    tensor.fetched()
                if self._is_whole and self._pool.holds(self.spec):
                    with self._session() as session:
                        self._send(session, self._weights, ())
        self._begin_run()

    def unload(self) -> None:
        self._pool.unload(self.spec)
        self._heap, self._identity, self._patches = self._new_heap(), None, ()


def _lost(tensor: Tensor) -> Tensor:
    raise WorkerError(
        "A patch kept a tensor in the workers, and they have stopped since. Use Free model and node cache, and queue "
        "the prompt again."
    )
