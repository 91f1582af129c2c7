"""Caches that reuse an earlier step's work: that of every block after the first, or that of an attention module.

diffusers has hooks for both. There each rank would decide alone, from its own tokens, and they would deadlock.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# The tensors that one block passes to the next. A stream that the call lacks is None.
Carried = Sequence[Tensor | None]


class FirstBlockCache:
    def __init__(self) -> None:
        # The residuals of the first block, and of all the others together, at the last forward that was not skipped.
        self._first: Tensor | None = None
        self._others: Carried = ()
        self._after_first: Carried = ()

    def may_skip(self, added: Tensor, carried: Carried, threshold: float, total: Callable[[Tensor], Tensor]) -> bool:
        """`added` is the first block's residual on this worker's real tokens. `total` sums over the call's workers."""
        if threshold and self._first is not None and self._others:
            sizes = [torch.sum(each.abs(), dtype=torch.float32) for each in (added - self._first, self._first)]
            change, size = total(torch.stack(sizes)).tolist()
            if change < threshold * size:
                return True
        self._first, self._others, self._after_first = added, (), carried
        return False

    def after_last(self, carried: Carried) -> Carried:
        if self._others:
            return _each(torch.add, carried, self._others)
        self._others, self._after_first = _each(torch.sub, carried, self._after_first), ()
        return carried


def _each(function: Callable[[Tensor, Tensor], Tensor], left: Carried, right: Carried) -> Carried:
    return [None if a is None or b is None else function(a, b) for a, b in zip(left, right, strict=True)]


class AttentionCache:
    """Each attention module's last output, and how many forwards have used it."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Any, int]] = {}

    def get_or_compute(self, name: str, most_uses: float, keep: bool, compute: Callable[[], Any]) -> Any:
        out, uses = self._kept.pop(name, (None, 0))
        if out is None or uses >= most_uses:
            del out
            out, uses = compute(), 0
        if keep:
            self._kept[name] = out, uses + 1
        return out
