"""For `parallel-dit bench`: the host's time for one block, stock's and ours, on tensors so small that they cost none.

`comfyui.host_time WAY SETUP`. Each step's output has a row for Wan and one for Flux. For the WAY `stock`, a row is its
seconds. For `ours`, whose hooks would slow stock, it is those of one worker and of rank 0 of eight.
A block's time is the difference between a deep model and a shallow one, so that what a step does once is left out.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from safetensors.torch import save_file
from torch.testing._internal.distributed.fake_pg import FakeStore

from ...dist_backend.parallel.transport.process_groups import ProcessGroups
from ...dist_backend.utils import shares
from ...dist_backend.weights.wan_names import own_name
from ..rival import Forward, Setup, serve
from .engine_rank import EngineRank
from .stock import start_comfyui

_DEPTHS = (1, 7)
_RANKS = 8
_STEPS = 15


def _wan(path: Path, blocks: int) -> dict[str, torch.Tensor]:
    """Write a Wan model with eight heads of 16, and return its inputs."""
    model = WanTransformer3DModel(num_attention_heads=_RANKS, attention_head_dim=16, ffn_dim=64, num_layers=blocks)
    weights = {own_name(name): each for name, each in model.state_dict().items()}
    save_file(weights, path, {"config": json.dumps({"transformer": {"num_heads": _RANKS}})})
    return {"x": torch.randn(1, 16, 1, 8, 8), "timestep": torch.tensor([500.0]), "context": torch.randn(1, 1, 4096)}


def _flux(path: Path, blocks: int) -> dict[str, torch.Tensor]:
    """Likewise for Flux, with one head, since its heads have 128 columns. A block here is one double and one single."""
    sizes = {"num_layers": blocks, "num_single_layers": blocks, "num_attention_heads": 1, "joint_attention_dim": 64}
    save_file(FluxTransformer2DModel(**sizes).state_dict(), path)
    return {"x": torch.randn(1, 16, 8, 8), "timestep": torch.tensor([0.5]), "context": torch.randn(1, _RANKS, 64)}


def contenders(way: str, path: Path, inputs: dict[str, Any], link: ProcessGroups) -> list[Callable[[], object]]:
    import comfy.model_management
    import comfy.sd

    patcher = comfy.sd.load_diffusion_model(str(path))
    if way == "ours":
        return [EngineRank(patcher, tuple(inputs.values()), {}, each).step for each in (None, link)]
    comfy.model_management.load_models_gpu([patcher], force_full_load=True)

    def stock() -> object:
        with torch.inference_mode():
            return patcher.model.diffusion_model(*inputs.values(), transformer_options={})

    return [stock]


def prepare(way: str, folder: Path) -> list[list[list[Callable[[], object]]]]:
    """The contenders' step functions, by model and then by depth."""
    # Small tensors would be packed into one exchange. Real ones are not, so these must not be.
    shares._SMALL_BYTES = 0
    # The fake backend's collectives go through all of torch.distributed, and then do nothing.
    link = ProcessGroups("fake", FakeStore(), 0, _RANKS, torch.device("cpu"))
    models = []
    for write in (_wan, _flux):
        paths = {depth: folder / f"host-{way}{write.__name__}-{depth}.safetensors" for depth in _DEPTHS}
        models.append([contenders(way, path, write(path, depth), link) for depth, path in paths.items()])
    return models


def _block_seconds(depths: list[list[Callable[[], object]]]) -> list[float]:
    times: dict[Callable[[], object], list[float]] = {step: [] for steps in depths for step in steps}
    for _ in range(_STEPS):
        for step, listed in times.items():
            started = time.perf_counter()
            step()
            listed.append(time.perf_counter() - started)
    pairs = zip(*([statistics.median(times[step]) for step in steps] for steps in depths), strict=True)
    return [(deep - shallow) / (_DEPTHS[1] - _DEPTHS[0]) for shallow, deep in pairs]


def load(setup: Setup) -> Forward:
    way = sys.argv[1]
    start_comfyui(setup)
    models = prepare(way, Path(setup.path).parent)

    def forward(*unused: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.tensor([_block_seconds(depths) for depths in models])

    return forward


if __name__ == "__main__":
    serve(load)
