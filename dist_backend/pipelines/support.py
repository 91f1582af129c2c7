"""Whether the workers can run one of a pipeline's models. One that they cannot stays in this process."""

import json
import logging
from typing import Any

from diffusers import AutoencoderKL, AutoencoderKLWan

from ..errors import InputError
from ..models import autoencoders
from ..models.families import build_on_meta, in_original_layout
from ..weights.header import Header, Stored, Weight

log = logging.getLogger("parallel_dit")

# A VAE's settings that leave no trace in its weights' shapes.
_FIXED = {"act_fn": "silu", "norm_num_groups": 32}


def runs_on_workers(model: Any, name: str, warn: bool = True) -> bool:
    """`name` is the model's attribute in the pipeline. Only its config and its weights' shapes are read."""
    entries = {key: Weight.plain(Stored(each.dtype, tuple(each.shape))) for key, each in model.state_dict().items()}
    header = Header(f"The {name}", "", entries, {"config": json.dumps({"folder": dict(model.config)}, default=str)})
    try:
        _check_vae(model, header) if name == "vae" else build_on_meta(in_original_layout(header))
    except InputError as error:
        if warn:
            cause = str(error).partition(". ")[0].rstrip(".")
            log.warning("Parallel DiT: %s. It runs as plain diffusers, on one device.", cause)
        return False
    return True


def _check_vae(vae: Any, header: Header) -> None:
    if type(vae) not in (AutoencoderKL, AutoencoderKLWan):
        raise header.error(f"is a {type(vae).__name__}, which the workers cannot run.")
    for name, value in _FIXED.items():
        if vae.config.get(name, value) != value:
            raise header.error(f"has {name} = {vae.config[name]}, and the workers run only {value}.")
    autoencoders.build_on_meta(header)
