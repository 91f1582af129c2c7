"""Whether the family engine computes a model as the installed ComfyUI does."""

from collections.abc import Collection
from typing import Any

import comfy.supported_models
import numpy
import torch

from .configs import FAMILY_OF_CLASS, KNOWN_CONFIGS, KnownConfig
from .verdicts import forward_disagreements

# How far to follow the attributes of an object that a module holds.
_DEPTH = 4


def disagreement(model_config: Any, meta_weights: dict[str, torch.Tensor]) -> str | None:
    """Why the family engine may not compute this model as ComfyUI does, as a noun phrase, or None if it does.

    The first call for a family on a new ComfyUI takes some seconds, and can be cancelled.
    """
    kind = type(model_config)
    # Another pack's subclass may have the same name.
    if kind.__name__ not in FAMILY_OF_CLASS or kind.__module__ != comfy.supported_models.__name__:
        return f"a model of the class {kind.__name__}, which has no family"
    family = FAMILY_OF_CLASS[kind.__name__]
    if feature := _missing_feature(KNOWN_CONFIGS[family], model_config, meta_weights):
        return f"a variant of {family} with {feature}"
    return forward_disagreements([family])[family]


def _missing_feature(known: KnownConfig, model_config: Any, meta_weights: dict[str, torch.Tensor]) -> str | None:
    for part, feature in known.lacks.items():
        if any(part in name for name in meta_weights):
            return feature
    config = {key: value for key, value in model_config.unet_config.items() if key != "dtype"}
    for key, assumed in known.assumes.items():
        if key in known.needs and key not in config:
            return f"no {key} in its config"
        if _plain(config.get(key, assumed)) != _plain(assumed):
            return f"{key} = {config[key]!r:.40}"
    unknown = [key for key in config if key not in known.assumes and key not in known.follows.split()]
    if not unknown:
        return None

    # Headers carry many settings that ComfyUI ignores. One that it reads changes the model that it builds.
    def built_with(keys: list[str]) -> Any:
        chosen = {key: value for key, value in config.items() if key in keys or key not in unknown}
        return _outline(type(model_config)(chosen), meta_weights)

    without = built_with([])
    if without is not None and built_with(unknown) == without:
        return None
    key = next((key for key in unknown[:-1] if built_with([key]) != without), unknown[-1])
    return f"{key} = {config[key]!r:.40}"


def _outline(model_config: Any, meta_weights: dict[str, torch.Tensor]) -> Any:
    """The classes and attributes of the modules that ComfyUI builds from a config, or None if it cannot build them."""
    try:
        model_config.set_inference_dtype(torch.float32, None)
        model = model_config.get_model(dict(meta_weights), "", device=torch.device("meta")).diffusion_model
    except Exception:
        return None
    # What the file will overwrite has no values yet.
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    return [
        (name, type(module), _plain({key: each for key, each in vars(module).items() if "_hooks" not in key}, saved))
        for name, module in model.named_modules()
    ]


def _plain(value: Any, saved: Collection[int] = (), depth: int = _DEPTH) -> Any:
    """`value` in a form that compares equal to that of an equivalent value, such as a tuple's to a list's."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, None if value.is_meta or id(value) in saved else value.tolist()
    if isinstance(value, numpy.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _plain(each, saved, depth) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, saved, depth) for each in value]
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    if hasattr(value, "__dict__"):
        is_followed = depth and not isinstance(value, torch.nn.Module)
        return type(value), _plain(vars(value), saved, depth - 1) if is_followed else None
    return value
