"""Importing ComfyUI into a worker, with the flags that it has in the client."""

import enum
import functools
import hashlib
import importlib
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...dist_backend.errors import InputError
from ...dist_backend.utils.envs import ADDRESS_VARIABLE, COMFYUI_VARIABLE
from ...dist_backend.worker.imports import show_optional_libraries


def own_settings() -> dict[str, Any]:
    """In ComfyUI's process: what `import_comfyui` takes."""
    from comfy.cli_args import args

    from .mirror.origins import search_path

    flags = {name: _as_plain(value) for name, value in vars(args).items()}
    return {"path": (path := search_path()), "flags": flags, "digest": _digest(path[0])}


def _as_plain(value: Any) -> Any:
    if isinstance(value, list | set | tuple):
        return list(map(_as_plain, value))
    if isinstance(value, enum.Enum):
        return value.value
    return value if isinstance(value, bool | int | float | str | None) else str(value)


@functools.cache
def _digest(comfyui: str) -> str:
    sources = sorted(Path(comfyui, "comfy").rglob("*.py"), key=Path.as_posix)
    return hashlib.sha256(b"".join(each.read_bytes().replace(b"\r\n", b"\n") for each in sources)).hexdigest()


def import_comfyui(device: torch.device, settings: Mapping[str, Any]) -> None:
    path, flags = settings["path"], settings["flags"]
    if machine := os.environ.get(ADDRESS_VARIABLE):
        # A client on the network chooses neither code nor folders.
        path, flags = [_own_checkout(machine, settings["digest"])], {k: v for k, v in flags.items() if _is_switch(k, v)}
    if "comfy.model_base" in sys.modules:
        return
    sys.path[:] = dict.fromkeys([*path, *sys.path])
    show_optional_libraries()
    cli = importlib.import_module("comfy.cli_args")
    for name, value in flags.items():
        usual = getattr(cli.args, name, None)
        setattr(cli.args, name, type(usual)(value) if isinstance(usual, enum.Enum) else value)
    cli.args.fast = set(map(cli.PerformanceFeature, cli.args.fast))
    # Pinning would give each worker a private copy of the weights that they all map.
    cli.args.cpu, cli.args.disable_pinned_memory = device.type == "cpu", True
    logging.disable(logging.WARNING)
    try:
        importlib.import_module("comfy.model_base")
    finally:
        logging.disable(logging.NOTSET)
    # A model asks this before it keeps a cache in pinned memory, and the workers' answers could differ.
    sys.modules["comfy.model_management"].ensure_pin_budget = lambda *args, **kwargs: False  # type: ignore[attr-defined]


def _is_switch(name: str, value: Any) -> bool:
    return name == "fast" or isinstance(value, bool)


def _own_checkout(machine: str, digest: str) -> str:
    if not (comfyui := os.environ.get(COMFYUI_VARIABLE)):
        raise InputError(f"a pool whose machine {machine} has no ComfyUI. Give its worker command --comfyui")
    if _digest(comfyui) != digest:
        raise InputError(f"a pool whose machine {machine} has another version of ComfyUI. Check out the same on both")
    return comfyui
