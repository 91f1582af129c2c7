"""How a worker is to build a model that this process has: its class, its config, and what a program has changed."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError
from .plain_data import is_diffusers_own, model_class, without_weights

# Attributes that change no result, or that belong to the code which stays in this process.
_HARMLESS = ("gradient_checkpointing", "_attention_backend", "_parallel_config", "_gradient_checkpointing_func")
_PLAIN = (bool, int, float, str, tuple, list, type(None))


def recipe_of(model: Any) -> dict[str, Any]:
    """Raises `UnsupportedError` if the workers' model would not be this one. Its text follows the model's name."""
    kind = type(model)
    if not is_diffusers_own(kind) or model_class(kind.__name__) is not kind:
        raise UnsupportedError(f"is a {kind.__name__}, which is none of diffusers' own classes")
    if getattr(model, "is_quantized", False):
        raise UnsupportedError("was quantised by diffusers")
    if any(".lora_" in key for key in model.state_dict()):
        raise UnsupportedError("has a LoRA beside its weights. Call fuse_lora() and unload_lora_weights() first")
    with without_weights():
        usual = dict(kind.from_config(model.config).eval().named_modules())
    attributes = {path: _changes(path, module, usual.get(path)) for path, module in model.named_modules()}
    if missing := usual.keys() - attributes.keys():
        raise UnsupportedError(f"lacks the module {min(missing)}")
    return {
        "class": kind.__name__,
        "config": {name: value for name, value in model.config.items() if name[0] != "_"},
        "attributes": {path: each for path, each in attributes.items() if each},
        "dtypes": {name: each.dtype for name, each in (*model.named_buffers(), *model.state_dict().items())},
    }


def settings_of(model: nn.Module) -> dict[str, Any]:
    """The top module's plain attributes, such as a VAE's tiling, which may change from one call to the next."""
    return {name: value for name, value in vars(model).items() if name[0] != "_" and type(value) in _PLAIN}


def _changes(path: str, module: nn.Module, usual: nn.Module | None) -> dict[str, Any]:
    place = path or "its top"
    if usual is None or type(module) is not type(usual):
        raise UnsupportedError(f"has another module at {place}")
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or getattr(vars(module).get("_diffusers_hook"), "hooks", None)
    ):
        raise UnsupportedError(f"has a hook on {place}, such as one of diffusers' caches")
    shapes = [{name: each.shape for name, each in one.named_parameters(recurse=False)} for one in (module, usual)]
    if shapes[0] != shapes[1]:
        raise UnsupportedError(f"has weights of other shapes than its config gives, at {place}")
    changes = {}
    unsaved = {name: module._buffers[name] for name in module._non_persistent_buffers_set}
    for name, value in (vars(module) | unsaved).items():
        other = getattr(usual, name, None)
        if name in _HARMLESS or (name[0] == "_" and name not in unsaved and not callable(value)):
            continue
        if _is_other_code(name, value, other):
            raise UnsupportedError(f"has another {'attention ' * (name == 'processor')}{name} at {place}")
        if _is_other_data(value, other):
            changes[name] = value.cpu() if isinstance(value, Tensor) else value
    return changes


def _is_other_code(name: str, value: Any, usual: Any) -> bool:
    if name == "processor":
        settings = [
            {key: each for key, each in vars(one).items() if key not in _HARMLESS} for one in (value, usual) if one
        ]
        return type(value) is not type(usual) or settings[:1] != settings[1:]
    # A replaced method. accelerate's, for offloading, only wraps the class's own.
    is_method = callable(value) and inspect.ismethod(usual)
    return is_method and getattr(inspect.unwrap(value), "__func__", None) is not usual.__func__


def _is_other_data(value: Any, usual: Any) -> bool:
    if isinstance(value, Tensor):
        is_alike = isinstance(usual, Tensor) and (usual.shape, usual.dtype) == (value.shape, value.dtype)
        return not (is_alike and (value.is_meta or torch.equal(value.cpu(), usual)))
    if type(value) in (list, tuple) and type(usual) in (list, tuple) and len(value) == len(usual):
        return any(map(_is_other_data, value, usual))
    return type(value) in _PLAIN and (type(usual) not in _PLAIN or value != usual)
