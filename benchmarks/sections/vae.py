"""The parallel VAE against stock ComfyUI's."""

import contextlib
import itertools
from pathlib import Path
from typing import Any

import psutil
import torch

from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import ModelSpec, Pool
from ...dist_backend.pool.plain_client import PlainClient
from ...dist_backend.protocol.plain_calls import PlainCall
from ...dist_backend.weights.files import file_stamp
from ..contenders import NotInstalled, Step, start_rival
from ..figures import difference, sized, timed
from ..turns import time_steps
from ..watch import returning_freed_tensors
from ..workloads import Workload

RECIPE = ".recipe"
# A latent for each VAE. Only the grid and the dtype of these workloads are used.
VAE_WORKLOADS = {
    # Tall, because with few rows torch's CPU convolution takes a path several times slower.
    "reference": {"Wan": Workload(0, 0, 0, (3, 41, 8)), "Flux": Workload(0, 0, 0, (1, 63, 25))},
    "real": {
        "Wan": Workload(0, 0, 0, (21, 60, 104), dtype="bfloat16"),
        "Flux": Workload(0, 0, 0, (1, 128, 128), dtype="bfloat16"),
    },
    "tiny": {"Wan": Workload(0, 0, 0, (2, 3, 2)), "Flux": Workload(0, 0, 0, (1, 3, 2))},
}


def _pixels(workload: Workload) -> tuple[int, int, int]:
    frames, rows, columns = workload.grid
    return 4 * frames - 3, 8 * rows, 8 * columns


def vae_input(workload: Workload, kind: str, entry: str) -> torch.Tensor:
    shape = (1, 16, *workload.grid) if entry == "decode" else (1, 3, *_pixels(workload))
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(workload.torch_dtype)
    return tensor if kind == "Wan" else tensor[:, :, 0]


class _Ours:
    def __init__(self, pool: Pool, plan: Plan, path: Path, entry: str, tensor: torch.Tensor) -> None:
        settings, recipe = torch.load(f"{path}{RECIPE}")
        spec = ModelSpec(str(path), file_stamp(str(path)), tensor.dtype, tensor.dtype)
        self._pool, self._client = pool, PlainClient(pool, spec, path.stem, plan, "comfyui vae", {}, settings)
        self._client.recipe, memory = recipe, {"total_memory": psutil.virtual_memory().total}
        self._call = PlainCall(entry, (tensor,), {}, 1, memory, band_rows=8 if entry == "encode" else 1)

    def step(self) -> Step:
        (output,) = self._client.help_with([self._call], torch.device("cpu"), 0)
        return Step(output, None, 0, 1, max(worker["activation_bytes"] for worker in self._pool.status()["workers"]))


def measure_vae(workloads: dict[str, Workload], devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    title = "; ".join("{}: {} frame(s), {} high, {} wide".format(kind, *_pixels(workloads[kind])) for kind in workloads)
    figures, plan = [], Plan(devices[:2], len(devices[:2]))
    try:
        times = _compare(workloads, plan, rounds, folder)
        with returning_freed_tensors():
            sizes = _compare(workloads, plan, 1, folder)
    except NotInstalled:
        return {"job": title, "figures": [], "absent": ["stock ComfyUI"]}
    for name, (seconds, _) in times.items():
        ours, stock = sizes[name][1]["ours"], sizes[name][1]["stock"]
        figures.append(timed(f"{name}: speed / stock's", seconds["stock"], seconds["ours"], at_least=1.6))
        figures.append(sized(f"{name}: activations / stock's", ours.activation_bytes, stock.activation_bytes, 0.65))
        figures[-1]["detail"] += f", difference {difference(ours.output, stock.output):.0e}"
    return {"job": title, "figures": figures, "absent": []}


def _compare(workloads: dict[str, Workload], plan: Plan, rounds: int, folder: Path) -> dict[str, Any]:
    results = {}
    with Pool() as pool:
        for kind, entry in itertools.product(workloads, ("decode", "encode")):
            workload, path = workloads[kind], folder / f"{kind}.safetensors"
            name = f"{kind} {entry} on {len(plan.devices)}"
            with contextlib.ExitStack() as stack:
                stock = start_rival(stack, f"comfyui.stock_vae {kind} {entry}", plan.devices[:1], workload, path)
                ours = _Ours(pool, plan, path, entry, vae_input(workload, kind, entry))
                ours.step()
                results[name] = time_steps({"ours": ours, "stock": stock}, rounds, name)
    return results
