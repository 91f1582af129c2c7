"""Noticing a node that goes to the weights of a model which it takes to be loaded.

Stock would have them on the GPU, with their LoRAs. Here they are the file's, and the workers have their own copies.
"""

import statistics
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ...native.fingerprints import as_plain, is_shell, tensors_in, weight_fingerprint
from ...native.mirror.origins import is_pack_code
from ...native.weight_guard import WeightGuard

# The attributes and functions that read no values.
_ABOUT = (
    "__hash__ __len__ device dim dtype element_size empty_like full_like get_device grad grad_fn is_complex "
    "is_contiguous is_cpu is_cuda is_floating_point is_leaf is_meta itemsize layout nbytes ndim ndimension nelement "
    "new_empty new_full new_ones new_tensor new_zeros numel ones_like requires_grad requires_grad_ shape size stride "
    "zeros_like"
)
_READ_NO_VALUES = frozenset(_ABOUT.split())


class WeightUse:
    def __init__(self, before_use: Callable[[], None]) -> None:
        """`before_use` may load the model in this process."""
        self._before_use = weakref.WeakMethod(before_use)  # type: ignore[arg-type]
        self._guard: WeightGuard | None = None
        # By `id`: the table and the key of each weight to which no node has kept a reference of its own.
        self._places: dict[int, tuple[dict[str, Any], str]] = {}
        self._shared: list[tuple[Tensor, Hashable]] = []

    def watch(self, model: nn.Module, known_views: Iterable[Tensor]) -> None:
        """`known_views` are further tensors on the weights' memory, to which nothing writes."""
        self.stop()
        tables: list[Any] = [table for each in model.modules() for table in (each._parameters, each._buffers)]
        places = {id(each): (table, key) for table in tables for key, each in table.items() if each is not None}
        counts = {number: sys.getrefcount(table[key]) for number, (table, key) in places.items()}
        usual = statistics.mode(counts.values() or [0])
        self._places = {number: place for number, place in places.items() if counts[number] <= usual}
        weights = {id(each): each for each in tensors_in(tables)}
        known = Counter(map(_storage_id, (weights | {id(each): each for each in known_views}).values()))
        for each in weights.values():
            # A write through a view that a node took earlier would pass the guard. The storage's object is a user too.
            if (storage := _storage_id(each)) and torch._C._storage_Use_Count(storage) > known[storage] + 1:
                self._shared.append((each, weight_fingerprint(each)))
        self._guard = WeightGuard(weights.values(), self._on_use)
        self._guard.place(True)

    def stop(self) -> None:
        if self._guard:
            self._guard.place(False)
        self._guard, self._places, self._shared = None, {}, []

    def is_written_through_a_view(self) -> bool:
        return any(weight_fingerprint(weight) != before for weight, before in self._shared)

    def _on_use(self, weight: Tensor, function: str, is_write: bool) -> Tensor:
        if function in _READ_NO_VALUES or not (is_write or is_pack_code(_caller().f_globals)):
            return weight
        table, key = self._places.get(id(weight), ({}, ""))
        self.stop()
        if before_use := self._before_use():
            before_use()
        # Loading replaces a weight that has a LoRA. In stock, code that has only now looked it up would have that one.
        return table.get(key, weight)


def _storage_id(tensor: Tensor) -> int | None:
    return None if is_shell(tensor) or tensor.is_meta else as_plain(tensor).untyped_storage()._cdata


def _caller() -> FrameType:
    """The nearest code that is neither the guard's nor torch's."""
    frame = sys._getframe(2)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("torch.", WeightGuard.__module__)):
        frame = frame.f_back
    return frame
