"""For `parallel-dit bench`: a ComfyUI process whose model runs on the ComfyUI engine, or has fallen back to stock.

`comfyui.engine WORKERS RESULT SETUP`. With 0 workers it falls back. RESULT is `output`, a figure of the workers, or
`state`: the seconds of a step whose hook holds each of `HELD` in turn.
"""

import asyncio
import statistics
import sys
import threading
import time
from collections.abc import Callable

import numpy as np
import torch

from ...dist_backend.planning.config import ParallelConfig
from ..rival import Forward, Setup, serve
from .stock import start_comfyui

HELD: dict[str, Callable[[], object]] = {
    "nothing": lambda: None,
    "10,000 small tensors": lambda: [torch.ones(8) for _ in range(10_000)],
    "an array of 400 MB": lambda: np.ones(10**8, np.float32),
}
_STEPS = 15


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

    held: list[object] = [None]

    def hook(*call: object) -> None:
        """Any hook takes a model off the family engine, and one that uses a lock off the workers."""
        if not workers and held:
            lock.locked()

    patcher.model.diffusion_model.head.register_forward_pre_hook(hook)
    management.load_models_gpu([patcher], force_full_load=True)

    def forward(latent: torch.Tensor, timestep: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        output = patcher.model.diffusion_model(latent, timestep, text, transformer_options={})
        way = WAYS.describe()
        assert way and way["engine"] == (COMFYUI if workers else STOCK), way
        return output if result == "output" else torch.tensor(max(each[result] for each in POOL.status()["workers"]))

    def time_each(*inputs: torch.Tensor) -> torch.Tensor:
        medians = []
        for make in HELD.values():
            held[0], times = make(), []
            for _ in range(_STEPS):
                started = time.perf_counter()
                patcher.model.diffusion_model(*inputs, transformer_options={})
                times.append(time.perf_counter() - started)
            medians.append(statistics.median(times))
            patcher.router.end_run()
        return torch.tensor(medians)

    return time_each if result == "state" else forward


if __name__ == "__main__":
    serve(load)
