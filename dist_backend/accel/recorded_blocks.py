"""Running blocks from their recordings, which costs the host far less than running them on sharded tensors.

The first block of a kind is recorded as it runs. The others of that kind, and all later calls, replay it. A block that
does what no recording could repeat goes on running its own code.
"""

import operator
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..sharded_tensor.dispatcher import DISPATCHER
from ..sharded_tensor.trace import Trace
from .arguments import Read, add_arguments
from .attempt import KEEPS_STATE, Attempt
from .constant_layers import ConstantLayers, no_memo
from .early_sends import order_of_exchanges
from .graphs import CudaGraphRunner
from .program import Program, with_strides
from .recording import Recording, memories_of
from .segments import Compile, with_compiled_segments
from .signature import Origins, Signature, UnrecordableError, innermost
from .view_chains import with_direct_views

# The most calls of a run that record one kind of block. With more, it reads something that changes at every step.
_MOST_CALLS = 12
# Is told which recording serves a call, and the leaves of its arguments.
OnRecording = Callable[[Recording, Sequence[Tensor]], None]


class Host(Origins, Protocol):
    def may_copy_lazily(self, tensor: Tensor) -> bool: ...

    def effects(self) -> object:
        """A value that differs once foreign code has printed, drawn a random number or changed an object."""


@dataclass
class Settings:
    """Those of one call of the model."""

    # Stands for how the work is shared out.
    key: Hashable
    trace: Trace
    # Whether all the call's workers give the same number. Each must ask.
    agree: Callable[[int], bool]
    has_foreign_code: bool
    run_cache_bytes: int
    compile: Compile | None
    uses_cuda_graphs: bool
    # False for the further passes of one call.
    is_new_call: bool = True


class _Own(NamedTuple):
    """A block's signature. Blocks of one kind have the same key."""

    kind: int
    leaves: list[Any]
    # The leaves, with each tensor as a plain one.
    plain: list[Any]
    holds: Callable[[], bool]


