"""A layer whose weights may be sharded, offloaded or cut. Wherever they are, their values are those of stock."""

from collections.abc import Hashable
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor

from ...dist_backend.accel.signature import Identity
from ...dist_backend.weights.store.packed_layer import Values, forms_of
from .stock_layer import CAST_KEYS, StockLayer
from .weight_guard import guards_paused

# Loading a layer takes room for its values in up to fp32 while a LoRA is added.
_SCRATCH_BYTES_A_VALUE = 12


class MovableLayer:
    def __init__(self, layer: StockLayer, device: torch.device, compute: torch.dtype) -> None:
        """`compute` is the dtype that it is expected to compute in."""
        self.stock, self.module, self._device, self.compute = layer, layer.module, device, compute
        weights = {key: layer.weights[key] for key in CAST_KEYS if key in layer.weights}
        growth = sum(each.numel() * (layer.dtype(key).itemsize - each.itemsize) for key, each in weights.items())
        self.size = management.module_size(layer.module) + growth
        self._is_patched = any(map(layer.patches_on, weights))
        self.scratch = self._is_patched * _SCRATCH_BYTES_A_VALUE * sum(each.numel() for each in weights.values())
        self._stored = {
            key: each if hasattr(each, "__tensor_flatten__") else each.data for key, each in weights.items()
        }
        self._is_converted = any(layer.dtype(key) != each.dtype for key, each in weights.items())
        self._kind = repr(
            (type(self.module), forms_of(weights), [(layer.dtype(key), bool(layer.patches_on(key))) for key in weights])
        )
        # A call's hook LoRAs, by the weights' names in the model.
        self._hooks: dict[str, list[Any]] | None = None
        # Under dynamic VRAM, the weights while they are kept on the device, and whether they have their patches yet.
        self.resident: Values | None = None
        self._has_patches = False

    def set_hooks(self, patches: dict[str, list[Any]] | None) -> None:
        is_hooked = patches and any(f"{self.stock.name}.{key}" in patches for key in self._stored)
        self._hooks = patches if is_hooked else None

    @property
    def version(self) -> Hashable:
        """Dynamic VRAM adds a LoRA in the dtype that the layer computes in."""
        return self._is_patched and bool(self.stock.paged_keys) and self.compute, Identity(self._hooks)

    @property
    def kind(self) -> Hashable:
        return self._kind, self._hooks is None

    def as_stored(self) -> Values | None:
        return None if self._is_patched or self._is_converted or self._hooks else self._stored

    def load(self) -> Values:
        return self._patched(self._unpatched())

    def page_in(self) -> None:
        """The patches wait for the layer's first call, which shows the dtype that they are added in."""
        self.resident, self._has_patches = self._unpatched(), False

    def paged_values(self) -> Values:
        values = self.resident
        assert values is not None
        if not self._has_patches:
            # If this is interrupted, half-patched tensors must not be used again.
            self.resident = None
            self.resident, self._has_patches = self._patched(values), True
        return values

    def _unpatched(self) -> dict[str, Tensor]:
        with guards_paused():
            return {key: self.stock.load(key, self._device) for key in self._stored}

    def _patched(self, values: Values) -> Values:
        with guards_paused():
            for key, each in values.items():
                self.stock.patch_paged(key, each, self.compute)
            hooks = self._hooks
            return {key: self.stock.with_hooks(key, each, hooks) for key, each in values.items()} if hooks else values
