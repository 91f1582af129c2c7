"""Sending what is constant over a run only once.

ComfyUI rebuilds its conditioning tensors at every step, so they are recognised by value.
"""

import itertools
from collections import OrderedDict
from typing import Any

import torch

from ..protocol.codec import TensorRef, map_leaves

_BUDGET_BYTES = 256 * 2**20
_MOST_TENSORS = 64
# Smaller tensors cost less to send than to compare.
_SMALLEST_BYTES = 4096


class SentConstants:
    """The parent's copy of the tensors that the workers hold, least recently used first."""

    def __init__(self) -> None:
        self._held: OrderedDict[str, torch.Tensor] = OrderedDict()
        self._slots = itertools.count()

    def forget(self) -> None:
        self._held.clear()

    def replace(self, tree: Any) -> tuple[Any, list[str], dict[str, torch.Tensor]]:
        """`tree` with `TensorRef` for its large tensors, the earlier slots to keep, and the tensors to send now."""
        while len(self._held) > _MOST_TENSORS or sum(held.nbytes for held in self._held.values()) > _BUDGET_BYTES:
            self._held.popitem(last=False)
        keep = list(self._held)
        new: dict[str, torch.Tensor] = {}

        def to_ref(value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or not _SMALLEST_BYTES <= value.nbytes <= _BUDGET_BYTES:
                return value
            slot = next((slot for slot, held in reversed(self._held.items()) if _same(held, value)), None)
            if slot is None:
                slot = str(next(self._slots))
                self._held[slot] = new[slot] = value.detach().clone()
            self._held.move_to_end(slot)
            return TensorRef(slot)

        return map_leaves(to_ref, tree), keep, new


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and torch.equal(a, b)
