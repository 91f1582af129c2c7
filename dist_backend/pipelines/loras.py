"""Merging LoRA files into a pipeline's transformer and text encoders.

diffusers translates the trainers' layouts. Its own merging needs PEFT, which, once installed, every worker would
import with diffusers, at a cost of seconds.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers.utils.state_dict_utils import StateDictType, convert_state_dict_to_peft
from safetensors import SafetensorError
from torch import Tensor, nn

from ..errors import InputError, name_some

_TEXT_ENCODERS = ("text_encoder", "text_encoder_2")


@dataclass(frozen=True)
class Lora:
    path: Path
    # For each layer, the two factors and the number that their product is multiplied by.
    layers: dict[str, tuple[Tensor, Tensor, float]]
    # What is added to parameters as it is, by their names.
    offsets: dict[str, Tensor]


def read(kind: Any, path: Path, strength: float, transformer: str = "transformer") -> dict[str, Lora]:
    """The file's parts, by the name of the model that each is for. `kind` is the pipeline's class."""
    if not hasattr(kind, "lora_state_dict"):
        raise InputError(f"{kind.__name__} takes no LoRAs. Leave out --lora, or choose another model.")
    if not path.is_file() or path.suffix != ".safetensors":
        raise InputError(f"The LoRA {path} is not a safetensors file here. Give the path of one.")
    try:
        options = {"use_safetensors": True, "return_alphas": True, "return_lora_metadata": True}
        weights, *alphas, metadata = kind.lora_state_dict(str(path), **options)
    except (OSError, ValueError, LookupError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read as a LoRA for {kind.__name__} ({error!s:.200}).") from None
    weights |= next(filter(None, alphas), {})
    parts, metadata = {}, metadata or {}
    for name in _TEXT_ENCODERS:
        if own := _without_prefix({key: weights.pop(key) for key in list(weights) if key.startswith(f"{name}.")}, name):
            parts[name] = _part(path, _in_peft_names(own), _without_prefix(metadata, name), strength)
    if weights or not parts:
        settings = _without_prefix(metadata, "transformer")
        parts[transformer] = _part(path, _without_prefix(weights, "transformer"), settings, strength)
    return parts


def _without_prefix(table: dict[str, Any], name: str) -> dict[str, Any]:
    return {key.removeprefix(f"{name}."): each for key, each in table.items()}


def _in_peft_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The layouts are named, since diffusers would guess them from one layer that a LoRA need not have."""
    weights = convert_state_dict_to_peft(weights, StateDictType.DIFFUSERS_OLD)
    return convert_state_dict_to_peft(weights, StateDictType.DIFFUSERS)


def _part(path: Path, weights: dict[str, Tensor], settings: dict[str, Any], strength: float) -> Lora:
    if settings.get("alpha_pattern") or settings.get("use_dora"):
        raise InputError(f"{path} is a DoRA, or has an alpha for each layer in its header. Merge it with PEFT first.")
    layers, offsets = {}, {}
    for layer in [name.removesuffix(".lora_A.weight") for name in weights if name.endswith(".lora_A.weight")]:
        if (up := weights.pop(f"{layer}.lora_B.weight", None)) is None:
            continue
        down = weights.pop(f"{layer}.lora_A.weight")
        alpha = float(weights.pop(f"{layer}.alpha", settings.get("lora_alpha", len(down))))
        scale = strength * alpha / (math.sqrt(len(down)) if settings.get("use_rslora") else len(down))
        layers[layer] = up, down, scale
        if (bias := weights.pop(f"{layer}.lora_B.bias", None)) is not None:
            offsets[f"{layer}.bias"] = bias.float() * scale
    if weights or not layers:
        found = f"tensors that are no part of a plain LoRA: {name_some(list(weights))}" if weights else "no LoRA"
        raise InputError(f"{path} has {found}. Use a LoRA for this model.")
    return Lora(path, layers, offsets)


@torch.no_grad()
def merge(model: nn.Module | None, lora: Lora) -> None:
    parameters = dict(model.named_parameters()) if model else {}

    def add(name: str, change: Tensor) -> None:
        # From 5.0 on, transformers' CLIP has no such level.
        name = name if name in parameters else name.removeprefix("text_model.")
        if name not in parameters or parameters[name].flatten(change.ndim - 1).shape != change.shape:
            raise InputError(f"{lora.path} does not fit this model, at {name}. Use a LoRA that was made for it.")
        weight = parameters[name]
        weight.data = (weight.float() + change.view_as(weight)).to(weight.dtype)

    for layer, (up, down, scale) in lora.layers.items():
        if up.flatten(1).shape[1] != len(down):
            raise InputError(f"{lora.path} has factors of different ranks, at {layer}. Download it again.")
        add(f"{layer}.weight", scale * up.flatten(1).float() @ down.flatten(1).float())
    for name, offset in lora.offsets.items():
        add(name, offset)
