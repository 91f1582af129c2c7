"""One pass of a host's model through the stages. Each stage runs the whole forward, and computes only in its turn.

Out of its turn, a stage's blocks return tensors with no values. As its turn begins it receives the memory of every
tensor that follows from a block's result and is still in use. So the model may do anything between its blocks.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only

from ..accel.recorded_blocks import OnRecording
from ..accel.recording import Recording
from ..accel.signature import innermost, wrappers_of
from ..parallel.group import Transfer
from ..parallel.pipeline import Stage
from ..sharded_tensor.blocks import list_of

# The most tensors that can be in use where two stages meet.
_MOST_TENSORS = 127
_READS = ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select")


class StagesError(Exception):
    """The model cannot run in stages. Every worker raises it at the same point. Its text says why."""


class _Following(TorchDispatchMode):
    """Notes the memory of whatever follows from a block's result, in the order of its making."""

    def __init__(self) -> None:
        super().__init__()
        self.memories: dict[StorageWeakRef, None] = {}

    def holds(self, value: Any) -> bool:
        return bool(self.memories) and any(each in self.memories for each in _memories_in(value))

    def add(self, value: Any) -> None:
        self.memories |= dict.fromkeys(_memories_in(value))

    def in_use(self) -> dict[int, Tensor]:
        """By their numbers, as bytes."""
        storages = enumerate(torch.UntypedStorage._new_with_weak_ptr(each.cdata) for each in self.memories)
        return {
            number: torch.empty(0, dtype=torch.uint8, device=each.device).set_(each)
            for number, each in storages
            if each is not None and each.nbytes()
        }

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        follows = self.holds((args, kwargs))
        if follows and op.overloadpacket.__name__ in _READS:
            raise StagesError("the model reads the values of a block's result")
        result = op(*args, **kwargs or {})
        if follows:
            self.add(result)
        return result


def _memories_in(value: Any) -> list[StorageWeakRef]:
    tensors = (innermost(each) for each in tree_leaves(value) if isinstance(each, Tensor))
    return [StorageWeakRef(each.untyped_storage()) for each in tensors if not hasattr(each, "__tensor_flatten__")]


