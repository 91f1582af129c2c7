"""The run cache: a layer whose input follows from the prompt alone is computed once a run, not at every step."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..sharded_tensor.dispatcher import Role
from ..sharded_tensor.tensor import geometry_of
from .program import Graph, Slot, Step

# The prompts, and the like, whose results are kept.
_MOST_VALUES = 8
_address_of: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
# Takes the step's number, the slots that its input follows from, and then its function and arguments.
Memo = Callable[..., Tensor]


def with_memo(graph: Graph, memo: Slot, candidates: Collection[int], own: Collection[int]) -> tuple[Graph, set[int]]:
    """Have the `Memo` in that slot run each of the block's `own` layers whose input follows from `candidates` alone.

    Also returns the candidates that matter.
    """
    written, memories, steps, used = graph.written, graph.memories, list[Step](), set[int]()
    # By memory. One that is absent may be anything.
    sources = {each: frozenset[int]() for each in own} | {each: frozenset([each]) for each in candidates}
    sources = {each: found for each, found in sources.items() if each not in written}
    for number, step in enumerate(graph.steps):
        given = [sources.get(memories[each]) for each in step.inputs]
        is_random = torch.Tag.nondeterministic_seeded in getattr(step.function, "tags", ())
        is_known = None not in given and step.role is not Role.EXCHANGE and not is_random
        found = frozenset[int]().union(*filter(None, given))
        for each in {memories[slot] for slot in (*step.results, *step.writes) if not step.is_view}:
            if is_known:
                sources[each] = found
            else:
                sources.pop(each, None)
        if is_known and found and step.role is Role.LAYER and any(each in own for each in step.inputs):
            step = replace(step, function=_call, args=(memo, number, tuple(map(int, found)), step.function, *step.args))
            used |= found
        steps.append(step)
    return replace(graph, steps=steps), used


def _call(memo: Memo, *arguments: Any) -> Tensor:
    return memo(*arguments)


def no_memo(number: int, sources: Sequence[int], function: Callable[..., Tensor], *args: Any) -> Tensor:
    return function(*args)


@dataclass(eq=False)
class _Value:
    tensor: Tensor
    results: dict[Hashable, Tensor] = field(default_factory=dict)


@dataclass
class _Sighting:
    """A tensor that a block of this call has been given."""

    # A lazy copy, which shares its memory until either is written to.
    copy: Tensor | None = None
    value: _Value | None = None
    is_compared: bool = False


class ConstantLayers:
    def __init__(self, may_copy_lazily: Callable[[Tensor], bool]) -> None:
        self._may_copy_lazily = may_copy_lazily
        self.clear()
        self.begin_call(0)

    def clear(self) -> None:
        # Least recently used first.
        self._values: list[_Value] = []
        self._sightings: dict[Hashable, _Sighting] = {}

    def begin_call(self, budget: int) -> None:
        self._sightings = {}
        self._room = budget - sum(each.nbytes for value in self._values for each in value.results.values())

    def memo(self, place: Hashable, tensors: Mapping[int, Tensor]) -> Memo:
        """For one block's call. `place` stands for the block and its graph, and `tensors` are its arguments by slot."""
        values = {slot: self._value_of(each) for slot, each in tensors.items()}
        return functools.partial(self._run, place, values) if any(values.values()) else no_memo

    def _run(
        self, place: Hashable, values: Any, number: int, sources: Sequence[int], function: Any, *args: Any
    ) -> Tensor:
        first, *others = given = [values[each] for each in sources]
        if None in given:
            return function(*args)
        if (key := (place, number, *others)) in first.results:
            # A copy, because the block may change it.
            return first.results[key].clone()
        if (result := function(*args)).nbytes <= self._room:
            first.results[key], self._room = result.clone(), self._room - result.nbytes
        return result

    def _value_of(self, tensor: Tensor) -> _Value | None:
        """Comparing makes the host wait. So it is done once a call, and only for what several blocks are given."""
        if (
            seen := self._sightings.get(key := (StorageWeakRef(tensor.untyped_storage()), geometry_of(tensor)))
        ) is None:
            self._sightings[key] = _Sighting()
            return None
        if not seen.is_compared and self._may_copy_lazily(tensor):
            # It is refused for some allocators' memory.
            with suppress(RuntimeError):
                seen.copy = tensor._lazy_clone()  # type: ignore[attr-defined]
            seen.value = None if seen.copy is None else self._known(seen.copy)
        seen.is_compared = True
        return seen.value if seen.copy is not None and _address_of(seen.copy) == _address_of(tensor) else None

    def _known(self, tensor: Tensor) -> _Value:
        def is_equal(other: Tensor) -> bool:
            return (other.shape, other.dtype) == (tensor.shape, tensor.dtype) and torch.equal(other, tensor)

        value = next((each for each in reversed(self._values) if is_equal(each.tensor)), None) or _Value(tensor)
        self._values = [*(each for each in self._values if each is not value), value][-_MOST_VALUES:]
        return value
