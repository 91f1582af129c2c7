"""For `parallel-dit bench`: how long a ComfyUI process waits for a model to load, and for a LoRA to change.

`comfyui.loading WORKERS SHARDS SETUP`. With 0 workers it uses the stock loader.
"""

import asyncio
import gc
import sys
import time
from typing import Any

import torch

from ...dist_backend.planning.config import ParallelConfig
from ..rival import Forward, Setup, serve
from .stock import start_comfyui

_RANK = 16


def load(setup: Setup) -> Forward:
    workers, shards = map(int, sys.argv[1:3])
    start_comfyui(setup)
    import comfy.model_management as management
    import comfy.sd
    import server

    # The bridge asks the server which prompt is running.
    server.PromptServer(asyncio.new_event_loop())

    def open_model(path: str) -> Any:
        if not workers:
            return comfy.sd.load_diffusion_model(path)
        from ...nodes.bridge.model.loading import load_model

        devices = "cpu" if setup.device == "cpu" else f"0-{workers - 1}"
        return load_model(path, ParallelConfig(devices, workers, fsdp_degree=shards))

    def step(patcher: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        management.load_models_gpu([patcher], force_full_load=True)
        patcher.model.diffusion_model(*inputs, transformer_options={}).cpu()

    def extra_seconds(started: float, patcher: Any, inputs: tuple[torch.Tensor, ...]) -> float:
        """From `started` to the end of a step, less what a step takes anyway."""
        step(patcher, inputs)
        first = time.perf_counter()
        step(patcher, inputs)
        return (first - started) - (time.perf_counter() - first)

    lora = setup.workload.lora(_RANK)
    small: list[Any] = []

    def forward(*inputs: torch.Tensor) -> torch.Tensor:
        if not small:
            # The first time only starts the workers and imports what loading needs.
            small.append(open_model(setup.path.replace("weights.safetensors", "small.safetensors")))
            step(small[0], inputs)
            return torch.zeros(2)
        started = time.perf_counter()
        model = open_model(setup.path)
        loading = extra_seconds(started, model, inputs)
        step(patched := comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0)[0], inputs)
        started = time.perf_counter()
        patched = comfy.sd.load_lora_for_models(model, None, lora, 0.5, 0)[0]
        changing = extra_seconds(started, patched, inputs)
        del model, patched
        gc.collect()
        # So that freeing this round's weights is not timed in the next.
        step(small[0], inputs)
        return torch.tensor([loading, changing])

    return forward


if __name__ == "__main__":
    serve(load)
