"""The weights of a model that ComfyUI loads with dynamic VRAM.

ComfyUI's own paging lets the driver decide what stays on the GPU, and its values follow that decision. Every worker
must compute with the same values, so here a budget decides, and the values never depend on it.
"""

from collections.abc import Mapping
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor

from .calls import Weights, arranged_as
from .stock_layer import CAST_KEYS, StockLayer, layers_of, model_dtype
from .weights import FETCH, WorkerWeights

# Fetching a layer takes room for its bytes, and for its values in up to fp32 while a LoRA is added.
_SCRATCH_BYTES_A_VALUE = 12


class _PagedLayer:
    """As in ComfyUI, its parameters stay the file's tensors, and it computes with others."""

    def __init__(self, layer: StockLayer, device: torch.device) -> None:
        self._layer, self._device = layer, device
        weights = {key: layer.weights[key] for key in layer.paged_keys}
        growth = sum(each.numel() * (layer.dtype(key).itemsize - each.itemsize) for key, each in weights.items())
        self.size = management.module_size(layer.module) + growth
        self.scratch = _SCRATCH_BYTES_A_VALUE * sum(each.numel() for each in weights.values())
        self.resident: dict[str, Tensor] | None = None
        self._is_patched = False

    def page_in(self) -> None:
        self.resident, self._is_patched = self._load(), False

    def fetch(self, compute: torch.dtype | None) -> Mapping[str, Tensor]:
        """The patches wait for the layer's first call, which shows the dtype that they are added in."""
        tensors, resident = self.resident or self._load(), self.resident
        if not (resident and self._is_patched):
            # If this is interrupted, half-patched tensors must not be used again.
            self.resident = None
            for key, each in tensors.items():
                self._layer.patch_paged(key, each, compute)
            self.resident, self._is_patched = resident, True
        return tensors

    def _load(self) -> dict[str, Tensor]:
        return {key: self._layer.load(key, self._device) for key in self._layer.paged_keys}


class DynamicWeights(WorkerWeights):
    def __init__(self, weights: Weights, device: torch.device) -> None:
        super().__init__(weights, device)
        with arranged_as(weights.tree):
            found = layers_of(self._holder)
            self._layers = {each: StockLayer(name, each, weights.patches, is_dynamic=True) for name, each in found}
            self._paged = {each: _PagedLayer(layer, device) for each, layer in self._layers.items() if layer.paged_keys}
            self._fixed_bytes = management.module_size(self._holder) - sum(map(management.module_size, self._paged))
        self.total_bytes = self._fixed_bytes + sum(each.size for each in self._paged.values())

    @property
    def held_bytes(self) -> int:
        return self.is_placed * self._fixed_bytes + sum(each.size for each in self._paged.values() if each.resident)

    def place(self, budget: float) -> None:
        if not self.is_placed:
            self._load_unpaged()
        if budget < self.total_bytes:
            budget -= max((each.scratch for each in self._paged.values()), default=0)
        self._page_out(self.held_bytes - budget)
        room = budget - self.held_bytes
        for each in self._paged.values():
            if not each.resident and each.size <= room:
                each.page_in()
                room -= each.size

    def release(self, wanted: float) -> None:
        if self._page_out(wanted) < wanted:
            self.evict()

    def evict(self) -> None:
        for each in self._paged.values():
            each.resident = None
        super().evict()

    def apply_hooks(self, patches: dict[str, list[Any]] | None) -> bool:
        assert not patches, "ComfyUI loads a model statically for hook LoRAs"
        return False

    def _page_out(self, wanted: float) -> int:
        freed = 0
        for each in reversed(self._paged.values()):
            if each.resident and freed < wanted:
                each.resident, freed = None, freed + each.size
        return freed

    def _load_unpaged(self) -> None:
        for module, _ in self.source.tree:
            layer = self._layers.get(module)
            for table in (module._parameters, module._buffers):
                for key, tensor in table.items():
                    if layer and key in layer.weights:
                        loaded = tensor if key in layer.paged_keys else layer.load(key, self._device)
                    else:
                        loaded = tensor if tensor is None else tensor.to(self._device, model_dtype(module, key, tensor))
                    table[key] = loaded  # type: ignore[assignment]
            if layer and layer.takes_patches:
                self._have_it_cast(layer)
        self.is_placed = True

    def _have_it_cast(self, layer: StockLayer) -> None:
        module: Any = layer.module
        module.prev_comfy_cast_weights, module.comfy_cast_weights = module.comfy_cast_weights, True
        for key in CAST_KEYS:
            wrappers = self.source.weight_wrappers.get(f"{layer.name}.{key}", []) if layer.is_large else []
            setattr(module, f"{key}_function", list(wrappers))
        if module in self._paged:
            vars(module)[FETCH] = self._paged[module].fetch
