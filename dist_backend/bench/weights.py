"""What sharding, offload and quantised files cost, in memory and in time."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..plan import Plan
from ..pool import Pool
from ..weights.patches import Patch
from . import slow_link
from .contenders import Contender, NotInstalled, Ours, start_script
from .figures import Figure, sized, timed
from .job import Job
from .turns import time_steps

_LORA_RANK = 64


def few_tokens(job: Job) -> Job:
    """So few that a step's memory is nearly all weights."""
    return replace(job, grid=(1, 8, 8), text_tokens=8)


def crews_of(devices: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Two workers and four. The CPU can have more than it has cores."""
    available = ("cpu",) * 4 if devices[0] == "cpu" else devices
    return [available[:count] for count in (2, 4) if count <= len(available)]


def measure_weights(job: Job, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    path, crews, absent = job.write_model(folder / "weights.safetensors"), crews_of(devices), []
    figures = [_sharding(job, crew, rounds, path) for crew in crews]
    try:
        figures += _quantised(job, devices[:1], rounds, folder)
    except NotInstalled:
        absent.append("stock ComfyUI")
    if devices[0] != "cpu":
        figures += [against_offload(asdict(job), crew, rounds, str(path)) for crew in crews[:1]]
    elif slow_link.is_available():
        figures.append(slow_link.on_slow_link(against_offload, asdict(job), crews[0], rounds, str(path)))
    else:
        absent.append("a network namespace for the slow link")
    return {"job": str(job), "file_bytes": path.stat().st_size, "figures": figures, "absent": absent}


def _in_turn(pool: Pool, plans: dict[str, Plan], job: Job, rounds: int, path: Path) -> dict[str, list[float]]:
    contenders = {name: Ours(pool, plan, job, path) for name, plan in plans.items()}

    def warm_up(name: str) -> None:
        Ours(pool, plans[name], few_tokens(job), path).step()

    return time_steps(contenders, rounds, " and ".join(plans), warm_up)[0]


def _sharding(job: Job, devices: tuple[str, ...], rounds: int, path: Path) -> Figure:
    whole = Plan(devices, len(devices))
    with Pool() as pool:
        seconds = _in_turn(pool, {"whole": whole, "sharded": replace(whole, fsdp=len(devices))}, job, rounds, path)
    return timed(f"{len(devices)} workers: sharded step / whole", seconds["sharded"], seconds["whole"], 1.1)


def against_offload(job: dict[str, Any], devices: Sequence[str], rounds: int, path: str) -> Figure:
    plan = Plan(tuple(devices), len(devices))
    plans = {"sharded": replace(plan, fsdp=len(devices)), "offloaded": replace(plan, offload="sequential")}
    with Pool() as pool:
        seconds = _in_turn(pool, plans, Job(**job), rounds, Path(path))
    link = ", slow link" if devices[0] == "cpu" else ""
    return timed(f"{len(devices)} workers{link}: sharded step / sequential", seconds["sharded"], seconds["offloaded"])


def _quantised(job: Job, devices: tuple[str, ...], rounds: int, folder: Path) -> list[Figure]:
    figures, job = [], replace(job, grid=(max(1, job.grid[0] // 4), *job.grid[1:]))
    for kind in ("fp8", "int8"):
        path = job.write_model(folder / f"{kind}.safetensors", kind)
        with contextlib.ExitStack() as stack:
            ours = Ours(stack.enter_context(Pool()), Plan(devices), job, path)
            ours.step()
            contenders: dict[str, Contender] = {"ours": ours}
            contenders["stock"] = start_script(stack, "stock_comfyui.py", devices, job, path)
            seconds, last = time_steps(contenders, rounds, kind)
        name, peaks = f"one worker, {kind}, {job.tokens:,} tokens", [last[who].peak_bytes for who in contenders]
        figures.append(timed(f"{name}: step / stock's", seconds["ours"], seconds["stock"], 1.05))
        figures.append(sized(f"{name}: peak memory / stock's", peaks[0], peaks[1], 1.05))
    return figures + _with_a_lora(job, devices, rounds, folder / "fp8.safetensors")


def _with_a_lora(job: Job, devices: tuple[str, ...], rounds: int, path: Path) -> list[Figure]:
    lora, targets = job.lora(_LORA_RANK), {"live": 1.05, "merged": 1.01}
    layers = [name.removesuffix(".lora_A.weight") for name in lora if name.endswith(".lora_A.weight")]
    patches = {
        f"{layer.removeprefix('diffusion_model.')}.weight": [
            Patch("lora", {"down": lora[f"{layer}.lora_A.weight"], "up": lora[f"{layer}.lora_B.weight"]})
        ]
        for layer in layers
    }
    with contextlib.ExitStack() as stack:
        contenders: dict[str, Contender] = {}
        for name in targets:
            plan = Plan(devices, merge_lora=name == "merged")
            contenders[name] = Ours(stack.enter_context(Pool()), plan, job, path, patches=patches)
            contenders[name].step()
        contenders["stock"] = start_script(stack, f"stock_comfyui.py {_LORA_RANK}", devices, job, path)
        seconds = time_steps(contenders, rounds, "LoRA")[0]
    return [
        timed(
            f"one worker, fp8, a {name} LoRA of rank {_LORA_RANK}: step / stock's",
            seconds[name],
            seconds["stock"],
            most,
        )
        for name, most in targets.items()
    ]
