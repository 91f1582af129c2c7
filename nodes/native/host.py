"""Importing ComfyUI into a worker, with the flags that it has in the process that started the worker."""

import importlib
import logging
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ...dist_backend.worker.imports import show_optional_libraries


def open_engine(device: torch.device, path: Sequence[str], flags: torch.Tensor) -> Any:
    if "comfy.model_base" not in sys.modules:
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        show_optional_libraries()
        args = importlib.import_module("comfy.cli_args").args
        vars(args).update(pickle.loads(flags.numpy().tobytes()))
        # Pinning would give each worker a private copy of the weights that they all map.
        args.cpu, args.disable_pinned_memory = device.type == "cpu", True
        logging.disable(logging.WARNING)
        try:
            importlib.import_module("comfy.model_base")
        finally:
            logging.disable(logging.NOTSET)
    from .engine import ComfyEngine

    return ComfyEngine(device)
