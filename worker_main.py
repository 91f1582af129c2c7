"""What a worker process runs: the backend's worker, with the adapters of the hosts whose models it can be given."""

import os
from typing import TYPE_CHECKING

from .dist_backend.errors import InputError
from .dist_backend.utils.envs import ADDRESS_VARIABLE
from .dist_backend.worker import main as worker

if TYPE_CHECKING:
    import torch

    from .dist_backend.protocol.messages import OpenEngine
    from .dist_backend.worker.engines import Engine


def open_engine(device: "torch.device", message: "OpenEngine") -> "Engine":
    """Each adapter is imported at its first use, since that imports its host."""
    if message.adapter == "diffusers":
        from .dist_backend.pipelines.engine import DiffusersEngine

        return DiffusersEngine(device, message.file)
    if message.adapter == "comfyui mirror" and ADDRESS_VARIABLE in os.environ:
        # A mirror unpickles what it is sent, so it takes requests only from the process that started this one.
        raise InputError("A worker that is reached over the network takes only plain data.")
    from .nodes.native.host import import_comfyui

    import_comfyui(device, message.settings)
    from .nodes.native.engine import ComfyEngine
    from .nodes.native.file_engines import ModelEngine, VaeEngine

    if message.adapter == "comfyui mirror":
        return ComfyEngine(device)
    return {"comfyui model": ModelEngine, "comfyui vae": VaeEngine}[message.adapter](device, message.file)


def main(rank: int) -> None:
    worker.main(rank, open_engine)
