"""What stock ComfyUI makes of one layer's weights on a device. Its two ways of loading give different values.

| Loading                     | A weight is kept in | A LoRA is added in                   | Rounding is seeded by |
|-----------------------------|---------------------|--------------------------------------|-----------------------|
| Static                      | the model's dtype   | fp16 on a GPU, from an fp32 product  | the weight's name     |
| Dynamic VRAM, a paged layer | the model's dtype   | the dtype that the layer computes in | the layer's name      |
| Dynamic VRAM, a small layer | the file's dtype    | fp16 on a GPU, from an fp32 product  | the weight's name     |

Dynamic VRAM uses a paged layer's sum once before it rounds it, and for ever if the layer finds no room on the GPU.
These are the values that it settles on when there is room. A large layer that a node has moved to the GPU itself, as
KJNodes' NAG does, is never paged in. So it keeps its dtype, and gets no LoRA.
"""

import functools
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import comfy.float
import comfy.hooks
import comfy.lora
import comfy.model_management as management
import comfy.ops
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

# Dynamic VRAM pages in only layers of more bytes than this.
SMALL_LAYER_BYTES = 16 * 1024
# The tensors that a layer's own code asks ComfyUI to cast.
CAST_KEYS = ("weight", "bias")


def layers_of(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules whose weights ComfyUI patches. It skips buffers, and the parameters of a module with sublayers."""
    for name, module in model.named_modules(prefix=prefix):
        own = next(module.parameters(recurse=False), None)
        if own is not None and all(next(child.parameters(), None) is None for child in module.children()):
            yield name, module


def is_by_token(layer: Any) -> bool:
    """Whether this linear layer is known to treat each token by itself."""
    if "forward" in vars(layer) or layer._forward_hooks or layer._forward_pre_hooks:
        return False
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return False
    # Without a stored scale, this format scales its input by the largest value of all the tokens.
    if getattr(layer, "quant_format", None) == "nvfp4" and getattr(layer, "input_scale", None) is None:
        return False
    return getattr(type(layer).forward, "__globals__", {}).get("__name__") in ("comfy.ops", "torch.nn.modules.linear")


def model_dtype(module: nn.Module, key: str, tensor: Tensor) -> torch.dtype:
    """The dtype in which ComfyUI built the module's tensor, which a file's may have replaced."""
    declared = None if isinstance(tensor, QuantizedTensor) else getattr(module, f"{key}_comfy_model_dtype", None)
    return declared or tensor.dtype


def dtypes_of(patcher: Any) -> tuple[torch.device, torch.dtype, torch.dtype | None]:
    """The arguments of `likely_compute_dtype`."""
    return patcher.load_device, patcher.model.get_dtype(), patcher.model.manual_cast_dtype


class StockLayer:
    def __init__(self, name: str, module: nn.Module, patches: Mapping[str, list[Any]], is_dynamic: bool) -> None:
        """`name` is the one that the keys of `patches` begin with."""
        self.name, self.module, self._patches, self._is_dynamic = name, module, patches, is_dynamic
        self.weights: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        # Dynamic VRAM patches only the layers that are ComfyUI's own.
        self.takes_patches = not is_dynamic or hasattr(module, "comfy_cast_weights")
        self.is_large = self.takes_patches and management.module_size(module) > SMALL_LAYER_BYTES
        self._is_moved = False
        self.is_resized = any(map(self._is_resized, self.weights))
        is_paged = is_dynamic and self.is_large and not self.is_resized
        self.paged_keys = [key for key in CAST_KEYS if is_paged and key in self.weights]
        self._is_moved = is_paged and "weight" in self.weights and self.weights["weight"].is_cuda

    def patches_on(self, key: str) -> list[Any]:
        return (
            self._patches.get(f"{self.name}.{key}", [])
            if self.takes_patches and not (self._is_moved and key in CAST_KEYS)
            else []
        )

    def dtype(self, key: str) -> torch.dtype:
        weight = self.weights[key]
        is_preloaded = self._is_dynamic and self.takes_patches and (self._is_moved or key not in self.paged_keys)
        return weight.dtype if is_preloaded else model_dtype(self.module, key, weight)

    def seed(self, key: str) -> int:
        return comfy.utils.string_to_seed(self.name if key in self.paged_keys else f"{self.name}.{key}")

    def likely_compute_dtype(self, device: torch.device, of_model: Any, cast_to: torch.dtype | None) -> torch.dtype:
        """The dtype that a paged layer's patches will be added in, for where its first call cannot be waited for.

        The model's weights have the dtype `of_model`. If it computes in another, they are `cast_to` that.
        """
        if isinstance(self.module, comfy.ops.fp8_ops.Linear) and self.weights["weight"].dtype == torch.float8_e4m3fn:
            return management.lora_compute_dtype(device)
        # A layer that the model keeps in fp32, beside others that it does not, is given inputs in fp32.
        return torch.float32 if self.dtype("weight") == torch.float32 != of_model else cast_to or of_model

    def load(self, key: str, device: torch.device) -> Tensor:
        """The weight on the device. One that is paged still lacks its patches: see `patch_paged`."""
        weight = self.weights[key]
        if key in self.paged_keys or not self.takes_patches:
            return weight.to(device, copy=True).to(self.dtype(key))
        usual, self.module._parameters[key] = self.module._parameters[key], weight.to(self.dtype(key))  # type: ignore[assignment]
        try:
            options = {"return_weight": True, "force_cast": self._is_dynamic}
            return self._patcher.patch_weight_to_device(f"{self.name}.{key}", device, **options).to(device)
        finally:
            self.module._parameters[key] = usual

    def patch_paged(self, key: str, loaded: Tensor, compute: torch.dtype | None) -> None:
        """Add a paged weight's patches to what `load` returned, for a layer that computes in that dtype."""
        if key not in self.paged_keys or not (patches := self.patches_on(key)):
            return
        values, seed = loaded.to(compute or loaded.dtype), self.seed(key)
        values = values.dequantize() if isinstance(values, QuantizedTensor) else values
        values = comfy.lora.calculate_weight(patches, values, f"{self.name}.{key}", intermediate_dtype=values.dtype)
        if isinstance(loaded, QuantizedTensor):
            loaded.copy_(loaded.requantize_from_float(values, scale="recalculate", stochastic_rounding=seed))
        else:
            loaded.copy_(comfy.float.stochastic_rounding(values, loaded.dtype, seed=seed))

    def with_hooks(self, key: str, loaded: Tensor, hooks: Mapping[str, list[Any]]) -> Tensor:
        """What `load` returned, with the hook LoRAs among these that are on it. They come with static loading."""
        patcher, name, usual = self._patcher, f"{self.name}.{key}", self.module._parameters[key]
        if name not in hooks:
            return loaded
        convert = getattr(self.module, f"convert_{key}", lambda weight, **options: weight)
        originals = {name: [(self.weights[key], convert), *self.patches_on(key)]}
        # With an entry there, ComfyUI makes no copy to go back to.
        patcher.hook_mode, patcher.hook_backup = comfy.hooks.EnumHookMode.MinVram, {name: None}
        self.module._parameters[key] = loaded.clone()  # type: ignore[assignment]
        try:
            patcher.patch_hook_weight_to_device(None, hooks, name, originals, None)
            return self.module._parameters[key]  # type: ignore[return-value]
        finally:
            self.module._parameters[key] = usual

    def _is_resized(self, key: str) -> bool:
        weight, patches = self.weights[key], self.patches_on(key)
        return bool(patches) and comfy.lora.calculate_shape(patches, weight, key) != weight.shape

    @functools.cached_property
    def _patcher(self) -> Any:
        """One that finds this layer under its name, even while a wrapper has rearranged the model."""
        patcher = ModelPatcher(nn.Module(), torch.device("cpu"), torch.device("cpu"))
        patcher.patches, patcher.model = self._patches, self.module
        for part in reversed(self.name.split(".")):
            patcher.model = SimpleNamespace(**{part: patcher.model})
        return patcher
