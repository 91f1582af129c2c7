"""The weights of a model that ComfyUI loads statically. Its own `ModelPatcher` patches and loads them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.hooks
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ...dist_backend.planning.placement import Footprint
from ...dist_backend.weights.store.layer_store import OwnPlacement
from .calls import Weights, arranged_as
from .mapped_file import MappedFile
from .stock_layer import CAST_KEYS, StockLayer
from .weights import Loads, WorkerWeights

_NO_LIMIT = 1e32


class StaticWeights(WorkerWeights):
    """Another pack's class of patcher has arithmetic of its own, so that one does its own offloading too."""

    def __init__(self, weights: Weights, device: torch.device, parts: int) -> None:
        super().__init__(weights, device, parts)
        self._hook_patches: dict[str, list[Any]] | None = None
        self._holder.manual_cast_dtype = weights.manual_cast_dtype  # type: ignore[assignment]
        self._patcher = patcher = weights.patcher(self._holder, device, torch.device("cpu"))
        vars(patcher).update(weights.settings)
        patcher.weight_wrapper_patches, patcher.hook_mode = self._wrappers, comfy.hooks.EnumHookMode.MinVram
        self._by_name = {layer.name: each for each, layer in self._layers.items()}
        self._by_weight = {
            id(each.weights[key]): (each.module, key)
            for each in self._layers.values()
            for key in CAST_KEYS
            if key in each.weights
        }
        with arranged_as(self.source.tree):
            self._set_footprint(total := patcher.model_size())
        if weights.patcher is not ModelPatcher:
            self.footprint = Footprint(0, total, 0, 0, 0, is_shardable=False, blocks=[0] * len(self.footprint.blocks))

    def _can_move(self, layer: StockLayer) -> bool:
        is_castable = hasattr(layer.module, "comfy_cast_weights") and "weight" in layer.weights
        return self.source.patcher is ModelPatcher and is_castable and not layer.is_resized

    @property
    def _own_bytes(self) -> int:
        return self._patcher.loaded_size()

    def _load(self, moved: Collection[nn.Module], placement: OwnPlacement, was_placed: bool) -> Loads:
        is_limited = placement.kept < 1 and not self.footprint.is_shardable
        budget = placement.kept * self.footprint.movable if is_limited else _NO_LIMIT
        if not was_placed or moved != self._moved or self._hook_patches or budget < self._own_bytes:
            self._unload()
        with self._without(moved):
            self._patcher.partially_load(self._device, max(budget - self._own_bytes, 0.1))
        return []

    def _release(self, wanted: float) -> None:
        if not self._hook_patches and wanted < self._own_bytes:
            with self._without(self._moved):
                if self._patcher.partially_unload(self._patcher.offload_device, wanted) >= wanted:
                    return
        self._unload()

    def _unload(self) -> None:
        self._patcher.unpatch_model()
        self._restore()
        self._set_hooks_of_layers(None)

    @contextmanager
    def _without(self, moved: Collection[nn.Module]) -> Iterator[None]:
        """Hide those layers' weights and their patches from the patcher."""
        hidden = [
            (each._parameters, key, each._parameters[key])
            for each in moved
            for key in CAST_KEYS
            if key in each._parameters
        ]
        patches = self._not_on(moved, self._patches)
        if moved:
            # Stock patches no module that has sublayers with weights. With those hidden, it would seem to have none.
            patches = {name: each for name, each in patches.items() if name.rpartition(".")[0] in self._by_name}
        self._patcher.patches, self._patcher.size = patches, 0
        for table, key, _ in hidden:
            table[key] = None
        try:
            yield
        finally:
            for table, key, tensor in hidden:
                table[key] = tensor

    def _not_on(self, moved: Collection[nn.Module], patches: dict[str, list[Any]]) -> dict[str, list[Any]]:
        theirs = {f"{self._layers[each].name}.{key}" for each in moved for key in CAST_KEYS}
        return {name: each for name, each in patches.items() if name not in theirs}

    def apply_hooks(self, patches: dict[str, list[Any]] | None) -> bool:
        if patches is self._hook_patches:
            return False
        own = self._not_on(self._moved, patches or {})
        for name, _, key in (each.rpartition(".") for each in own):
            # A hook is written into the weight, which may be the file's read-only pages.
            weight = self._by_name[name]._parameters.get(key) if name in self._by_name else None
            if weight is not None and MappedFile.holding(weight):
                weight.data = weight.clone()
        group, hook = comfy.hooks.HookGroup(), comfy.hooks.WeightHook()
        group.add(hook)
        self._patcher.hook_patches = {hook.hook_ref: own}
        with arranged_as(self.source.tree), self._without(self._moved):
            self._patcher.patch_hooks(group if own else None)
        self._set_hooks_of_layers(patches)
        return True

    def _set_hooks_of_layers(self, patches: dict[str, list[Any]] | None) -> None:
        self._hook_patches = patches
        for each in self._movable.values():
            each.set_hooks(patches)

    def as_loaded(self, weight: Tensor) -> Tensor:
        module, key = self._by_weight.get(id(weight), (None, ""))
        return self._movable[module].load()[key] if module in self._moved else weight
