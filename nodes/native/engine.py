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
from .attention import ShardedAttention
from .attention_hooks import AttentionHooks
from .blocks import BlockHooks, Forward
from .calls import Call, Randomness, Weights
from .dynamic_weights import DynamicWeights
from .kernel_hooks import KernelHooks
from .mirror.heap import Heap, Node, Update
from .mirror.kinds import State
from .mirror.unavailable import Unavailable
from .sharding.partition import Axis
from .sharding.rules import whole
from .sharding.tensor import DISPATCHER, ShardedTensor
from .static_weights import StaticWeights
from .trace import Trace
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
        self._attentions: dict[EngineContext, ShardedAttention] = {}
        # What the last answer changed, until it is known to have arrived.
        self._earlier: dict[Node, State] = {}
        self._first = -1
        DISPATCHER.device = device

    @property
    def held_bytes(self) -> int:
        return self._weights.held_bytes if self._weights else 0

    @torch.inference_mode()
    def update(self, message: m.UpdateEngine, blobs: Sequence[Tensor]) -> m.EngineWeights:
        if not message.was_answered:
            self._undo()
        self._earlier, self._first, self._heap.numbers = (
            {},
            message.first_number,
            itertools.count(message.first_number, -1),
        )
        with _refusing():
            values = self._heap.read(Update(message.pickled.numpy().tobytes(), blobs), self._before_change)
        self._heap.drop(message.dropped)
        weights: Weights = values[0]
        self._calls = values[-1]
        if self._weights is None or self._weights.source is not weights:
            self.release()
            self._weights = (DynamicWeights if weights.is_dynamic else StaticWeights)(weights, self._device)
        return m.EngineWeights(self._weights.total_bytes, self._weights.is_placed, self.held_bytes)

    def _before_change(self, node: Node) -> None:
        if self._weights and self._weights.owns(node.value):
            self._weights.evict()
            self._weights = None

    @torch.inference_mode()
    def place(self, budget: float) -> int:
        assert self._weights is not None
        try:
            with _refusing():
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
        self._calls, self._attentions = (), {}
        self._blocks.end_run()
        self._hooks.own_kernels.clear()
        self._kernels.end_run()
        DISPATCHER.runners.clear()

    @torch.inference_mode()
    def fetch(self, number: int) -> Tensor:
        return whole(self._heap.nodes[number].value).contiguous().flatten().view(torch.uint8)

    @torch.inference_mode()
    def call(self, context: EngineContext) -> m.EngineAnswer:
        assert self._weights is not None
        call, heap, groups = self._calls[context.groups.job_index], self._heap, context.groups
        model, trace = self._weights.source.model, Trace(call.batch)
        if self._weights.apply_hooks(call.hook_patches) | self._blocks.attach(model):
            heap.settle()
        rows = _axis(groups.rows, is_outer=True) if groups.rows.size > 1 else None
        sequence = _axis(groups.sequence)
        checkpoint = functools.partial(context.checkpoint, expected=self._blocks.count)
        forward = Forward(rows, sequence if groups.sequence.size > 1 else None, checkpoint, self._is_mirrored, trace)
        attention = self._attentions.setdefault(context, ShardedAttention(context, sequence))
        self._blocks.forward, self._hooks.current, attention.trace = forward, attention, trace
        DISPATCHER.on_gather = trace.gather
        self._kernels.begin_call(self._blocks)
        try:
            with _refusing():
                with self._patched(call):
                    call.randomness.restore(self._device)
                    result = getattr(model, call.method)(*call.args, **dict(call.kwargs))
                DISPATCHER.on_gather = lambda name, size: None
                result = tree_map_only(ShardedTensor, whole, result)
                return self._answer(call, result, context, trace.finish(forward.is_split))
        except BaseException:
            self._undo()
            raise

    def _answer(self, call: Call, result: Any, context: EngineContext, trace: m.EngineTrace) -> m.EngineAnswer:
        heap, writer = self._heap, self._heap.writer()
        changed, rewritten = heap.changed(), list(heap.rewritten(weights_too=False))
        self._earlier = writer.earlier
        keeps_state = bool(rewritten) or any(node.value is not call.options for node in changed)
        if context.jobs == 1:
            writer.value((result, Randomness.read(self._device)))
            writer.changes(changed)
            writer.values_of(rewritten)
        else:
            # The other jobs' workers have not seen this one's changes, so none is kept.
            writer.value((result, None))
            self._undo()
        update, number = writer.finish(), next(heap.numbers)
        if not context.groups.is_leader:
            return m.EngineAnswer(number, keeps_state)
        pickled = torch.frombuffer(bytearray(update.pickled), dtype=torch.uint8)
        return m.EngineAnswer(number, keeps_state, pickled, update.blobs, trace)

    def _undo(self) -> None:
        """Go back to what ComfyUI's process believes that the workers have."""
        self._heap.drop([number for number in self._heap.nodes if number <= self._first])
        for node, state in self._earlier.items():
            node.state = state
        for node in self._heap.changed():
            node.kind.apply(node.value, list(node.kind.changes(dict(node.kind.read(node.value)), node.state)))
        self._earlier = {}

    def _is_mirrored(self, tensor: Tensor) -> bool:
        return id(tensor) in self._heap.by_id

    @contextlib.contextmanager
    def _patched(self, call: Call) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name, value in call.overrides:
                undo = (setattr, owner, name, vars(owner)[name]) if name in vars(owner) else (delattr, owner, name)
                setattr(owner, name, self._kernels.wrapped(owner, name, value))
                stack.callback(*undo)
            if call.autocast:
                stack.enter_context(torch.autocast(self._device.type, call.autocast))
            if override := call.options.get(_OVERRIDE):
                call.options[_OVERRIDE] = self._hooks.around_override(override)
                stack.callback(call.options.__setitem__, _OVERRIDE, override)
            yield


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """Raise if the code inside has used what could not be sent, even if it caught the error."""
    Unavailable.used.clear()
    try:
        yield
    except Exception:
        if not Unavailable.used:
            raise
    if Unavailable.used:
        raise InputError(f"a patch that uses {Unavailable.used[0]}, which cannot be sent to the workers")