class RecordedBlocks:
    _settings: Settings

    def __init__(self, host: Host, device: torch.device) -> None:
        self._host, self._device = host, device
        self._constants, self._graphs = ConstantLayers(host.may_copy_lazily), CudaGraphRunner(device)
        self.end_run()

    def end_run(self) -> None:
        # By a block, and by a kind: the numbers of the calls that have recorded it.
        self._attempts: dict[Hashable, set[int]] = defaultdict(set)
        self._call = 0
        self._shares: Hashable = None
        self._kinds: dict[tuple[Any, ...], int] = {}
        self.forget()

    def forget(self) -> None:
        """Call this when the code may have changed, or the weights have moved."""
        # By a kind of block and the keys that it read in its options: a recording, or why there is none.
        self._recordings: dict[int, dict[tuple[Read, ...], dict[Hashable, Recording | str]]] = defaultdict(dict)
        self.forget_tensors()

    def forget_tensors(self) -> None:
        """Call this when a tensor that a block may hold has other values or other memory."""
        self._own: dict[nn.Module, _Own] = {}
        self._constants.clear()
        self._graphs.clear()

    def begin_call(self, settings: Settings) -> None:
        if self._shares != settings.key:
            self._constants.clear()
        self._settings, self._shares = settings, settings.key
        self._constants.begin_call(settings.run_cache_bytes)
        # Why blocks of this call have run their own code, and how many.
        self.refusals: Counter[str] = Counter()
        self.calls, self.replays, self._call = 0, 0, self._call + settings.is_new_call

    def run(
        self,
        block: nn.Module,
        sharding: Hashable,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        needs_values: bool = True,
        on_recording: OnRecording = lambda recording, leaves: None,
    ) -> Any:
        """`sharding` stands for whatever else decides how its layers' inputs and outputs are sharded.

        Unless the result `needs_values`, a block that has a recording computes nothing.
        """
        self.calls += 1
        values, place = (*args, *kwargs.values()), (self._settings.key, sharding, len(args), *kwargs)
        try:
            own = self._own_of(block)
            for reads, known in self._recordings[own.kind].items():
                given = add_arguments(self._signature(), values, reads)
                if isinstance(found := known.get((place, *given.key)), Recording):
                    on_recording(found, given.leaves)
                    return self._replay(found, block, own, given.leaves, needs_values)
                if found:
                    raise UnrecordableError(found)
            for each in (own.kind, block):
                self._attempts[each].add(self._call)
            if max(len(self._attempts[own.kind]), len(self._attempts[block])) > _MOST_CALLS:
                raise UnrecordableError("reads something that changes from call to call")
            attempt = Attempt(self._device, own.leaves, values, self._signature)
        except UnrecordableError as error:
            self.refusals[str(error)] += 1
        else:
            with closing(attempt):
                return self._record(block, own, attempt, place, list(kwargs), on_recording)
        return block._call_impl(*args, **kwargs)

    def _signature(self) -> Signature:
        return Signature(self._host, self._settings.has_foreign_code)

    def _own_of(self, block: nn.Module, is_fresh: bool = False) -> _Own:
        """Foreign code may change anything in the middle of a call, so with that it is made afresh every time."""
        if is_fresh or self._settings.has_foreign_code or not (block in self._own and self._own[block].holds()):
            (signature := self._signature()).add_block(block)
            with torch._C.DisableTorchFunctionSubclass():
                plain = [innermost(each).detach() if isinstance(each, Tensor) else each for each in signature.leaves]
            kind = self._kinds.setdefault(tuple(signature.key), len(self._kinds))
            self._own[block] = _Own(kind, signature.leaves, plain, signature.guard())
        return self._own[block]

    def _replay(
        self, recording: Recording, block: nn.Module, own: _Own, leaves: Sequence[Tensor], needs_values: bool
    ) -> Any:
        settings = self._settings
        memories, tensors = memories_of(leaves), list(map(innermost, leaves))
        for each in memories:
            each.check_read()
        for at in recording.written_memories:
            memories[at].write()
        if recording.program is None:
            graph, compile = recording.graph, settings.compile
            recording.program = Program(with_compiled_segments(graph, compile) if compile else with_direct_views(graph))
        if not needs_values:
            results = recording.without_values(self._device)
        elif settings.uses_cuda_graphs and not recording.shares_memory_with_its_inputs:
            results = self._through_cuda_graph(recording, block, own, tensors)
        else:
            wanted = {slot: tensors[recording.given.index(slot)] for slot in recording.constants}
            is_cached = wanted and settings.run_cache_bytes
            memo = self._constants.memo((block, recording), wanted) if is_cached else no_memo
            results = recording.run(own.plain, tensors, memo)
        settings.trace.repeat(recording.events)
        self.replays += 1
        return recording.outputs.make(dict(zip(recording.outputs.slots, results, strict=True)), leaves, memories)

    def _through_cuda_graph(self, recording: Recording, block: nn.Module, own: _Own, tensors: list[Tensor]) -> Any:
        written, count = [recording.given.index(each) for each in recording.written], len(recording.outputs.slots)

        def forward(block: nn.Module, args: Sequence[Tensor], kwargs: object) -> list[Tensor]:
            return [*recording.run(own.plain, args, no_memo), *(args[at] for at in written)]

        # Each is a new object, so that it is copied in again: the model may have changed it in place.
        results = self._graphs.run(forward, recording, block, [each.detach() for each in tensors], {})
        for at, each in zip(written, results[count:], strict=True):
            if not each.is_set_to(tensors[at]):
                tensors[at].copy_(each)
        strides = (recording.graph.layout(each).strides for each in recording.outputs.slots)
        return list(map(with_strides, results[:count], strides))

    def _record(
        self,
        block: nn.Module,
        own: _Own,
        attempt: Attempt,
        place: Hashable,
        names: Sequence[str],
        on_recording: OnRecording,
    ) -> Any:
        settings = self._settings
        mark, effects = settings.trace.mark(), self._effects()
        result, order = attempt.run(block, names), None
        found: Recording | str
        try:
            found, now = attempt.finish(result, settings.trace.since(mark)), self._own_of(block, is_fresh=True)
            if now.kind != own.kind or any(map(operator.is_not, now.leaves, own.leaves)) or self._effects() != effects:
                raise UnrecordableError(KEEPS_STATE)
            order = order_of_exchanges(found.graph), DISPATCHER.history * settings.has_foreign_code
        except UnrecordableError as error:
            found = str(error)
        # The workers must start their exchanges in the same order, so all replay or none does.
        if not settings.agree(zlib.crc32(repr(order).encode())) and order:
            found = "does not do the same on every worker"
        if attempt.is_final:
            self._recordings[own.kind].setdefault(tuple(attempt.reads), {})[(place, *attempt.given.key)] = found
        if attempt.is_final and isinstance(found, str):
            self.refusals[found] += 1
        if isinstance(found, Recording):
            on_recording(found, attempt.given.leaves)
        return result

    def _effects(self) -> object:
        return self._host.effects() if self._settings.has_foreign_code else None
