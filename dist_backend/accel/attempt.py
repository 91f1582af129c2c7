"""Running one call of a block under a `Recorder`, and making a `Recording` of it if that would do the same."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..sharded_tensor.tensor import ShardedTensor
from ..sharded_tensor.tokens import is_long
from ..sharded_tensor.trace import Events
from .arguments import Read, WatchedDict, add_arguments, add_read
from .constant_layers import with_memo
from .early_sends import with_early_sends
from .recorder import Recorder
from .recording import Outputs, Recording, memories_of
from .signature import Signature, UnrecordableError, innermost

KEEPS_STATE = "keeps state, prints, or draws Python's random numbers"


class Attempt:
    def __init__(
        self, device: torch.device, own: Sequence[Any], values: Sequence[Any], new_signature: Callable[[], Signature]
    ) -> None:
        """`own` are the leaves of the block's signature, and `values` its arguments."""
        self._recorder, self._values, self._new_signature = Recorder(device), values, new_signature
        self._memo, self._own = (
            self._recorder.new_slot(None),
            [self._recorder.new_slot(innermost(each)) for each in own],
        )
        self.reads: dict[Read, None] = {}
        # For each leaf of the arguments: its slot, and the address of its plain tensor's implementation.
        self._slots, self._addresses, self._writes = list[int](), list[int](), list[int]()
        self.given = new_signature()
        self.given.on_leaf = self._on_leaf
        add_arguments(self.given, values)

    def _on_leaf(self, leaf: Tensor) -> None:
        self._slots.append(self._recorder.new_slot(local := innermost(leaf)))
        self._addresses.append(local._cdata)
        self._writes += [each.writes for each in memories_of([leaf])]
        if self._recorder.is_in_step:
            self._recorder.refusal = "has an attention kernel that reads a tensor in its options"

    def _on_read(self, at: int, key: Any) -> None:
        if self._values and (at, key) not in self.reads:
            self.reads[at, key] = None
            try:
                add_read(self.given, self._values, (at, key))
            except UnrecordableError as error:
                self._recorder.refusal = str(error)

    def run(self, block: nn.Module, names: Sequence[str]) -> Any:
        """The block's result. The last of the arguments have these `names`."""
        watched = [
            WatchedDict(each, functools.partial(self._on_read, at)) if type(each) is dict else each
            for at, each in enumerate(self._values)
        ]
        count = len(watched) - len(names)
        try:
            with self._recorder.recording():
                return block._call_impl(*watched[:count], **dict(zip(names, watched[count:], strict=True)))
        finally:
            for original, copy in zip(self._values, watched, strict=True):
                if type(original) is dict and not copy.is_like(original):
                    self._recorder.refuse("writes to its options")
                    original.clear()
                    original.update(dict.items(copy))

    def finish(self, result: Any, events: Events) -> Recording:
        """Raises `UnrecordableError` if there is none."""
        recorder, leaves = self._recorder, self.given.leaves
        if not recorder.refusal:
            again = add_arguments(self._new_signature(), self._values, list(self.reads))
            if again.key != self.given.key or [innermost(each)._cdata for each in again.leaves] != self._addresses:
                raise UnrecordableError(KEEPS_STATE)
            outputs = Outputs(result, leaves, recorder.slot_of)
            graph = recorder.graph(outputs.slots)
        if recorder.refusal:
            raise UnrecordableError(recorder.refusal)
        pairs = zip(self._slots, leaves, strict=True)
        whole = [slot for slot, each in pairs if type(each) is not ShardedTensor and is_long(each)]
        graph, constants = with_memo(with_early_sends(graph), self._memo, whole, set(self._own))
        written = [each for each in self._slots if each in graph.written]
        memories = [at for at, each in enumerate(memories_of(leaves)) if each.writes != self._writes[at]]
        return Recording(graph, self._own, self._slots, self._memo, constants, written, memories, outputs, events)

    @property
    def is_final(self) -> bool:
        return self._recorder.is_final

    def close(self) -> None:
        """Let go of the call's tensors. An attention's step may keep its options, and those keep this object."""
        self._recorder.close()
        self._values, self.given = (), self._new_signature()
