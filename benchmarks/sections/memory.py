"""Activation memory per worker, by degree and by length."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...dist_backend.planning.config import FROM_HIDDEN_STATE
from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import Pool
from ..contenders import Ours
from ..watch import returning_freed_tensors
from ..workloads import Workload


def measure_memory(workload: Workload, devices: tuple[str, ...], folder: Path) -> dict[str, Any]:
    path = workload.write_model(folder / "memory.safetensors")
    workloads = workload, replace(workload, grid=(10 * workload.grid[0], *workload.grid[1:]))
    # Memory needs no core of its own, so the CPU can show more degrees than it can time.
    available = ("cpu",) * 4 if devices[0] == "cpu" else devices
    plans = {"one worker": Plan(available[:1])}
    for count in sorted({2, len(available)}):
        if 1 < count <= len(available):
            plans[f"Ulysses {count}"] = Plan(available[:count], ulysses=count)
            plans[f"ring {count}"] = Plan(available[:count], ring=count)
        for exchange in ("keys", *FROM_HIDDEN_STATE) if count == 2 <= len(available) else ():
            plans[f"Ulysses 2, {exchange}"] = Plan(available[:2], 2, exchange=exchange)
    rows: dict[str, list[int]] = {}
    with returning_freed_tensors(), Pool() as pool:
        for name, plan in tqdm(plans.items(), "memory", leave=False):
            Ours(pool, plan, workload, path).step()
            rows[name] = []
            for each in workloads:
                (contender := Ours(pool, plan, each, path)).step()
                rows[name].append(contender.most("activation_bytes"))
    return {"job": str(workload), "tokens": [each.tokens for each in workloads], "rows": rows}
