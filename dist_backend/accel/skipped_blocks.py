"""The first-block cache, for any model: if its first block adds what it did before, so are the others taken to.

What a list of blocks adds is kept as the difference between its last output and its first input. A skipped block
returns the sum of those two at once, so it does not matter which of them the model goes on to call.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from ..sharded_tensor.blocks import list_of

# A shape, a dtype, and how many such tensors come before this one.
_Kind = tuple[torch.Size, torch.dtype, int]


@dataclass
class BlockResiduals:
    """One conditioning's, from its last call that skipped nothing."""

    first: Tensor | None = None
    # By a list and the number of the pass through it. An output that is like no input is kept as it is.
    lists: dict[Hashable, dict[_Kind, Tensor]] = field(default_factory=dict)
    # By a block and the pass: the form of its result, with a `_Kind` for each tensor.
    results: dict[Hashable, tuple[TreeSpec, list[tuple[Any, _Kind | None]]]] = field(default_factory=dict)


class SkippedBlocks:
    """For one call of the model."""

    def __init__(
        self, kept: BlockResiduals, threshold: float, main: Collection[str], agree: Callable[[int], bool]
    ) -> None:
        """The first block of any of the `main` lists decides."""
        self._kept, self._threshold, self._main, self._agree = kept, threshold, main, agree
        self._passes: Counter[str] = Counter()
        self._inputs: dict[Hashable, dict[_Kind, Tensor]] = {}
        self._skips: bool | None = None

    @property
    def has_decided(self) -> bool:
        return self._skips is not None

    def skips(self, name: str) -> bool:
        return bool(self._skips) and (name, self._passes[name]) in self._kept.results

    def run(self, name: str, inputs: Sequence[Tensor], compute: Callable[[], Any]) -> Any:
        """The result of a block whose arguments have these hidden states."""
        skips, number, kept = self.skips(name), self._passes[name], self._kept
        self._passes[name] += 1
        stack = list_of(name), number
        if self._skips is None:
            return self._decide(stack, inputs, compute) if list_of(name) in self._main and inputs else compute()
        if stack not in self._inputs:
            self._inputs[stack] = _copies(inputs)
        first = self._inputs[stack]
        if skips:
            (tree, leaves), added = kept.results[name, number], kept.lists[stack]
            return tree_unflatten([added[kind] + first.get(kind, 0) if kind else each for each, kind in leaves], tree)
        values, tree = tree_flatten(result := compute())
        if not self._skips:
            leaves = list(zip(values, _kinds(values), strict=True))
            kept.results[name, number] = tree, [(None if kind else each, kind) for each, kind in leaves]
            kept.lists.setdefault(stack, {}).update({kind: each - first.get(kind, 0) for each, kind in leaves if kind})
        return result

    def _decide(self, stack: Hashable, inputs: Sequence[Tensor], compute: Callable[[], Any]) -> Any:
        copies = [each.clone() for each in inputs]
        values = tree_flatten(result := compute())[0]
        outputs = [each for each in values if isinstance(each, Tensor)]
        # A long prompt may be larger than the hidden state, but the block does not return it.
        if not (passed_on := [each for each in copies if any(each.shape == other.shape for other in outputs)]):
            return result
        before = max(passed_on, key=Tensor.numel)
        changes = [each - before for each in outputs if each.shape == before.shape]
        # The text and the picture may have as many tokens.
        added, kept = min(changes, key=lambda each: float(_size(each))) if changes[1:] else changes[0], self._kept
        self._skips = False
        if self._threshold and kept.first is not None and kept.first.shape == added.shape:
            change, size = torch.stack([_size(added - kept.first), _size(kept.first)]).tolist()
            is_close = change < self._threshold * size
            self._skips = self._agree(is_close) and is_close
        if not self._skips:
            kept.first, kept.lists, kept.results = added, {}, {}
        self._inputs[stack] = _copies(values)
        return result


def _size(tensor: Tensor) -> Tensor:
    return tensor.abs().sum(dtype=torch.float32)


def _kinds(values: Sequence[Any]) -> list[_Kind | None]:
    seen: Counter[Hashable] = Counter()
    kinds: list[_Kind | None] = []
    for each in values:
        if isinstance(each, Tensor) and each.is_floating_point():
            kinds.append((each.shape, each.dtype, seen[each.shape, each.dtype]))
            seen[each.shape, each.dtype] += 1
        else:
            kinds.append(None)
    return kinds


def _copies(values: Sequence[Any]) -> dict[_Kind, Tensor]:
    """Copies, because blocks add to their inputs in place."""
    return {kind: each.clone() for each, kind in zip(values, _kinds(values), strict=True) if kind}
