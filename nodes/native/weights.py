"""A worker's copy of a model's weights, which ComfyUI's own `ModelPatcher` patches, places and offloads."""

from typing import Any

import comfy.hooks
import torch
from torch import Tensor, nn

from .calls import Weights, arranged_as

_NO_LIMIT = 1e32


class WorkerWeights:
    def __init__(self, weights: Weights, device: torch.device) -> None:
        self.source, self._device = weights, device
        self._hook_patches: dict[str, list[Any]] | None = None
        holder = nn.Module()
        holder.diffusion_model, holder.others = weights.model, nn.ModuleList(weights.others)
        holder.manual_cast_dtype = weights.manual_cast_dtype  # type: ignore[assignment]
        self._patcher = patcher = weights.patcher(holder, device, torch.device("cpu"))
        vars(patcher).update(weights.settings)
        patcher.patches, patcher.weight_wrapper_patches = weights.patches, weights.weight_wrappers
        patcher.hook_mode = comfy.hooks.EnumHookMode.MinVram
        tables: list[dict[str, Any]] = [
            table for module, _ in weights.tree for table in (module._parameters, module._buffers)
        ]
        # Putting these back frees the device with no copy to the host, where they are the file's own pages.
        self._unloaded = [(table, name, each, _data(each)) for table in tables for name, each in table.items()]
        self._owned = {*map(id, tables), *(id(each) for _, _, each, _ in self._unloaded if each is not None)}
        with arranged_as(self.source.tree):
            self.total_bytes = patcher.model_size()
        self.is_placed = False

    @property
    def held_bytes(self) -> int:
        return self._patcher.loaded_size()

    def owns(self, value: object) -> bool:
        """Whether loading changes this object, so that the model must be unloaded before anything else does."""
        return id(value) in self._owned

    def place(self, budget: float) -> None:
        """Put as much on the device as `budget` bytes hold. ComfyUI fetches the rest as each layer runs."""
        if not self.is_placed or self._hook_patches or budget < self.held_bytes:
            self.evict()
        more = _NO_LIMIT if budget >= self.total_bytes else max(budget - self.held_bytes, 0.1)
        with arranged_as(self.source.tree):
            self._patcher.partially_load(self._device, more)
        self.is_placed = True

    def release(self, wanted: float) -> None:
        """Take at least that many bytes off the device. `place` brings back only those."""
        if self._hook_patches or wanted >= self.held_bytes:
            return self.evict()
        with arranged_as(self.source.tree):
            if self._patcher.partially_unload(self._patcher.offload_device, wanted) < wanted:
                self.evict()

    def evict(self) -> None:
        with arranged_as(self.source.tree):
            self._patcher.unpatch_model()
        for table, name, tensor, data in self._unloaded:
            table[name] = tensor
            if data is not None:
                tensor.data = data
        for module, _ in self.source.tree:
            if hasattr(module, "prev_comfy_cast_weights"):
                module.comfy_cast_weights = vars(module).pop("prev_comfy_cast_weights")
        self.is_placed, self._hook_patches = False, None

    def apply_hooks(self, patches: dict[str, list[Any]] | None) -> bool:
        """Returns whether any weight has changed."""
        if patches is self._hook_patches:
            return False
        group, hook = comfy.hooks.HookGroup(), comfy.hooks.WeightHook()
        group.add(hook)
        self._patcher.hook_patches = {hook.hook_ref: patches or {}}
        with arranged_as(self.source.tree):
            self._patcher.patch_hooks(group if patches else None)
        self._hook_patches = patches
        return True


def _data(tensor: Any) -> Tensor | None:
    """A quantised tensor is replaced when it moves, and any other has its data replaced."""
    return None if tensor is None or hasattr(tensor, "__tensor_flatten__") else tensor.data
