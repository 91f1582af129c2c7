"""For `parallel-dit bench`: whole `KSampler` prompts in a real server on loopback.

`comfyui.prompts WORKERS [watched|baseline] SETUP`. With 0 workers it uses the stock loader. With `watched`, the
status is requested ten times as often as the sidebar asks. With `baseline`, it runs another checkout of the pack.
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from ..checkout import find_comfyui
from ..rival import ABSENT, Forward, Setup, serve
from .server import BASELINE, Server
from .stock import comfyui_flags

_STEPS = 3


def load(setup: Setup) -> Forward:
    if (comfyui := find_comfyui()) is None:
        sys.exit(ABSENT)
    workers, folder = int(sys.argv[1]), Path(tempfile.mkdtemp(dir=Path(setup.path).parent))
    flags = comfyui_flags(setup.workload.dtype, setup.device)
    if setup.device != "cpu" and not workers:
        flags += ["--cuda-device", setup.device.removeprefix("cuda:")]
    server = Server(comfyui, folder, flags, pack=folder.parent / BASELINE if BASELINE in sys.argv else None)
    seeds, (latent, _, text) = itertools.count(), setup.workload.inputs()
    (folder / "models" / "diffusion_models" / "model.safetensors").hardlink_to(setup.path)
    loader: dict[str, Any] = {"unet_name": "model.safetensors", "weight_dtype": "default"}
    links = {"model": ["model", 0], "positive": ["inputs", 0], "negative": ["inputs", 0], "latent_image": ["inputs", 1]}

    def forward(*unused: torch.Tensor) -> torch.Tensor:
        # The first prompt only loads the model.
        settings = {"seed": (seed := next(seeds)), "steps": _STEPS if seed else 1, "cfg": 1, "denoise": 1}
        graph: dict[str, Any] = {
            "config": ("ParallelDiTConfig", {"devices": "cpu" if setup.device == "cpu" else f"0-{workers - 1}"}),
            "model": ("ParallelDiTLoader", loader | {"config": ["config", 0]}) if workers else ("UNETLoader", loader),
            "inputs": ("BenchInputs", {"shapes": json.dumps({"text": text.shape[1:], "latents": [latent.shape]})}),
            "sampler": ("KSampler", links | settings | {"sampler_name": "euler", "scheduler": "simple"}),
            "output": ("BenchOutput", {"value": ["sampler", 0], "path": str(folder / "output.pt")}),
        }
        server.run(graph, lambda: "watched" in sys.argv and server.ask("/parallel_dit/status"))
        return torch.zeros(1)

    return forward


if __name__ == "__main__":
    serve(load)
