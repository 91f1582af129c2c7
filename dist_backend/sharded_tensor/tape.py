"""Noting how a worker's keys and values follow from its tokens, in order to make the other worker's in the same way."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .dispatcher import DISPATCHER, Role, ShardingError, one_step
from .partition import Partition, Sharding
from .swap import Swap
from .tensor import Memory, ShardedTensor, call_with, dense, sharding_of
from .tokens import on_own_tokens

# Holds a tensor's place in an operation's arguments.
_BLANK = Tensor()


@dataclass(eq=False)
class _Value:
    """Stands for a tensor on the tape, which must not keep the tensor alive."""

    memory: Memory


class _Entry(NamedTuple):
    # Takes the inputs' tensors.
    function: Callable[[Sequence[Tensor]], Any]
    # Each is a `_Value`, or a whole tensor.
    inputs: Sequence[Any]
    outputs: Sequence[_Value]


class Tape:
    """It starts at the layers that take `source`, and follows each operation that takes every token by itself.

    Whatever else a tensor goes through takes it off the tape. With no `swap`, it only shows whether that happens.
    """

    def __init__(self, source: ShardedTensor, swap: Swap | None) -> None:
        assert source.sharding is not None
        self.swap, self._tokens, self._source = swap, source.sharding, _Value(Memory())
        self._values: set[_Value] = set()
        self._entries: list[_Entry] = []
        self._writes: Counter[Memory] = Counter()
        # With their attributes when they were called.
        self._layers: dict[nn.Module, list[Any]] = {}

    def layer(self, call: Callable[[nn.Module, Tensor], Tensor], layer: nn.Module, result: Tensor) -> None:
        if not torch.is_autocast_enabled(result.device.type):
            self._layers[layer] = self._layers.get(layer) or _attributes_of(layer)
            run = functools.partial(one_step, Role.LAYER, call, layer)
            self._add(lambda inputs: on_own_tokens(run, inputs[0]), [self._source], [result])

    def operation(
        self, op: Any, tensors: list[Tensor], args: Any, kwargs: Any, written: list[int], results: Sequence[Tensor]
    ) -> None:
        sharded = [each for each in tensors if type(each) is ShardedTensor]
        if not all(each.taped in self._values for each in sharded) or not all(map(self._is_by_token, results)):
            return
        # The model may change its whole tensors before the tape is played.
        inputs = [each.taped if type(each) is ShardedTensor else self._kept(each) for each in tensors]
        args, kwargs = call_with(lambda *args, **kwargs: (args, kwargs), args, kwargs, [_BLANK] * len(tensors))
        self._writes.update(tensors[at].memory for at in written)  # type: ignore[attr-defined]
        self._add(lambda given: call_with(op, args, kwargs, given), inputs, results)

    def _kept(self, tensor: Tensor) -> Tensor:
        return tensor.clone() if self.swap else _BLANK

    def _is_by_token(self, tensor: Tensor) -> bool:
        found = sharding_of(tensor)
        return found is not None and found.partition is self._tokens.partition

    def _add(self, function: Callable[[Sequence[Tensor]], Any], inputs: Sequence[Any], results: Sequence[Any]) -> None:
        for each in results:
            # What has been written to in place is there already.
            each.taped = each.taped if each.taped in self._values else _Value(each.memory)
            self._values.add(each.taped)
        self._entries.append(_Entry(function, inputs, [each.taped for each in results]))

    def entries_for(self, tensors: Sequence[Tensor]) -> list[_Entry] | None:
        """None if something that is not on the tape has had a part in the tensors."""
        values: list[Any] = [getattr(each, "taped", None) for each in tensors]
        if not self._values.issuperset(values) or torch.is_autocast_enabled(tensors[0].device.type):
            return None
        if any([*map(id, _attributes_of(layer))] != [*map(id, then)] for layer, then in self._layers.items()):
            return None
        memories, found = {each.memory for each in values}, list[_Entry]()
        for entry in reversed(self._entries):
            if any(each.memory in memories for each in entry.outputs):
                found.insert(0, entry)
                memories |= {each.memory for each in entry.inputs if type(each) is _Value}
        return found if all(each.writes == self._writes[each] for each in memories) else None

    def for_the_other_worker(self, tensors: Sequence[Any]) -> Iterator[list[Tensor]] | None:
        """The other worker's parts of these tensors, a piece at a time. Each is computed when it is asked for."""
        if not self.swap or (entries := self.entries_for(tensors)) is None:
            return None
        DISPATCHER.tape, swap, wanted = None, self.swap, [each.taped for each in tensors]
        return (self._play(entries, wanted, swap.piece(at), each) for at, each in enumerate(swap.pieces))

    def _play(self, entries: list[_Entry], wanted: list[_Value], local: Tensor, piece: Partition) -> list[Tensor]:
        dim = self._tokens.dim
        shape = [len(piece.owners) if at == dim else size for at, size in enumerate(local.shape)]
        values: dict[Any, Any] = {
            self._source: ShardedTensor(local, Sharding(dim, piece), dense(shape, local.dtype), Memory())
        }
        last_uses = {each: entry for entry in entries for each in entry.inputs if type(each) is _Value}
        for entry in entries:
            result = entry.function([values[each] if type(each) is _Value else each for each in entry.inputs])
            # An operation in place may return nothing.
            values |= zip(entry.outputs, [result] if isinstance(result, Tensor) else result or (), strict=False)
            for each in {each for each in entry.inputs if last_uses.get(each) is entry} - {*wanted}:
                del values[each]
        if not all((found := sharding_of(values[each])) and found.partition is piece for each in wanted):
            raise ShardingError("an attention's keys are not in the order of their tokens")
        return [values[each].local for each in wanted]


def _attributes_of(layer: nn.Module) -> list[Any]:
    """With the items of its lists and dicts, such as its weights and their patches."""
    values = ([*each.values()] if isinstance(each, dict) else each for each in vars(layer).values())
    return [item for each in values for item in (each if type(each) is list else [each])]
