"""The engine, in a worker: ComfyUI's own model, called on sharded tensors."""

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...dist_backend.errors import InputError
from ...dist_backend.protocol import messages as m
from ...dist_backend.sharded_tensor.dispatcher import DISPATCHER
from ...dist_backend.sharded_tensor.tensor import ShardedTensor, follow_data_assignments
from ...dist_backend.weights.store.layer_store import Checkpoint, OwnPlacement
from ...dist_backend.worker.engine_context import EngineContext
from ...dist_backend.worker.split_model import SplitModel
from . import effects
from .attention_hooks import attention_hooks
from .attention_speed import with_speed_of
from .calls import USES_WEIGHTS, Call, Outcome, Overrides, Randomness, weights_in
from .controls import with_controls
from .dynamic_weights import DynamicWeights
from .host_facts import HostFacts, least_free_memory
from .kernel_hooks import kernel_hooks
from .known_patches import OVERRIDE
from .mirror import remote
from .mirror.baseline import attributes_of
from .mirror.classify import MEMORIES, REMOTE, WEIGHTS, MirroredPatcher
from .mirror.heap import Heap, Node
from .mirror.kinds import Absent, MirrorError, State
from .mirror.unavailable import REFUSED, refuse
from .mirror.update import Update, Writer, read_update
from .static_weights import StaticWeights
from .weight_guard import WeightGuard
from .weights import WorkerWeights

_CALM_CALLS = 2
# What can be read of a weight without its values.
_DESCRIBING = frozenset(
    [
        "dtype",
        "shape",
        "device",
        "ndim",
        "dim",
        "size",
        "numel",
        "itemsize",
        "is_meta",
        "is_cuda",
        "is_cpu",
        "requires_grad",
    ]
)


