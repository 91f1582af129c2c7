"""For `parallel-dit bench`: a ComfyUI process that calls one of our MODELs.

`comfyui.engine WAY WORKERS RESULT SETUP`. WAY is `plain`, `lora`, `patched` (with a hook), or `fallback`.
WORKERS is a number under Ulysses, or `auto` for two and the planner. RESULT is `output`, a figure
of the workers, or one of `MEASURES`.
"""

import asyncio
import functools
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...dist_backend.planning.config import ParallelConfig
from ..rival import Forward, Setup, serve
from ..watch import anonymous_size, watching
from ..workloads import Workload
from .stock import start_comfyui

HELD: dict[str, Callable[[], object]] = {
    "nothing": lambda: None,
    "10,000 small tensors": lambda: [torch.ones(8) for _ in range(10_000)],
    "an array of 400 MB": lambda: np.ones(10**8, np.float32),
}
# Beside the model's file, a file of this name has a tiny model.
SMALL_FILE = "small.safetensors"
LORA_RANK = 64
_STEPS = 15


class Model:
    def __init__(self, path: str, way: str, config: ParallelConfig, workload: Workload) -> None:
        import comfy.model_management as management
        import comfy.sd

        from ...nodes.bridge.model.loading import load_model

        self._way, self.patcher, self.held = way, load_model(path, config), [None]
        self.forward: Any = self.patcher.model.diffusion_model
        held, lock = self.held, threading.Lock()

        def hook(*call: object) -> None:
            """One that uses a lock takes the model off the workers."""
            if way == "fallback" and held:
                lock.locked()

        if way in ("patched", "fallback"):
            self.forward.head.register_forward_pre_hook(hook)
        if way == "lora":
            self.patcher = comfy.sd.load_lora_for_models(self.patcher, None, workload.lora(LORA_RANK), 1.0, 0)[0]
        management.load_models_gpu([self.patcher], force_full_load=True)

    def step(self, *inputs: torch.Tensor) -> torch.Tensor:
        from ...nodes.bridge.ways import STOCK, WAYS

        # By that key, which every sampling sets, the bridge knows the options among a call's arguments.
        output, way = self.forward(*inputs, transformer_options={"prefetch_dynamic_vbars": False}), WAYS.describe()
        assert way and (way["engine"] == STOCK) == (self._way == "fallback"), way
        return output


def _workers() -> list[dict[str, Any]]:
    from ...nodes.bridge.remote import POOL

    return POOL.status()["workers"]


def _seconds(step: Callable[..., object], *inputs: Any, **options: Any) -> float:
    started = time.perf_counter()
    step(*inputs, **options)
    return time.perf_counter() - started


def _with_state(setup: Setup, load: Callable[[str], Model]) -> Forward:
    """The seconds of a step whose hook holds each of `HELD` in turn."""
    model = load(setup.path)

    def measure(*inputs: torch.Tensor) -> torch.Tensor:
        medians = []
        for make in HELD.values():
            model.held[0] = make()  # type: ignore[call-overload]
            medians.append(statistics.median(_seconds(model.step, *inputs) for _ in range(_STEPS)))
            model.patcher.router.end_run()
        return torch.tensor(medians)

    return measure


def _fixed_cost(setup: Setup, load: Callable[[str], Model]) -> Forward:
    """The seconds of stock's step, of ours, and of the part of ours that is outside the workers' call."""
    import comfy.model_management as management
    import comfy.sd

    stock, model = comfy.sd.load_diffusion_model(setup.path), load(setup.path)
    management.load_models_gpu([stock, model.patcher], force_full_load=True)

    def one_of_each(inputs: Any) -> list[float]:
        here, ours = (
            _seconds(stock.model.diffusion_model, *inputs, transformer_options={}),
            _seconds(model.step, *inputs),
        )
        return [here, ours, ours - max(each["compute_seconds"] + each["wait_seconds"] for each in _workers())]

    return lambda *inputs: torch.tensor([one_of_each(inputs) for _ in range(_STEPS)]).median(0).values


def _growth(setup: Setup, load: Callable[[str], Model]) -> Forward:
    """The most bytes by which a worker grows as it loads the model and makes two steps, beyond the file's pages."""

    @functools.cache
    def measure(*inputs: torch.Tensor) -> torch.Tensor:
        (small := load(str(Path(setup.path).with_name(SMALL_FILE)))).step(*inputs)
        small.patcher.router.end_run()
        pids, model = [each["pid"] for each in _workers()], load(setup.path)
        before = list(map(anonymous_size, pids))
        with watching(pids, anonymous_size) as peaks:
            model.step(*inputs), model.step(*inputs)
        return torch.tensor(max(peak - each for peak, each in zip(peaks, before, strict=True)))

    return measure


MEASURES = {"state": _with_state, "fixed_cost": _fixed_cost, "sharded_growth": _growth}


def load(setup: Setup) -> Forward:
    way, workers, result = sys.argv[1:4]
    start_comfyui(setup)
    import server

    # The bridge asks the server which prompt is running.
    server.PromptServer(asyncio.new_event_loop())
    first, count = torch.device(setup.device).index or 0, 2 if workers == "auto" else int(workers)
    devices = "cpu" if setup.device == "cpu" else ",".join(str(first + each) for each in range(count))
    shards = count if result == "sharded_growth" else 1
    config = ParallelConfig(devices, 0 if workers == "auto" else count, fsdp_degree=shards)
    if result in MEASURES:
        return MEASURES[result](setup, lambda path: Model(path, way, config, setup.workload))
    model = Model(setup.path, way, config, setup.workload)

    def forward(*inputs: torch.Tensor) -> torch.Tensor:
        output = model.step(*inputs)
        return output if result == "output" else torch.tensor(max(each[result] for each in _workers()))

    return forward


if __name__ == "__main__":
    serve(load)
