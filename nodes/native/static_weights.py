"""The weights of a model that ComfyUI loads statically. Its own `ModelPatcher` patches, places and offloads them."""

import functools
from typing import Any

import comfy.hooks
import torch
from comfy.model_patcher import LowVramPatch, ModelPatcher
from torch import Tensor

from .calls import Weights, arranged_as
from .mapped_file import MappedFile
from .stock_layer import CAST_KEYS, StockLayer, layers_of
from .weights import FETCH, WorkerWeights

_NO_LIMIT = 1e32


class StaticWeights(WorkerWeights):
    def __init__(self, weights: Weights, device: torch.device) -> None:
        super().__init__(weights, device)
        self._hook_patches: dict[str, list[Any]] | None = None
        self._holder.manual_cast_dtype = weights.manual_cast_dtype  # type: ignore[assignment]
        self._patcher = patcher = weights.patcher(self._holder, device, torch.device("cpu"))
        vars(patcher).update(weights.settings)
        patcher.patches, patcher.weight_wrapper_patches = weights.patches, weights.weight_wrappers
        patcher.hook_mode = comfy.hooks.EnumHookMode.MinVram
        with arranged_as(self.source.tree):
            self.total_bytes = patcher.model_size()
            self._layers = dict(layers_of(self._holder))

    @property
    def held_bytes(self) -> int:
        return self._patcher.loaded_size()

    def place(self, budget: float) -> None:
        if not self.is_placed or self._hook_patches or budget < self.held_bytes:
            self.evict()
        more = _NO_LIMIT if budget >= self.total_bytes else max(budget - self.held_bytes, 0.1)
        with arranged_as(self.source.tree):
            self._patcher.partially_load(self._device, more)
        self._patch_offloaded_as_loaded()
        self.is_placed = True

    def release(self, wanted: float) -> None:
        if self._hook_patches or wanted >= self.held_bytes:
            return self.evict()
        with arranged_as(self.source.tree):
            if self._patcher.partially_unload(self._patcher.offload_device, wanted) < wanted:
                return self.evict()
        self._patch_offloaded_as_loaded()

    def evict(self) -> None:
        with arranged_as(self.source.tree):
            self._patcher.unpatch_model()
        super().evict()
        self._hook_patches = None

    def apply_hooks(self, patches: dict[str, list[Any]] | None) -> bool:
        if patches is self._hook_patches:
            return False
        for key in patches or ():
            # A hook is written into the weight, and an offloaded one may be the file's read-only pages.
            name, _, key = key.rpartition(".")
            weight = self._layers[name]._parameters.get(key) if name in self._layers else None
            if weight is not None and MappedFile.holding(weight):
                weight.data = weight.clone()
        group, hook = comfy.hooks.HookGroup(), comfy.hooks.WeightHook()
        group.add(hook)
        self._patcher.hook_patches = {hook.hook_ref: patches or {}}
        with arranged_as(self.source.tree):
            self._patcher.patch_hooks(group if patches else None)
        self._hook_patches = patches
        return True

    def _patch_offloaded_as_loaded(self) -> None:
        """ComfyUI would add an offloaded layer's LoRAs in another dtype than a loaded one's, and not round the sum."""
        if self.source.patcher is not ModelPatcher:
            # Another pack's class has arithmetic of its own.
            return
        for name, layer in self._layers.items():
            if getattr(layer, "comfy_patched_weights", False):
                vars(layer).pop(FETCH, None)
            for functions in (getattr(layer, f"{key}_function", []) for key in CAST_KEYS):
                if any(isinstance(each, LowVramPatch) for each in functions):
                    functions[:] = [each for each in functions if not isinstance(each, LowVramPatch)]
                    vars(layer)[FETCH] = functools.partial(self._fetch, name)

    def _fetch(self, name: str, compute: torch.dtype | None) -> dict[str, Tensor]:
        layer = StockLayer(name, self._layers[name], self.source.patches, is_dynamic=False)
        return {key: layer.load(key, self._device) for key in CAST_KEYS if layer.patches_on(key)}