class ComfyEngine:
    _weights: WorkerWeights | None = None

    def __init__(self, device: torch.device) -> None:
        self._device, self._heap = device, Heap(device, is_worker=True)
        self._facts = HostFacts(self._heap)
        self._model = SplitModel(self._facts, device)
        self._hooks, self._kernels = attention_hooks(), kernel_hooks()
        self._calls: Sequence[Call] = ()
        # The globals of libraries that the calls may read. None if they have no pack's code.
        self._globals: Overrides | None = None
        self._guard = WeightGuard((), functools.partial(ComfyEngine._on_weight_use, weakref.proxy(self)))
        # Those of the last call, and whether the model's modules may have changed since it began.
        self._overrides: Overrides = ()
        self._may_have_new_modules = True
        # How many calls in a row of this run have kept no state.
        self._calm_calls = 0
        # What the last answer changed, until it is known to have arrived.
        self._earlier: dict[Node, State] = {}
        self._backups: list[remote.Backup] = []
        self._first = -1
        DISPATCHER.device = device
        follow_data_assignments()

    @property
    def held_bytes(self) -> int:
        return self._weights.held_bytes if self._weights else 0

    @torch.inference_mode()
    def update(self, message: m.UpdateEngine, blobs: Sequence[Tensor]) -> m.EngineWeights:
        if not message.was_answered:
            self._undo()
        self._earlier, self._backups = {}, []
        self._first, self._heap.numbers = message.first_number, itertools.count(message.first_number, -1)
        with _refusing():
            pickled = cast(Tensor, message.content).numpy().tobytes()
            values = read_update(self._heap, Update(pickled, blobs), self._before_change)
        self._heap.drop(message.dropped)
        self._heap.set_aside_unused()
        weights, self._calls, *_, self._globals = values
        if self._weights is None or self._weights.source is not weights:
            self.release()
            self._weights = (DynamicWeights if weights.is_dynamic else StaticWeights)(
                weights, self._device, message.tensor
            )
            self._may_have_new_modules = True
        return m.EngineWeights(self._weights.footprint, self._weights.is_placed, self.held_bytes)

    def _note_change(self, node: Node) -> None:
        self._may_have_new_modules |= self._model.is_part(node.value)
        if isinstance(node.value, Tensor | torch.UntypedStorage):
            self._model.recorded.forget_tensors()

    def _before_change(self, node: Node) -> None:
        self._note_change(node)
        if self._weights and (node.kind is WEIGHTS or self._weights.owns(node.value)):
            self._model.recorded.forget()
            self._weights.release(math.inf)
            self._weights = None

    @torch.inference_mode()
    def place(self, placement: OwnPlacement, checkpoint: Checkpoint) -> None:
        assert self._weights is not None
        self._model.recorded.forget()
        try:
            with _refusing(), self._overridden(self._weights.source.overrides):
                self._weights.place(placement, checkpoint)
        finally:
            self._heap.settle()

    @torch.inference_mode()
    def release(self, wanted: float = math.inf) -> None:
        if self._weights:
            self._model.recorded.forget()
            self._weights.release(wanted)
            self._heap.settle()

    @torch.inference_mode()
    def reset(self) -> None:
        if self._weights:
            self._weights.store.reset()

    def end_run(self) -> None:
        self._calls, self._globals, self._overrides, self._calm_calls = (), None, (), 0
        self.reset()
        for each in (self._model, self._hooks, self._kernels):
            each.end_run()

    @torch.inference_mode()
    def fetch(self, message: m.FetchFromEngine) -> Tensor:
        if not message.was_answered:
            self._undo()
        return remote.pack([self._heap.nodes[number].value for number in message.numbers])

    @torch.inference_mode()
    def call(self, context: EngineContext, message: m.CallEngine) -> m.EngineAnswer:
        weights, call, heap = self._weights, self._calls[message.call_number(context.groups.job_index)], self._heap
        assert weights is not None
        if message.is_for_one_team and not weights.is_placed:
            raise InputError("weights that change during a run")
        overrides = (*weights.source.overrides, *(self._globals or ()), *call.overrides)
        self._prepare(weights, call, overrides)
        has_foreign_code = self._globals is not None
        # A cache would be state, which neither stages nor a call that is to change nothing can keep.
        may_cache = message.keeps_changes and not context.stage
        MirroredPatcher.free_memory = functools.partial(least_free_memory, context) if may_cache else lambda: 0
        self._hooks.begin_call(self._model)
        self._kernels.begin_call(self._model)
        self._backups = [remote.Backup(node.value) for node in heap.of_kind(REMOTE)]
        # Idle workers miss any change, so none may go unnoticed.
        self._calm_calls *= not context.has_idle_peers

        def compute(is_called_again: bool) -> Any:
            given = call.args, dict(call.kwargs)
            args, kwargs = tree_map_only(Tensor, Tensor.clone, given) if is_called_again else given
            args, kwargs = with_controls(args, kwargs, self._model.call_other)
            args, kwargs = self._model.by_rows(args, kwargs)
            return getattr(weights.source.model, call.method)(*args, **kwargs)

        try:
            with _refusing():
                with self._overridden(overrides) as reassigned, self._set_up_for(call) as self._facts.lines:
                    result = self._model.call(context, message, weights, call.batch, has_foreign_code, compute)
                outcome, forward = Outcome(result, tuple(self._facts.lines), tuple(reassigned)), self._model.forward
                update, keeps_state = self._write(call, outcome, message.keeps_changes)
        except BaseException:
            self._may_have_new_modules = True
            self._undo()
            raise
        is_leader, trace = context.groups.is_leader, forward.finish(len(weights.cuts.uncut))
        return m.EngineAnswer(
            keeps_state=keeps_state,
            gathered_shards=weights.store.history,
            held_bytes=self.held_bytes,
            measured=forward.measured,
            job=context.groups.job_index,
            content=torch.frombuffer(bytearray(update.pickled), dtype=torch.uint8) if is_leader else None,
            trace=with_speed_of(self._hooks.quantised, trace, self._device) if is_leader else None,
            blobs=update.blobs if is_leader else (),
            next_number=next(heap.numbers),
            history=self._model.history,
            keeps_shards=self._keeps_shards(),
        )

    def _keeps_shards(self) -> bool:
        tensors = self._heap.of_kind(self._heap.classifier.tensors)
        return bool(self._heap.of_kind(REMOTE)) or any(type(each.value) is ShardedTensor for each in tensors)

    def _prepare(self, weights: WorkerWeights, call: Call, overrides: Overrides) -> None:
        """Put the call's hook LoRAs in force, and drop the blocks' recordings if they may no longer hold."""
        with _refusing(), self._overridden(weights.source.overrides):
            has_new_modules = self._may_have_new_modules and self._model.attach(weights.source.model)
            if has_moved := weights.apply_hooks(call.hook_patches) | has_new_modules:
                self._heap.settle()
        # A block's signature shows what has changed in it, but not in ComfyUI's code or torch's.
        now, before = ([(*each[:2], id(each[2])) for each in listed] for listed in (overrides, self._overrides))
        if has_moved or now != before:
            self._model.recorded.forget()
        self._overrides, self._may_have_new_modules = overrides, False

    def _write(self, call: Call, outcome: Outcome, keeps_changes: bool) -> tuple[Update, bool]:
        """The answer's update, and whether the call has changed anything that a later one could read."""
        heap, writer, randomness = self._heap, Writer(self._heap, keeps_changes), Randomness.read(self._device)
        # Stock code that has kept nothing in its modules in a run's first calls is not watched in the others.
        is_watched = self._globals is not None or not keeps_changes or self._calm_calls < _CALM_CALLS
        changed, rewritten, self._earlier = heap.changed(is_watched), list(heap.rewritten()), writer.earlier
        self._require_passable(changed)
        for node in (*changed, *rewritten):
            self._note_change(node)
        keeps_state = bool(rewritten or outcome.reassigned) or randomness != call.randomness
        keeps_state |= any(node.value is not call.options for node in changed)
        keeps_state |= any(each.is_written for each in self._backups)
        self._calm_calls = 0 if keeps_state else self._calm_calls + 1
        if keeps_changes:
            writer.value(outcome._replace(randomness=randomness))
            writer.changes(changed)
            writer.values_of(rewritten)
            remote.require_true_views(node.value for node in heap.of_kind(MEMORIES))
        else:
            # The result may be a view of a tensor whose change is about to be undone.
            writer.value(Outcome(tree_map_only(Tensor, Tensor.clone, outcome.result), outcome.lines, ()))
            self._undo()
        return writer.finish(), keeps_state

    def _require_passable(self, changed: Sequence[Node]) -> None:
        if any(each.is_moved for each in self._backups):
            refuse("a patch that gives other memory or another shape to a tensor that it keeps")
        assert self._weights is not None
        if changed and self._globals is not None:
            tables = {id(module._parameters) for module, _ in self._weights.source.tree}
            if any(id(node.value) in tables for node in changed):
                refuse(USES_WEIGHTS)

    def _undo(self) -> None:
        """Go back to what ComfyUI's process believes that the workers have. It sends the storages' values again."""
        for backup in self._backups:
            backup.restore()
        for node, state in self._earlier.items():
            node.state = state
        self._heap.drop([number for number in self._heap.nodes if number <= self._first])
        for node in self._heap.changed():
            node.kind.apply(node.value, list(node.kind.changes(dict(node.kind.read(node.value)), node.state)))
        self._earlier, self._backups = {}, []

    def _on_weight_use(self, weight: Tensor, function: str, is_write: bool) -> Tensor:
        """A worker's weight has its LoRAs in it, and never goes back to ComfyUI's process."""
        assert self._weights is not None
        if is_write:
            refuse(USES_WEIGHTS)
        return weight if function in _DESCRIBING else self._weights.as_loaded(weight)

    @contextlib.contextmanager
    def _overridden(self, overrides: Overrides) -> Iterator[list[tuple[Any, str, Any]]]:
        """Gives a list, which at the end has those of them that the code inside has set to something else."""
        reassigned: list[tuple[Any, str, Any]] = []
        with contextlib.ExitStack() as stack:
            placed = {}
            for owner, name, value in overrides:
                before = attributes_of(owner).get(name, Absent)
                setattr(owner, name, value := self._kernels.wrapped(owner, name, value))
                stack.callback(*(delattr, owner, name) if before is Absent else (setattr, owner, name, before))
                placed[owner, name] = value
            yield reassigned
            for (owner, name), value in placed.items():
                if (now := attributes_of(owner).get(name, value)) is not value:
                    reassigned.append((owner, name, now))

    @contextlib.contextmanager
    def _set_up_for(self, call: Call) -> Iterator[list[effects.Line]]:
        assert self._weights is not None
        with contextlib.ExitStack() as stack:
            if call.autocast:
                stack.enter_context(torch.autocast(self._device.type, call.autocast))
            if override := call.options.get(OVERRIDE):
                call.options[OVERRIDE] = self._hooks.around_override(override)
                stack.callback(call.options.__setitem__, OVERRIDE, override)
            if self._globals is not None:
                effects.refuse_outside_effects()
                stack.enter_context(self._guard.placed(True))
                views = (node.value for node in self._heap.of_kind(WEIGHTS))
                for tensor in (*weights_in(self._weights.source.tree), *views):
                    self._guard.add(tensor)
            call.randomness.restore(self._device)
            yield stack.enter_context(effects.held_output(call.log_level))


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """Raise if the code inside has been refused something, even if it caught the error."""
    REFUSED.clear()
    try:
        yield
    except MirrorError as error:
        REFUSED.append(str(error))
    except Exception:
        if not REFUSED:
            raise
    if REFUSED:
        raise InputError(REFUSED[0])