class StagedPass:
    def __init__(self, stage: Stage, stage_of: Mapping[str, int], device: torch.device, sent: list[Transfer]) -> None:
        """`stage_of` has the blocks that belong to a stage. The sends that are started are appended to `sent`."""
        self._stage, self._stage_of, self._device, self._sent = stage, stage_of, device, sent
        self._firsts = set({number: name for name, number in reversed([*stage_of.items()])}.values())
        self._following, self._turn, self._latest = _Following(), 0, ""
        self._is_watching = False

    @property
    def has_begun(self) -> bool:
        """What comes before the first stage's first block, every stage computes."""
        return bool(self._latest)

    def run(self, forward: Callable[[], Any]) -> Any:
        """Only the last stage's result has values."""
        with self._following:
            self._is_watching = True
            result = forward()
            self._is_watching = False
        if not self.has_begun:
            raise StagesError("the model calls no list of blocks")
        self._hand_over(self._stage.count - 1)
        return result

    def has_left_tensors(self, result: Any) -> bool:
        """Whether the model has kept something that follows from its blocks, which most stages have no values of."""

        def any_left() -> bool:
            return not {*_memories_in([*self._following.in_use().values()])} <= {*_memories_in(result)}

        return any_left() and gc.collect() >= 0 and any_left()

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        if not self._is_watching:
            yield
            return
        self._is_watching = False
        try:
            with _pop_mode_temporarily():
                yield
        finally:
            self._is_watching = True

    def layer(self, compute: Callable[[], Tensor], x: Tensor) -> Tensor:
        """A linear layer outside the blocks, whose kernel may be no operation of torch's."""
        if not self._is_watching:
            return compute()
        with self.unwatched():
            result = compute()
            if self._following.holds(x):
                self._following.add(result)
        return result

    def enter(self, block: str) -> bool:
        """Whether this stage is to compute the block."""
        if (number := self._stage_of.get(block)) is not None:
            # A list whose blocks run between another's, as VACE's do, must not end a turn early.
            if block in self._firsts or list_of(block) == list_of(self._latest):
                self._hand_over(number)
            self._latest = block
        return not self.has_begun or self._turn == self._stage.number

    def note_copy(self, tensor: Tensor, copy: Tensor) -> None:
        if self._following.holds(tensor):
            self._following.add(copy)

    def block(self, run: Callable[[OnRecording], Any], refusals: Iterable[str]) -> Any:
        """The result of a block that `run` computes or skips. The last of `refusals` says why it has no recording."""
        found: list[tuple[Recording, list[Tensor]]] = []
        result = run(lambda recording, leaves: found.append((recording, list(leaves))))
        if not found:
            raise StagesError(f"no stage can skip a block that {['has a kernel of its own', *refusals][-1]}")
        recording, arguments = found.pop()
        self._following.add([arguments[recording.given.index(each)] for each in recording.written])
        return self._with_own_memory(result, arguments)

    def _with_own_memory(self, result: Any, arguments: Sequence[Tensor]) -> Any:
        """A block's result, laid out in memory as it is on the stages that have skipped the block."""
        given = {*_memories_in(arguments)}
        dense: dict[int, tuple[Tensor, Tensor]] = {}

        def with_own_memory(tensor: Tensor) -> Tensor:
            if any(tensor is each for each in arguments):
                return tensor
            if id(local := innermost(tensor)) not in dense:
                (memory,) = _memories_in(local)
                is_own = (
                    memory not in given and local.is_contiguous() and local.untyped_storage().nbytes() == local.nbytes
                )
                dense[id(local)] = local, local if is_own else local.clone(memory_format=torch.contiguous_format)
                given.add(memory)
            made = dense[id(local)][1]
            for each in [*wrappers_of(tensor)][-1:]:
                each.local = made
            self._following.add(made)
            return made if tensor is local else tensor

        return tree_map_only(Tensor, with_own_memory, result)

    def _hand_over(self, number: int) -> None:
        while self._turn < number:
            if len(in_use := self._following.in_use()) > _MOST_TENSORS:
                raise StagesError(f"the model keeps over {_MOST_TENSORS} of its blocks' results")
            if self._turn == self._stage.number:
                self._send(in_use)
            self._turn += 1
            if self._turn == self._stage.number:
                self._receive(in_use)

    def _send(self, in_use: Mapping[int, Tensor]) -> None:
        """The list goes first, since the stages may differ in what their garbage collectors have freed."""
        link, rows = self._stage.after, [[number, len(each)] for number, each in in_use.items()]
        listed = torch.tensor([*rows, *[[0, 0]] * (_MOST_TENSORS + 1 - len(rows))], device=self._device).flatten()
        values = torch.cat(
            [listed.new_empty(0, dtype=torch.uint8), *(each.to(self._device) for each in in_use.values())]
        )
        self._sent += [link.exchange(each, link.only(link.rank + 1, len(each)), [0, 0]) for each in (listed, values)]

    def _receive(self, in_use: Mapping[int, Tensor]) -> None:
        link = self._stage.before

        def receive(count: int, dtype: torch.dtype) -> Tensor:
            nothing = torch.empty(0, dtype=dtype, device=self._device)
            return link.exchange(nothing, [0, 0], link.only(link.rank + 1, count)).wait()

        rows = [row for row in receive(2 * (_MOST_TENSORS + 1), torch.int64).view(-1, 2).tolist() if row[1]]
        sizes = [size for _, size in rows]
        for (number, _), values in zip(rows, receive(sum(sizes), torch.uint8).split(sizes), strict=True):
            if number in in_use:
                in_use[number].copy_(values)
