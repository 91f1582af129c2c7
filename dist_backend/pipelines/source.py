"""The files from which the workers read a model that this process has loaded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..errors import InputError
from ..weights.files import read_part
from ..weights.folder import is_model_folder
from ..weights.reader import read_tensor


def folder_of(module: Any, name: str, scratch: Callable[[], Path]) -> Path:
    """The one that it came from, if its weights are still those. Otherwise they are saved under `scratch`."""
    weights = module.state_dict()
    if any(".lora_" in key for key in weights):
        raise InputError(f"The {name} has a LoRA beside its weights. Call fuse_lora() and unload_lora_weights() first.")
    if getattr(module, "is_quantized", False):
        raise InputError(f"The {name} was quantised by diffusers, which the workers cannot read. Load it unquantised.")
    for path, part in module.named_modules():
        if (
            part._forward_hooks
            or part._forward_pre_hooks
            or getattr(getattr(part, "_diffusers_hook", None), "hooks", None)
        ):
            raise InputError(
                f"The {name} has a hook on {path or 'itself'}, such as one of diffusers' caches, which would not run "
                "on the workers. Remove it."
            )
    origin = module.config.get("_name_or_path")
    for folder in (Path(origin), Path(origin, name)) if origin else ():
        if is_model_folder(folder) and _holds(folder, weights):
            return folder
    if any(weight.is_meta for weight in weights.values()):
        raise InputError(f"The {name}'s weights are neither in memory nor in safetensors files. Use a folder of those.")
    module.save_pretrained(folder := scratch() / name)
    return folder


def _holds(folder: Path, weights: dict[str, torch.Tensor]) -> bool:
    entries = read_part(str(folder), "").entries
    return all(
        weight.is_meta
        or (key in entries and torch.equal(read_tensor(entries[key].data).to(weight.dtype), weight.cpu()))
        for key, weight in weights.items()
    )
