"""A block as a list of steps on one worker's plain tensors, and running that list."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..sharded_tensor.dispatcher import Role


class Slot(int):
    """In a step's arguments, the number of a value."""


@dataclass
class Step:
    role: Role
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    # One slot if the function returns a tensor. Otherwise one for each leaf of its result, or None for one not kept.
    outputs: int | Sequence[int | None] = ()
    # The slots that it writes to in place.
    writes: Sequence[int] = ()
    # Whether it only gives views of its inputs.
    is_view: bool = False

    @property
    def inputs(self) -> list[Slot]:
        return list(slots_in([self.args, list(self.kwargs.values())]))

    @property
    def results(self) -> list[int]:
        return [self.outputs] if isinstance(self.outputs, int) else [each for each in self.outputs if each is not None]


def slots_in(values: Sequence[Any]) -> Iterator[Slot]:
    for each in values:
        if type(each) is Slot:
            yield each
        elif type(each) in (list, tuple):
            yield from slots_in(each)


def filled(template: Any, value_of: Callable[[Slot], Any]) -> Any:
    kind = type(template)
    if kind is list or kind is tuple:
        return kind(filled(each, value_of) for each in template)
    return value_of(template) if kind is Slot else template


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    # All else that a view can change: the dtype, and whether values are conjugated or negated as they are read.
    kind: tuple[torch.dtype, bool, bool]

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        kind = tensor.dtype, tensor.is_conj(), tensor.is_neg()
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), kind)


@dataclass
class Graph:
    steps: list[Step]
    # By slot: the first slot that has the same memory, and its layout if it is a tensor.
    memories: list[int]
    layouts: list[Layout | None]
    # The slots that are wanted at the end.
    kept: Collection[int]

    def layout(self, slot: int) -> Layout:
        return cast(Layout, self.layouts[slot])

    @property
    def written(self) -> set[int]:
        """The memories."""
        return {self.memories[slot] for step in self.steps for slot in step.writes}


class Program:
    def __init__(self, graph: Graph) -> None:
        self._size, self._lines, needed = len(graph.memories), list[Any](), set(graph.kept)
        for step in reversed(graph.steps):
            freed = {*step.inputs, *step.results} - needed
            needed |= freed
            direct = [(at, int(each)) for at, each in enumerate(step.args) if type(each) is Slot]
            is_nested = len(direct) != len(step.inputs)
            # An operation's own `__call__` only passes on to this.
            function = getattr(step.function, "_op", step.function)
            self._lines.append((function, step.args, step.kwargs, direct, is_nested, step.outputs, tuple(freed)))
        self._lines.reverse()

    def run(self, given: Mapping[int, Any]) -> list[Any]:
        """The values by slot. Each but the kept ones is freed after its last use."""
        values: list[Any] = [None] * self._size
        for slot, each in given.items():
            values[slot] = each
        for function, template, kwargs, direct, is_nested, outputs, freed in self._lines:
            if is_nested:
                args = filled(template, values.__getitem__)
                kwargs = {name: filled(each, values.__getitem__) for name, each in kwargs.items()}
            else:
                args = list(template)
                for at, slot in direct:
                    args[at] = values[slot]
            result = function(*args, **kwargs)
            if type(outputs) is int:
                values[outputs] = result
            elif outputs:
                for slot, each in zip(outputs, leaves_of(result), strict=True):
                    if slot is not None:
                        values[slot] = each
            args = kwargs = result = each = None
            for slot in freed:
                values[slot] = None
        return values


def leaves_of(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else tree_leaves(result)


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The tensor itself if it has them, and otherwise a copy."""
    if tensor.stride() == strides:
        return tensor
    dims = list(zip(tensor.shape, tensor.stride(), strides, strict=True))
    if not tensor.numel() or all(size == 1 or own == wanted for size, own, wanted in dims):
        return tensor
    stored = tensor[tuple(slice(None if wanted else 1) for wanted in strides)]
    copy = torch.empty_strided(stored.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(stored)
    return copy.expand(tensor.shape)
