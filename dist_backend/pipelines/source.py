"""The files from which the workers read a model that this process has loaded."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from ..errors import InputError, name_some
from ..planning.config import CACHE_VARIABLE
from ..pool import ModelSpec
from ..weights.files import read_part
from ..weights.folder import is_model_folder
from ..weights.reader import read_tensor

log = logging.getLogger("parallel_dit")


def require_unpatched(module: Any, name: str) -> None:
    if any(".lora_" in key for key in module.state_dict()):
        raise InputError(f"The {name} has a LoRA beside its weights. Call fuse_lora() and unload_lora_weights() first.")
    if getattr(module, "is_quantized", False):
        raise InputError(f"The {name} was quantised by diffusers, which the workers cannot read. Load it unquantised.")
    for path, part in module.named_modules():
        diffusers_hooks = getattr(getattr(part, "_diffusers_hook", None), "hooks", None)
        if part._forward_hooks or part._forward_pre_hooks or diffusers_hooks:
            raise InputError(
                f"The {name} has a hook on {path or 'itself'}, such as one of diffusers' caches, which would not run "
                "on the workers. Remove it."
            )


def spec_of(module: Any, name: str, scratch: Callable[[], Path]) -> ModelSpec:
    folder = _folder_of(module, name, scratch)
    if spare := sorted(read_part(str(folder), "").entries.keys() - module.state_dict().keys()):
        log.warning("Parallel DiT: the %s has tensors that its model does not use: %s", name, name_some(spare))
    if name == "vae":
        return replace(ModelSpec.of_vae(folder, module.dtype), spare=spare)
    return ModelSpec.of(folder, module.dtype, spare=spare)


def _folder_of(module: Any, name: str, scratch: Callable[[], Path]) -> Path:
    """The folder that the module came from, if its weights are unchanged. Otherwise they are saved under `scratch`."""
    weights, origin = module.state_dict(), module.config.get("_name_or_path")
    for folder in (Path(origin), Path(origin, name)) if origin else ():
        if is_model_folder(folder) and _holds(folder, weights):
            return folder
    if any(weight.is_meta for weight in weights.values()):
        raise InputError(f"The {name}'s weights are neither in memory nor in safetensors files. Use a folder of those.")
    try:
        module.save_pretrained(folder := scratch() / name)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"The {name}'s changed weights cannot be saved for the workers ({error}). "
            f"Free space in the cache folder, or set {CACHE_VARIABLE} to another."
        ) from None
    return folder


def _holds(folder: Path, weights: dict[str, torch.Tensor]) -> bool:
    entries = read_part(str(folder), "").entries
    return all(
        weight.is_meta
        or (key in entries and torch.equal(read_tensor(entries[key].data).to(weight.dtype), weight.cpu()))
        for key, weight in weights.items()
    )
