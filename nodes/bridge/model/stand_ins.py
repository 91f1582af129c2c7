"""Entries that stand in a module's tables for a time, and are lifted whenever the real module is needed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.lora
import comfy.utils
from torch import nn

from ...native.fingerprints import tensors_in
from ...native.mirror.kinds import Absent, put

# (a module's `__dict__` or `_parameters`, the key, the value)
Entry = tuple[dict[str, Any], str, Any]


class StandIns:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._entries, self._are_in = list(entries), False

    def place(self, are_in: bool) -> None:
        if are_in != self._are_in:
            others = [(table, key, table.get(key, Absent)) for table, key, _ in self._entries]
            for entry in self._entries:
                put(*entry)
            self._entries, self._are_in = others, are_in

    def drop(self) -> None:
        self.place(False)
        self._entries = []

    @contextmanager
    def placed(self, are_in: bool) -> Iterator[None]:
        before = self._are_in
        self.place(are_in)
        try:
            yield
        finally:
            self.place(before)


def grown_weights(patcher: Any) -> Iterator[Entry]:
    """ComfyUI reads a layer's shape to decide what to feed it, and Flux's Canny and Depth LoRAs widen that layer."""
    for key, patches in patcher.patches.items():
        path, _, name = key.rpartition(".")
        table = getattr(comfy.utils.get_attr(patcher.model, path), "_parameters", {}) if path else {}
        if (weight := table.get(name)) is not None:
            shape = tuple(comfy.lora.calculate_shape(patches, weight, key))
            if shape != tuple(weight.shape):
                yield table, name, nn.Parameter(weight.new_zeros(()).expand(shape), requires_grad=False)


def integer_weights_to_save(patcher: Any) -> Iterator[Entry]:
    """ComfyUI cannot save a layer that is quantised to integers, unless its patches are already in it."""
    for name, layer in patcher.model.diffusion_model.named_modules(prefix="diffusion_model"):
        weight = layer._parameters.get("weight")
        is_integer = weight is not None and not all(each.is_floating_point() for each in tensors_in(weight))
        if is_integer and not getattr(layer, "comfy_patched_weights", False):
            for key in (key for key in layer._parameters if f"{name}.{key}" in patcher.patches):
                patched = patcher.patch_weight_to_device(f"{name}.{key}", patcher.load_device, return_weight=True)
                yield layer._parameters, key, patched.to("cpu")
            yield vars(layer), "comfy_patched_weights", True
