"""The parallel VAE against stock ComfyUI's."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from ..plan import Plan
from ..pool import ModelSpec, Pool
from .contenders import Contender, NotInstalled, Step, start_script
from .figures import sized, timed
from .job import Job
from .turns import time_steps

# The latent's frames, rows and columns. Only the grid and the dtype of these jobs count.
VAE_JOBS = {
    "reference": Job(0, 0, 0, (3, 33, 25)),
    "real": Job(0, 0, 0, (21, 60, 104), dtype="bfloat16"),
    "tiny": Job(0, 0, 0, (2, 3, 2)),
}


def vae_input(job: Job, kind: str, entry: str) -> torch.Tensor:
    frames, rows, columns = job.grid
    shape = [1, 16, frames, rows, columns] if entry == "decode" else [1, 3, 4 * frames - 3, 8 * rows, 8 * columns]
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(job.torch_dtype)
    return tensor if kind == "Wan" else tensor[:, :, 0]


class _Ours:
    def __init__(self, pool: Pool, plan: Plan, vae: ModelSpec, entry: str, tensor: torch.Tensor) -> None:
        self._pool, self._arguments = pool, (vae, plan, entry, [tensor])

    def step(self) -> Step:
        (output,) = self._pool.transcode(*self._arguments)
        return Step(output, None, 0, 1, max(worker["activation_bytes"] for worker in self._pool.status()["workers"]))


def measure_vae(job: Job, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    frames, rows, columns = job.grid
    title = f"{8 * columns} x {8 * rows} pixels, and for Wan {4 * frames - 3} frames, {job.dtype}"
    figures, plan = [], Plan(devices[:2], len(devices[:2]))
    with Pool() as pool:
        for kind, entry in ((kind, entry) for kind in ("Wan", "Flux") for entry in ("decode", "encode")):
            path = folder / f"{kind}.safetensors"
            with contextlib.ExitStack() as stack:
                try:
                    stock = start_script(stack, f"stock_vae.py {kind} {entry}", devices[:1], job, path)
                except NotInstalled:
                    return {"job": title, "figures": [], "absent": ["stock ComfyUI"]}
                ours = _Ours(pool, plan, ModelSpec.of_vae(path, job.torch_dtype), entry, vae_input(job, kind, entry))
                ours.step()
                contenders: dict[str, Contender] = {"ours": ours, "stock": stock}
                seconds, last = time_steps(contenders, rounds, f"{kind} {entry}")
            name, (mine, theirs) = f"{kind} {entry} on {len(plan.devices)}", (last[who] for who in contenders)
            figures.append(timed(f"{name}: speed / stock's", seconds["stock"], seconds["ours"], at_least=1.6))
            figures.append(
                sized(f"{name}: activations / stock's", mine.activation_bytes, theirs.activation_bytes, 0.65)
            )
            figures[-1]["detail"] += (
                f", difference {(mine.output - theirs.output).abs().max() / theirs.output.abs().max():.0e}"
            )
    return {"job": title, "figures": figures, "absent": []}
