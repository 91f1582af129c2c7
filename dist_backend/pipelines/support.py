"""Whether the workers can run one of a pipeline's models. One that they cannot stays in this process."""

import inspect
import json
import logging
from typing import Any

import torch
from diffusers import AutoencoderKL, AutoencoderKLWan

from ..errors import InputError
from ..models import autoencoders
from ..models.families import build_on_meta, in_original_layout
from ..weights.header import Header, Stored, Weight

log = logging.getLogger("parallel_dit")

# A VAE's settings that leave no trace in its weights' shapes.
_FIXED = {"act_fn": "silu", "norm_num_groups": 32}
# Attributes that change no result, or that belong to the code which stays in this process.
_HARMLESS = (
    "training",
    "gradient_checkpointing",
    "_attention_backend",
    "_parallel_config",
    "_gradient_checkpointing_func",
)
_PLAIN = (bool, int, float, str, tuple, list, type(None))


def runs_on_workers(model: Any, name: str, warn: bool = True) -> bool:
    """`name` is the model's attribute in the pipeline. Its weights' values are not read."""
    entries = {key: Weight.plain(Stored(each.dtype, tuple(each.shape))) for key, each in model.state_dict().items()}
    header = Header(f"The {name}", "", entries, {"config": json.dumps({"folder": dict(model.config)}, default=str)})
    try:
        _check_vae(model, header) if name == "vae" else build_on_meta(in_original_layout(header))
        if change := _first_change(model, name == "vae"):
            raise header.error(f"has {change}, which the workers would not use.")
    except InputError as error:
        if warn:
            cause = str(error).partition(". ")[0].rstrip(".")
            log.warning("Parallel DiT: %s. It runs as plain diffusers, on one device.", cause)
        return False
    return True


def _first_change(model: Any, is_vae: bool) -> str | None:
    """How the modules differ from those that the model's config makes, which are what the workers follow."""
    with torch.device("meta"):
        usual = dict(type(model).from_config(model.config).named_modules())
    for path, module in model.named_modules():
        if type(module) is not type(other := usual.get(path)):
            return f"another module at {path}"
        # A VAE's own settings and methods, such as its tiling, stay in use.
        for name, value in vars(module).items() if path or not is_vae else ():
            if name not in _HARMLESS and _differs(value, getattr(other, name, None), name):
                return f"another {'attention ' * (name == 'processor')}{name} at {path or 'its top'}"
    return None


def _differs(value: Any, usual: Any, name: str) -> bool:
    if name == "processor":
        settings = [
            {key: each for key, each in vars(one).items() if key not in _HARMLESS} for one in (value, usual) if one
        ]
        return type(value) is not type(usual) or settings[:1] != settings[1:]
    if callable(value):
        # A replaced method. accelerate's, for offloading, only wraps the class's own.
        return inspect.ismethod(usual) and getattr(inspect.unwrap(value), "__func__", None) is not usual.__func__
    return isinstance(usual, _PLAIN) and usual is not None and name[0] != "_" and value != usual


def _check_vae(vae: Any, header: Header) -> None:
    if type(vae) not in (AutoencoderKL, AutoencoderKLWan):
        raise header.error(f"is a {type(vae).__name__}, which the workers cannot run.")
    for name, value in _FIXED.items():
        if vae.config.get(name, value) != value:
            raise header.error(f"has {name} = {vae.config[name]}, and the workers run only {value}.")
    autoencoders.build_on_meta(header)
