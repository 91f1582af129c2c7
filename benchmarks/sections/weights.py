"""What sharding, offload and quantised files cost, in memory and in time."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import Pool
from ...dist_backend.weights.patches import Merge, Patch
from .. import slow_link
from ..contenders import Contender, NotInstalled, Ours, start_rival
from ..figures import Figure, sized, timed
from ..turns import time_steps
from ..workloads import Workload

_LORA_RANK = 64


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
    for kind in ("fp8", "int8"):
        path = workload.write_model(folder / f"{kind}.safetensors", kind)
        with contextlib.ExitStack() as stack:
            ours = Ours(stack.enter_context(Pool()), Plan(devices), workload, path)
            ours.step()
            contenders: dict[str, Contender] = {"ours": ours}
            contenders["stock"] = start_rival(stack, "comfyui.stock", devices, workload, path)
            seconds, last = time_steps(contenders, rounds, kind)
        name, peaks = f"one worker, {kind}, {workload.tokens:,} tokens", [last[who].peak_bytes for who in contenders]
        figures.append(timed(f"{name}: step / stock's", seconds["ours"], seconds["stock"], 1.05))
        figures.append(sized(f"{name}: peak memory / stock's", peaks[0], peaks[1], 1.05))
    return figures + _with_a_lora(workload, devices, rounds, folder / "fp8.safetensors")


def _with_a_lora(workload: Workload, devices: tuple[str, ...], rounds: int, path: Path) -> list[Figure]:
    lora = workload.lora(_LORA_RANK)
    layers = [name.removesuffix(".lora_A.weight") for name in lora if name.endswith(".lora_A.weight")]
    # The dtypes and the seed change the values, and not a step's time.
    merge = Merge(torch.float32, torch.float32, torch.float8_e4m3fn, seed=1)
    patches = {
        f"{layer.removeprefix('diffusion_model.')}.weight": [
            Patch("lora", {"down": lora[f"{layer}.lora_A.weight"], "up": lora[f"{layer}.lora_B.weight"]}, merge=merge)
        ]
        for layer in layers
    }
    with contextlib.ExitStack() as stack:
        ours = Ours(stack.enter_context(Pool()), Plan(devices), workload, path, patches=patches)
        ours.step()
        stock = start_rival(stack, f"comfyui.stock {_LORA_RANK}", devices, workload, path)
        seconds = time_steps({"ours": ours, "stock": stock}, rounds, "LoRA")[0]
    title = f"one worker, fp8, a LoRA of rank {_LORA_RANK}: step / stock's"
    return [timed(title, seconds["ours"], seconds["stock"], 1.01)]
