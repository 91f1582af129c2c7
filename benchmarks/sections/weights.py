"""What sharding, offload and quantised files cost, in memory and in time."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import Pool
from .. import slow_link
from ..comfyui.engine import LORA_RANK
from ..contenders import NotInstalled, Ours, start_rival
from ..figures import Figure, sized, timed
from ..turns import time_steps
from ..workloads import Workload


def few_tokens(workload: Workload) -> Workload:
    """The workload with so few tokens that a step's memory is nearly all weights."""
    return replace(workload, grid=(1, 8, 8), text_tokens=8)


def device_sets(devices: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The devices for two workers and for four, if there are enough. CPU workers may outnumber the cores."""
    available = ("cpu",) * 4 if devices[0] == "cpu" else devices
    return [available[:count] for count in (2, 4) if count <= len(available)]


def measure_weights(workload: Workload, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    path, sets, absent = workload.write_model(folder / "weights.safetensors"), device_sets(devices), list[str]()
    figures = [_sharding(workload, devices, rounds, path) for devices in sets]
    try:
        figures += _quantised(workload, devices[:1], rounds, folder)
    except NotInstalled:
        absent.append("stock ComfyUI")
    if sets:
        arguments = asdict(workload), sets[0], rounds, str(path)
        figures += slow_link.on_gpus_or_slow_link(devices[0], absent, against_offload, *arguments)
    return {"job": str(workload), "file_bytes": path.stat().st_size, "figures": figures, "absent": absent}


def _in_turn(pool: Pool, plans: dict[str, Plan], workload: Workload, rounds: int, path: Path) -> dict[str, list[float]]:
    contenders = {name: Ours(pool, plan, workload, path) for name, plan in plans.items()}

    def warm_up(name: str) -> None:
        Ours(pool, plans[name], few_tokens(workload), path).step()

    return time_steps(contenders, rounds, " and ".join(plans), warm_up)[0]


def _sharding(workload: Workload, devices: tuple[str, ...], rounds: int, path: Path) -> Figure:
    whole = Plan(devices, len(devices))
    with Pool() as pool:
        seconds = _in_turn(pool, {"whole": whole, "sharded": replace(whole, fsdp=len(devices))}, workload, rounds, path)
    return timed(f"{len(devices)} workers: sharded step / whole", seconds["sharded"], seconds["whole"], 1.1)


def against_offload(workload: dict[str, Any], devices: Sequence[str], rounds: int, path: str) -> list[Figure]:
    plan = Plan(tuple(devices), len(devices))
    plans = {"sharded": replace(plan, fsdp=len(devices)), "offloaded": replace(plan, offload="sequential")}
    with Pool() as pool:
        seconds = _in_turn(pool, plans, Workload(**workload), rounds, Path(path))
    link = ", slow link" if devices[0] == "cpu" else ""
    return [timed(f"{len(devices)} workers{link}: sharded step / sequential", seconds["sharded"], seconds["offloaded"])]


def _quantised(workload: Workload, devices: tuple[str, ...], rounds: int, folder: Path) -> list[Figure]:
    figures, workload = [], replace(workload, grid=(max(1, workload.grid[0] // 4), *workload.grid[1:]))
    paths = {kind: workload.write_model(folder / f"{kind}.safetensors", kind) for kind in ("fp8", "int8")}
    for kind, way, most in (("fp8", "plain", 1.05), ("int8", "plain", 1.05), ("fp8", "lora", 1.01)):
        commands = {"ours": f"engine {way} 1 peak_bytes", "stock": f"stock {LORA_RANK}" if way == "lora" else "stock"}
        with contextlib.ExitStack() as stack:
            contenders = {
                name: start_rival(stack, f"comfyui.{command}", devices, workload, paths[kind])
                for name, command in commands.items()
            }
            seconds, last = time_steps(contenders, rounds, kind)
        name = (
            f"one worker, {kind}, {f'a LoRA of rank {LORA_RANK}' if way == 'lora' else f'{workload.tokens:,} tokens'}"
        )
        figures.append(timed(f"{name}: step / stock's", seconds["ours"], seconds["stock"], most))
        if way == "plain":
            peaks = float(last["ours"].output), last["stock"].peak_bytes
            figures.append(sized(f"{name}: peak memory / stock's", *peaks, 1.05))
    return figures
