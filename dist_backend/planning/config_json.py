"""A config as versioned JSON, and the defaults that Accelerate's variables give."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from ..errors import InputError, name_some
from ..utils.limits import MAX_WORKERS
from .config import ParallelConfig
from .plan import make_plan

VERSION = 1
_VARIABLES = tuple(f"PARALLELISM_CONFIG_{axis}_SIZE" for axis in ("DP_REPLICATE", "DP_SHARD", "TP", "CP"))


def to_json(config: ParallelConfig) -> str:
    return json.dumps({"version": VERSION, **asdict(config)}, indent=1) + "\n"


def from_json(text: str | bytes) -> ParallelConfig:
    """Read a config. A setting that is left out takes its default."""
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The config is not JSON ({error}). Mend it, or save it again.") from None
    version = data.pop("version", None) if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f'The config has no version that is a whole number. Give it "version": {VERSION}.')
    if version > VERSION:
        raise InputError(f"The config has version {version}, and this Parallel DiT reads up to {VERSION}. Update it.")
    return from_inputs(data)


def from_inputs(inputs: Mapping[str, Any]) -> ParallelConfig:
    # Saved configs and workflows may have this setting. LoRAs are now always merged as ComfyUI merges them.
    inputs = {name: value for name, value in inputs.items() if name != "merge_lora"}
    known = [field.name for field in fields(ParallelConfig)]
    if unknown := [name for name in inputs if name not in known]:
        raise InputError(f"A config has no setting {name_some(unknown)}. Its settings are {', '.join(known)}.")
    return ParallelConfig(**inputs)


def default_config(devices: str = "auto") -> ParallelConfig:
    """The config that applies when the user gives none."""
    given = {name: _size(name) for name in _VARIABLES if os.environ.get(name, "").strip()}
    replicate, shard, tensor, context = (given.get(name, 1) for name in _VARIABLES)
    if not given:
        return ParallelConfig(devices)
    try:
        config = ParallelConfig(
            devices,
            ulysses_degree=given.get(_VARIABLES[-1], 0),
            data_parallel_degree=replicate * shard,
            tensor_parallel_degree=tensor,
            fsdp_degree=shard * context if shard > 1 else 1,
        )
        make_plan(config)
    except InputError as error:
        listed = ", ".join(f"{name}={size}" for name, size in given.items())
        raise InputError(
            f"The degrees come from {listed}, and do not fit. Change or unset those, or give a config. {error}"
        ) from None
    return config


def _size(variable: str) -> int:
    text = os.environ[variable].strip()
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_WORKERS):
        raise InputError(f"{variable} is {text!r:.40}. Set it to a whole number from 1 to {MAX_WORKERS}, or unset it.")
    return int(text)
