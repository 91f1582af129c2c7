"""The parallel VAE against stock ComfyUI's."""

import contextlib
import itertools
from pathlib import Path
from typing import Any

import torch

from ..plan import Plan
from ..pool import ModelSpec, Pool
from .contenders import Contender, NotInstalled, Step, start_script
from .figures import sized, timed
from .job import Job
from .turns import time_steps
from .watch import returning_freed_tensors

# A latent for each VAE. Of these jobs, only the grid and the dtype count.
VAE_JOBS = {
    # Tall, because with few rows torch's CPU convolution takes a path several times slower.
    "reference": {"Wan": Job(0, 0, 0, (3, 41, 8)), "Flux": Job(0, 0, 0, (1, 63, 25))},
    "real": {
        "Wan": Job(0, 0, 0, (21, 60, 104), dtype="bfloat16"),
        "Flux": Job(0, 0, 0, (1, 128, 128), dtype="bfloat16"),
    },
    "tiny": {"Wan": Job(0, 0, 0, (2, 3, 2)), "Flux": Job(0, 0, 0, (1, 3, 2))},
}


def _pixels(job: Job) -> tuple[int, int, int]:
    frames, rows, columns = job.grid
    return 4 * frames - 3, 8 * rows, 8 * columns


def vae_input(job: Job, kind: str, entry: str) -> torch.Tensor:
    shape = (1, 16, *job.grid) if entry == "decode" else (1, 3, *_pixels(job))
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(job.torch_dtype)
    return tensor if kind == "Wan" else tensor[:, :, 0]


class _Ours:
    def __init__(self, pool: Pool, plan: Plan, vae: ModelSpec, entry: str, tensor: torch.Tensor) -> None:
        self._pool, self._arguments = pool, (vae, plan, entry, [tensor])

    def step(self) -> Step:
        (output,) = self._pool.transcode(*self._arguments)
        return Step(output, None, 0, 1, max(worker["activation_bytes"] for worker in self._pool.status()["workers"]))


def measure_vae(jobs: dict[str, Job], devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    title = "; ".join("{}: {} frame(s), {} high, {} wide".format(kind, *_pixels(job)) for kind, job in jobs.items())
    figures, plan = [], Plan(devices[:2], len(devices[:2]))
    try:
        times = _compare(jobs, plan, rounds, folder)
        with returning_freed_tensors():
            sizes = _compare(jobs, plan, 1, folder)
    except NotInstalled:
        return {"job": title, "figures": [], "absent": ["stock ComfyUI"]}
    for name, (seconds, _) in times.items():
        ours, stock = sizes[name][1]["ours"], sizes[name][1]["stock"]
        figures.append(timed(f"{name}: speed / stock's", seconds["stock"], seconds["ours"], at_least=1.6))
        figures.append(sized(f"{name}: activations / stock's", ours.activation_bytes, stock.activation_bytes, 0.65))
        figures[-1]["detail"] += (
            f", difference {(ours.output - stock.output).abs().max() / stock.output.abs().max():.0e}"
        )
    return {"job": title, "figures": figures, "absent": []}


def _compare(jobs: dict[str, Job], plan: Plan, rounds: int, folder: Path) -> dict[str, Any]:
    results = {}
    with Pool() as pool:
        for kind, entry in itertools.product(jobs, ("decode", "encode")):
            job, path, name = jobs[kind], folder / f"{kind}.safetensors", f"{kind} {entry} on {len(plan.devices)}"
            with contextlib.ExitStack() as stack:
                stock = start_script(stack, f"stock_vae.py {kind} {entry}", plan.devices[:1], job, path)
                ours = _Ours(pool, plan, ModelSpec.of_vae(path, job.torch_dtype), entry, vae_input(job, kind, entry))
                ours.step()
                contenders: dict[str, Contender] = {"ours": ours, "stock": stock}
                results[name] = time_steps(contenders, rounds, name)
    return results
