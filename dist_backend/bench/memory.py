"""Activation memory per worker, by degree and by length."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..plan import Plan
from ..pool import Pool
from .contenders import Ours
from .job import Job
from .watch import returning_freed_tensors


def measure_memory(job: Job, devices: tuple[str, ...], folder: Path) -> dict[str, Any]:
    path = job.write_model(folder / "memory.safetensors")
    jobs = job, replace(job, grid=(10 * job.grid[0], *job.grid[1:]))
    # Memory needs no core of its own, so the CPU can show more degrees than it can time.
    available = ("cpu",) * 4 if devices[0] == "cpu" else devices
    plans = {"one worker": Plan(available[:1])}
    for count in sorted({2, len(available)}):
        if 1 < count <= len(available):
            plans[f"Ulysses {count}"] = Plan(available[:count], ulysses=count)
            plans[f"ring {count}"] = Plan(available[:count], ring=count)
    rows: dict[str, list[int]] = {}
    with returning_freed_tensors(), Pool() as pool:
        for name, plan in tqdm(plans.items(), "memory", leave=False):
            Ours(pool, plan, job, path).step()
            rows[name] = []
            for each in jobs:
                (contender := Ours(pool, plan, each, path)).step()
                rows[name].append(contender.most("activation_bytes"))
    return {"job": str(job), "tokens": [each.tokens for each in jobs], "rows": rows}
