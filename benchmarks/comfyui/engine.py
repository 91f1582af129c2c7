"""For `parallel-dit bench`: a ComfyUI process whose model runs on the ComfyUI engine, or has fallen back to stock.

`comfyui.engine WORKERS RESULT SETUP`. With 0 workers it falls back. RESULT is `output`, or a figure of the workers.
"""

import asyncio
import sys
import threading

import torch

from ...dist_backend.planning.config import ParallelConfig
from ..rival import Forward, Setup, serve
from .stock import start_comfyui


def load(setup: Setup) -> Forward:
    workers, result = int(sys.argv[1]), sys.argv[2]
    start_comfyui(setup)
    import comfy.model_management as management
    import server

    from ...nodes.bridge.model import load_model
    from ...nodes.bridge.remote import POOL
    from ...nodes.bridge.ways import COMFYUI, STOCK, WAYS

    # The bridge asks the server which prompt is running.
    server.PromptServer(asyncio.new_event_loop())
    first = torch.device(setup.device).index or 0
    devices = "cpu" if setup.device == "cpu" else ",".join(str(first + each) for each in range(max(workers, 1)))
    patcher, lock = load_model(setup.path, ParallelConfig(devices, max(workers, 1))), threading.Lock()

    def hook(*call: object) -> None:
        """Any hook takes a model off the family engine, and one that uses a lock off the workers."""
        if not workers:
            lock.locked()

    patcher.model.diffusion_model.head.register_forward_pre_hook(hook)
    management.load_models_gpu([patcher], force_full_load=True)

    def forward(latent: torch.Tensor, timestep: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        output = patcher.model.diffusion_model(latent, timestep, text, transformer_options={})
        way = WAYS.describe()
        assert way and way["engine"] == (COMFYUI if workers else STOCK), way
        return output if result == "output" else torch.tensor(max(each[result] for each in POOL.status()["workers"]))

    return forward


if __name__ == "__main__":
    serve(load)
