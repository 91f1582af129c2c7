"""How many times RAM holds a model, over ComfyUI's process and its CPU workers together."""

import contextlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from ..figures import Figure, sized
from ..watch import returning_freed_tensors
from ..workloads import Workload
from .server import Server

# The loader, its `weight_dtype`, and the model's size as a share of a file in fp32.
_WAYS = {
    "our loader": ("ParallelDiTLoader", "default", 1),
    "our loader, converted to fp8": ("ParallelDiTLoader", "fp8_e4m3fn", 1 / 4),
    "Apply": ("UNETLoader", "default", 1),
    "Apply, converted to fp8": ("UNETLoader", "fp8_e4m3fn", 1 / 4),
}


def copies_in_ram(comfyui: Path, workload: Workload, path: Path) -> list[Figure]:
    """The growth from a model of one block to a larger one, so that what any model costs is left out."""
    large, figures = replace(workload, heads=2 * workload.heads, feed_forward=2 * workload.feed_forward), []
    folder = Path(tempfile.mkdtemp(dir=path.parent))
    flags = ["--cpu", "--cache-classic"]
    with returning_freed_tensors(), contextlib.closing(Server(comfyui, folder, flags)) as server:
        models = folder / "models" / "diffusion_models"
        replace(workload, blocks=1).write_model(models / "small.safetensors")
        size = large.write_model(file := models / "large.safetensors").stat().st_size
        for workers in (2, 4):
            for name, (loader, dtype, share) in _WAYS.items():
                before, after = (_held(server, each, loader, dtype, workers, file) for each in ("small", "large"))
                title = f"{workers} workers, {name}: copies in RAM"
                figures.append(sized(title, after - before, size * share, at_most=1.1))
    return figures


def _held(server: Server, name: str, loader: str, dtype: str, workers: int, file: Path) -> int:
    config, inputs = {"config": ["config", 0]}, {"unet_name": f"{name}.safetensors", "weight_dtype": dtype}
    links = {"model": ["fp32", 0], "positive": ["inputs", 0], "negative": ["inputs", 0], "latent_image": ["inputs", 1]}
    settings = {"seed": 0, "steps": 1, "cfg": 1, "denoise": 1, "sampler_name": "euler", "scheduler": "simple"}
    graph: dict[str, Any] = {
        "config": ("ParallelDiTConfig", {"devices": "cpu", "ulysses_degree": workers}),
        "loader": (loader, inputs | (config if loader != "UNETLoader" else {})),
        "model": ("ParallelDiTApply", config | {"model": ["loader", 0]}),
        "fp32": ("ModelComputeDtype", {"model": ["model", 0], "dtype": "fp32"}),
        "inputs": ("BenchInputs", {"shapes": json.dumps({"text": [8, 4096], "latents": [[1, 16, 1, 8, 8]]})}),
        "sampler": ("KSampler", links | settings),
        "collected": ("BenchCollect", {"value": ["sampler", 0]}),
        "output": ("BenchOutput", {"value": ["collected", 0], "path": str(server.folder / "output.pt")}),
    }
    server.run(graph)
    pids = [each["pid"] for each in server.ask("/parallel_dit/status")["workers"]]
    pids.append(psutil.Process(pids[0]).ppid())
    # Once they have been converted, the file's pages are a cache that the system can drop.
    left_out = str(file) if dtype != "default" else None
    return sum(each.pss for pid in pids for each in psutil.Process(pid).memory_maps() if each.path != left_out)
