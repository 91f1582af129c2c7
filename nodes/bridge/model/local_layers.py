"""Letting a node call one of the model's layers in ComfyUI's process while the model is loaded in the workers."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import comfy.ops
import torch
from torch import nn

from ...native.gguf_weights import with_patches_apart
from ...native.stock_layer import StockLayer, model_dtype
from ...native.weight_guard import guards_paused
from ..files.mapped_weights import stock_dtype
from .stand_ins import Entry, StandIns

# torch calls this in place of a module, if it is set.
_HOOK = "_compiled_call_impl"


class LocalLayers:
    """For its call, a layer gets the weights that stock would have: on the device, and with their LoRAs."""

    def __init__(self, model: nn.Module, before_call: Callable[[str], Any]) -> None:
        """`before_call` is given the layer's name, and returns the MODEL that is loaded, if one is."""
        self._before_call = weakref.WeakMethod(before_call)  # type: ignore[arg-type]
        self.layers = {name: each for name, each in model.named_modules() if each._parameters and not each._modules}
        # Modules with sublayers, whose own parameters stock keeps in another dtype than the file does.
        self._rounded = [
            each
            for each in model.modules()
            if each is not model
            and each._modules
            and any(model_dtype(each, *own) != own[1].dtype for own in each.named_parameters(recurse=False))
        ]

    def attach(self) -> None:
        for name, layer in self.layers.items():
            vars(layer)[_HOOK] = functools.partial(_call, self._before_call, name, weakref.ref(layer))
        for module in self._rounded:
            vars(module)[_HOOK] = functools.partial(_call_rounded, weakref.ref(module))

    def detach(self) -> None:
        for layer in (*self.layers.values(), *self._rounded):
            vars(layer).pop(_HOOK, None)

    def stand_in(self) -> Entry:
        """Some of ComfyUI's code, such as a fused feed-forward, takes a layer's weights and never calls the layer."""
        stock = comfy.ops.cast_bias_weight

        def cast(layer: Any, *args: Any, **kwargs: Any) -> Any:
            hook: Any = vars(layer).get(_HOOK)
            if getattr(hook, "func", None) is not _call:
                return stock(layer, *args, **kwargs)
            before_call, name, reference = hook.args
            with guards_paused(), _loaded(before_call, name, reference, args):
                return stock(layer, *args, **kwargs)

        return vars(comfy.ops), "cast_bias_weight", cast


def _call(before_call: Any, name: str, reference: Any, *args: Any, **kwargs: Any) -> Any:
    with guards_paused(), _loaded(before_call, name, reference, args):
        return reference()._call_impl(*args, **kwargs)


def _call_rounded(reference: Any, *args: Any, **kwargs: Any) -> Any:
    module = reference()
    with guards_paused():
        own = dict(module.named_parameters(recurse=False))
        rounded = {key: nn.Parameter(each.to(model_dtype(module, key, each)), False) for key, each in own.items()}
    module._parameters.update(rounded)
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        # Without its hook, the model has fallen back meanwhile, and has been loaded with these.
        if _HOOK in vars(module):
            module._parameters.update(own)


def _loaded(before_call: Any, name: str, reference: Any, args: tuple[Any, ...]) -> AbstractContextManager[None]:
    layer, patcher = reference(), (method := before_call()) and method(name)
    if _HOOK not in vars(layer):
        # The model has just fallen back, and is loaded here.
        return nullcontext()
    at_each_use: list[Any] = []
    if patcher:
        name = f"diffusion_model.{name}"
        patches, wrappers = with_patches_apart(layer, patcher.patches, {}, name)
        stock, at_each_use = StockLayer(name, layer, patches, patcher.is_dynamic()), wrappers.get(f"{name}.weight", [])
        loaded = {key: stock.load(key, patcher.load_device) for key in stock.weights}
        compute = next((each.dtype for each in args if torch.is_tensor(each) and each.is_floating_point()), None)
        for key, weight in loaded.items():
            stock.patch_paged(key, weight, compute)
    else:
        loaded = {key: each.to(stock_dtype(each)) for key, each in layer.named_parameters(recurse=False)}
    entries: list[Entry] = [(vars(layer), _HOOK, None), *((layer._parameters, *each) for each in loaded.items())]
    if patcher and patcher.is_dynamic() and hasattr(layer, "comfy_cast_weights"):
        entries.append((vars(layer), "comfy_cast_weights", True))
    if at_each_use:
        entries.append((vars(layer), "weight_function", at_each_use))
    return StandIns(entries).placed(True)
