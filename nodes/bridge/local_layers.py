"""Letting a node call one of the model's layers in ComfyUI's process while the model is loaded in the workers."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from .mapped_weights import stock_dtype


class LocalLayers:
    """For its call, a layer gets the weights that stock would have: on the device, and with their LoRAs."""

    def __init__(self, model: nn.Module, before_call: Callable[[str], Any]) -> None:
        """`before_call` is given the layer's name, and returns the MODEL that is loaded, if one is."""
        self._before_call = weakref.WeakMethod(before_call)  # type: ignore[arg-type]
        self.layers = {name: each for name, each in model.named_modules() if each._parameters and not each._modules}

    def attach(self) -> None:
        for name, layer in self.layers.items():
            vars(layer)["_compiled_call_impl"] = functools.partial(_call, self._before_call, name, weakref.ref(layer))

    def detach(self) -> None:
        for layer in self.layers.values():
            vars(layer).pop("_compiled_call_impl", None)


def _call(before_call: Any, name: str, reference: Any, *args: Any, **kwargs: Any) -> Any:
    layer, patcher = reference(), (method := before_call()) and method(name)
    usual = dict(layer._parameters)
    try:
        for key, weight in usual.items():
            if weight is not None and "_compiled_call_impl" in vars(layer):
                layer._parameters[key] = _as_loaded(weight, patcher, layer, key, f"diffusion_model.{name}.{key}")
        return layer._call_impl(*args, **kwargs)
    finally:
        layer._parameters.update(usual)


def _as_loaded(weight: torch.Tensor, patcher: Any, layer: nn.Module, key: str, name: str) -> Any:
    weight = weight.to(patcher.load_device if patcher else weight.device, stock_dtype(weight))
    if patcher and name in patcher.patches:
        layer._parameters[key] = weight  # type: ignore[assignment]
        return ModelPatcher.patch_weight_to_device(patcher, name, patcher.load_device, return_weight=True)
    return weight
