"""The ComfyUI engine, in a worker: ComfyUI's own model, called on sharded tensors."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...dist_backend.errors import InputError
from ...dist_backend.protocol import messages as m
from ...dist_backend.worker.engines import EngineContext
from . import effects
from .attention import ShardedAttention
from .attention_hooks import AttentionHooks
from .blocks import BlockHooks, Forward
from .calls import USES_WEIGHTS, Call, Outcome, Overrides, Randomness, weights_in
from .dynamic_weights import DynamicWeights
from .kernel_hooks import KernelHooks
from .mirror import remote
from .mirror.baseline import attributes_of
from .mirror.classify import MEMORIES, REMOTE, WEIGHTS
from .mirror.heap import Heap, Node
from .mirror.kinds import Absent, MirrorError, State
from .mirror.unavailable import REFUSED, refuse
from .mirror.update import Update, Writer, read_update
from .sharding.partition import Axis
from .sharding.rules import whole
from .sharding.tensor import DISPATCHER, ShardedTensor, follow_data_assignments
from .static_weights import StaticWeights
from .trace import Trace
from .weight_guard import WeightGuard
from .weights import WorkerWeights

_OVERRIDE = "optimized_attention_override"
_attention_hooks = functools.cache(AttentionHooks)
_kernel_hooks = functools.cache(KernelHooks)
_axis = functools.cache(Axis)


class ComfyEngine:
    _weights: WorkerWeights | None = None

    def __init__(self, device: torch.device) -> None:
        self._device, self._heap, self._blocks = device, Heap(device, is_worker=True), BlockHooks()
        self._hooks, self._kernels = _attention_hooks(), _kernel_hooks()
        self._calls: Sequence[Call] = ()
        # The globals of libraries that the calls may read. None if they have no pack's code.
        self._globals: Overrides | None = None
        self._guard = WeightGuard((), _refuse_writes)
        self._attentions: dict[EngineContext, ShardedAttention] = {}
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
            values = read_update(self._heap, Update(message.pickled.numpy().tobytes(), blobs), self._before_change)
        self._heap.drop(message.dropped)
        self._heap.set_aside_unused()
        weights, self._calls, *_, self._globals = values
        if self._weights is None or self._weights.source is not weights:
            self.release()
            self._weights = (DynamicWeights if weights.is_dynamic else StaticWeights)(weights, self._device)
        return m.EngineWeights(self._weights.total_bytes, self._weights.is_placed, self.held_bytes)

    def _before_change(self, node: Node) -> None:
        if self._weights and (node.kind is WEIGHTS or self._weights.owns(node.value)):
            self._weights.evict()
            self._weights = None

    @torch.inference_mode()
    def place(self, budget: float) -> int:
        assert self._weights is not None
        try:
            with _refusing(), self._overridden(self._weights.source.overrides):
                self._weights.place(budget)
        finally:
            self._heap.settle()
        return self.held_bytes

    @torch.inference_mode()
    def release(self, wanted: float = math.inf) -> None:
        if self._weights:
            self._weights.release(wanted)
            self._heap.settle()

    def end_run(self) -> None:
        self._calls, self._attentions, self._globals = (), {}, None
        self._blocks.end_run()
        self._hooks.own_kernels.clear()
        self._kernels.end_run()
        DISPATCHER.runners.clear()

    @torch.inference_mode()
    def fetch(self, message: m.FetchFromEngine) -> Tensor:
        if not message.was_answered:
            self._undo()
        return remote.pack([self._heap.nodes[number].value for number in message.numbers])

    @torch.inference_mode()
    def call(self, context: EngineContext, keeps_changes: bool) -> m.EngineAnswer:
        assert self._weights is not None
        call, heap, groups = self._calls[context.groups.job_index], self._heap, context.groups
        model, trace = self._weights.source.model, Trace(call.batch)
        with _refusing(), self._overridden(self._weights.source.overrides):
            if self._weights.apply_hooks(call.hook_patches) | self._blocks.attach(model):
                heap.settle()
        rows = _axis(groups.rows, is_outer=True) if groups.rows.size > 1 else None
        sequence = _axis(groups.sequence)
        checkpoint = functools.partial(context.checkpoint, expected=self._blocks.count)
        forward = Forward(rows, sequence if groups.sequence.size > 1 else None, checkpoint, self._is_mirrored, trace)
        attention = self._attentions.setdefault(context, ShardedAttention(context, sequence))
        self._blocks.forward, self._hooks.current, attention.trace = forward, attention, trace
        DISPATCHER.on_gather, DISPATCHER.history = trace.gather, 0
        self._kernels.begin_call(self._blocks)
        self._backups = [remote.Backup(node.value) for node in heap.of_kind(REMOTE)]
        overrides = (*self._weights.source.overrides, *(self._globals or ()), *call.overrides)
        try:
            with _refusing():
                with self._overridden(overrides) as reassigned, self._set_up_for(call) as lines:
                    result = getattr(model, call.method)(*call.args, **dict(call.kwargs))
                DISPATCHER.on_gather, history = lambda name, size: None, DISPATCHER.history
                outcome = Outcome(tree_map_only(ShardedTensor, whole, result), tuple(lines), tuple(reassigned))
                update, keeps_state = self._write(call, outcome, keeps_changes)
        except BaseException:
            self._undo()
            raise
        if not groups.is_leader:
            return m.EngineAnswer(next(heap.numbers), keeps_state, history)
        pickled = torch.frombuffer(bytearray(update.pickled), dtype=torch.uint8)
        return m.EngineAnswer(
            next(heap.numbers), keeps_state, history, pickled, update.blobs, trace.finish(forward.is_split)
        )

    def _write(self, call: Call, outcome: Outcome, keeps_changes: bool) -> tuple[Update, bool]:
        """The answer's update, and whether the call has changed anything that a later one could read."""
        heap, writer, randomness = self._heap, Writer(self._heap, keeps_changes), Randomness.read(self._device)
        changed, rewritten, self._earlier = heap.changed(), list(heap.rewritten()), writer.earlier
        self._require_passable(changed)
        keeps_state = bool(rewritten or outcome.reassigned) or randomness != call.randomness
        keeps_state |= any(node.value is not call.options for node in changed)
        keeps_state |= any(each.is_written for each in self._backups)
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

    def _is_mirrored(self, tensor: Tensor) -> bool:
        return id(tensor) in self._heap.by_id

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
            if override := call.options.get(_OVERRIDE):
                call.options[_OVERRIDE] = self._hooks.around_override(override)
                stack.callback(call.options.__setitem__, _OVERRIDE, override)
            if self._globals is not None:
                effects.refuse_outside_effects()
                stack.enter_context(self._guard.placed(True))
                views = (node.value for node in self._heap.of_kind(WEIGHTS))
                for tensor in (*weights_in(self._weights.source.tree), *views):
                    self._guard.add(tensor)
            call.randomness.restore(self._device)
            yield stack.enter_context(effects.held_output(call.log_level))


def _refuse_writes(weight: Tensor, function: str, is_write: bool) -> Tensor:
    """A worker's weight has its LoRAs in it, and never goes back to ComfyUI's process."""
    return refuse(USES_WEIGHTS) if is_write else weight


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
