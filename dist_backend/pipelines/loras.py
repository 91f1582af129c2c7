"""Merging LoRA files into a pipeline's transformer.

diffusers translates the trainers' layouts. Its own merging needs PEFT, which, once installed, every worker would
import with diffusers, at a cost of seconds.
"""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from ..errors import InputError, name_some

log = logging.getLogger("parallel_dit")
_PREFIX = "transformer."


@dataclass(frozen=True)
class Lora:
    path: Path
    # For each layer, the two factors and the number that their product is multiplied by.
    layers: dict[str, tuple[Tensor, Tensor, float]]
    # What is added to parameters as it is, by their names.
    offsets: dict[str, Tensor]


def read(kind: Any, path: Path, strength: float) -> Lora:
    """`kind` is the pipeline's class."""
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
    if others := [name for name in weights if name.startswith("text_encoder")]:
        log.warning("%s also has %d tensors for a text encoder, which are left out.", path.name, len(others))
    weights = {name.removeprefix(_PREFIX): each for name, each in weights.items() if name not in others}
    settings = {name.removeprefix(_PREFIX): each for name, each in (metadata or {}).items()}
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
        raise InputError(f"{path} has {found}. Use a LoRA for this model's transformer.")
    return Lora(path, layers, offsets)


@torch.no_grad()
def merge(model: nn.Module, lora: Lora) -> None:
    parameters = dict(model.named_parameters())

    def add(name: str, change: Tensor) -> None:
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
