"""The weights of a model that ComfyUI loads with dynamic VRAM.

ComfyUI's own paging lets the driver decide what stays on the GPU, and its values follow that decision. Every worker
must compute with the same values, so here the placement decides, and the values never depend on it.
"""

import functools
from collections.abc import Collection
from typing import Any

import comfy.model_management as management
import torch
from torch import nn

from ...dist_backend.weights.store.layer_store import OwnPlacement
from ...dist_backend.weights.store.packed_layer import Values
from .calls import Weights, arranged_as
from .movable_layer import MovableLayer
from .stock_layer import CAST_KEYS, StockLayer, model_dtype
from .weights import FETCH, Loads, WorkerWeights, have_it_cast


class DynamicWeights(WorkerWeights):
    """As in ComfyUI, a paged layer's parameters stay the file's tensors, and it computes with others."""

    def __init__(self, weights: Weights, device: torch.device, parts: int) -> None:
        super().__init__(weights, device, parts)
        with arranged_as(weights.tree):
            self._unpaged_bytes = management.module_size(self._holder) - sum(map(management.module_size, self._movable))
        self._has_unpaged = False
        self._set_footprint(self._unpaged_bytes + sum(each.size for each in self._movable.values()))

    def _can_move(self, layer: StockLayer) -> bool:
        return "weight" in layer.paged_keys

    @property
    def _own_bytes(self) -> int:
        return self._has_unpaged * self._unpaged_bytes + sum(
            each.size for each in self._movable.values() if each.resident
        )

    def _load(self, moved: Collection[nn.Module], placement: OwnPlacement, was_placed: bool) -> Loads:
        for each in moved:
            self._movable[each].resident = None
        if not self._has_unpaged:
            self._load_unpaged()
        kept = {module: layer for module, layer in self._movable.items() if module not in moved}
        for module, layer in kept.items():
            vars(module)[FETCH] = functools.partial(_paged_values, layer)
        return [functools.partial(_page_in, layer) for layer in kept.values()]

    def _release(self, wanted: float) -> None:
        for each in reversed(self._movable.values()):
            if each.resident and wanted > 0:
                each.resident, wanted = None, wanted - each.size
        if wanted > 0:
            self._has_unpaged = False
            self._restore()

    def apply_hooks(self, patches: dict[str, list[Any]] | None) -> bool:
        assert not patches, "ComfyUI loads a model statically for hook LoRAs"
        return False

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
                have_it_cast(module)
                for key in CAST_KEYS:
                    wrappers = self._wrappers.get(f"{layer.name}.{key}", []) if layer.is_large else []
                    setattr(module, f"{key}_function", list(wrappers))
        self._has_unpaged = True


def _page_in(layer: MovableLayer) -> None:
    if not layer.resident:
        layer.page_in()


def _paged_values(layer: MovableLayer, compute: torch.dtype | None) -> Values:
    layer.compute = compute or layer.compute
    # It is absent only after an interruption.
    return layer.paged_values() if layer.resident else layer.load()
