"""One recorded call of a block, which can be replayed for any block and arguments that have the same signatures."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from ..sharded_tensor.partition import Sharding
from ..sharded_tensor.tensor import Geometry, Memory, ShardedTensor
from ..sharded_tensor.trace import Events
from .program import Graph, Program, Slot, with_strides
from .signature import PLAIN, UnrecordableError, innermost, wrappers_of


class _Argument(int):
    """An output that is the very tensor that the block was given, by its place among the leaves."""


class _Made(NamedTuple):
    slot: Slot
    # From the inside out, each with the number of its `Memory`.
    wrappers: Sequence[tuple[Sharding | None, Geometry, int]]


def memories_of(leaves: Sequence[Any]) -> list[Memory]:
    return [each.memory for leaf in leaves for each in wrappers_of(leaf)]


class Outputs:
    """How to make a block's result from the values of its program."""

    def __init__(self, result: Any, leaves: Sequence[Any], slot_of: Callable[[Tensor], Slot]) -> None:
        self._tree: TreeSpec
        found, self._tree = tree_flatten(result)
        memories = memories_of(leaves)
        given = len(memories)

        def described(value: Any) -> Any:
            if type(value) in PLAIN:
                return value
            if not isinstance(value, Tensor):
                raise UnrecordableError(f"returns a {type(value).__name__}")
            if same := [at for at, each in enumerate(leaves) if each is value]:
                return _Argument(same[0])
            memories.extend(each.memory for each in wrappers_of(value) if each.memory not in memories)
            wrappers = [(each.sharding, each.geometry, memories.index(each.memory)) for each in wrappers_of(value)]
            return _Made(slot_of(innermost(value)), wrappers[::-1])

        self._leaves = list(map(described, found))
        self._new_memories = len(memories) - given
        if any(each.source for each in memories[given:]):
            raise UnrecordableError("returns a view that had to be gathered")
        self.slots = [each.slot for each in self._leaves if type(each) is _Made]

    def make(self, values: Mapping[int, Tensor], leaves: Sequence[Any], memories: list[Memory]) -> Any:
        memories = [*memories, *(Memory() for _ in range(self._new_memories))]

        def made(leaf: Any) -> Any:
            if type(leaf) is not _Made:
                return leaves[leaf] if type(leaf) is _Argument else leaf
            tensor = values[leaf.slot]
            for sharding, geometry, memory in leaf.wrappers:
                tensor = ShardedTensor(tensor, sharding, geometry, memories[memory])
            return tensor

        return tree_unflatten(list(map(made, self._leaves)), self._tree)


@dataclass(eq=False)
class Recording:
    graph: Graph
    # The slots of the block's own leaves, of its arguments' leaves, and of the run cache's `Memo`.
    own: Sequence[int]
    given: Sequence[int]
    memo: Slot
    # The arguments that the run cache should look at, and those that are written to.
    constants: Collection[int]
    written: Sequence[int]
    # The numbers of the arguments' `Memory` objects that are written to.
    written_memories: Sequence[int]
    outputs: Outputs
    events: Events
    # It is made at the first replay.
    program: Program | None = None

    def run(self, own: Sequence[Any], tensors: Sequence[Tensor], memo: Any) -> list[Tensor]:
        """The values of the outputs' slots."""
        assert self.program is not None
        given = dict(zip(self.given, tensors, strict=True))
        laid_out = {slot: with_strides(each, self.graph.layout(slot).strides) for slot, each in given.items()}
        values = self.program.run({**dict(zip(self.own, own, strict=True)), **laid_out, self.memo: memo})
        for slot in self.written:
            if laid_out[slot] is not given[slot]:
                given[slot].copy_(laid_out[slot])
        return [values[each] for each in self.outputs.slots]

    def without_values(self, device: torch.device) -> list[Tensor]:
        """What stands for the outputs' slots. Numbers that could be indices are zeros."""
        made = {}
        for slot in self.outputs.slots:
            shape, _, _, (dtype, *_) = self.graph.layout(slot)
            made[slot] = (torch.empty if dtype.is_floating_point else torch.zeros)(shape, dtype=dtype, device=device)
        return [made[each] for each in self.outputs.slots]

    @property
    def shares_memory_with_its_inputs(self) -> bool:
        """Whether it returns a view of one, or writes to a tensor that the block keeps."""
        memories = self.graph.memories
        returned = {memories[each] for each in self.outputs.slots}
        return not (returned.isdisjoint([*self.own, *self.given]) and self.graph.written.isdisjoint(self.own))
