"""What sharding, offload and quantised files cost, in memory and in time."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..plan import Plan
from ..pool import Pool
from . import slow_link
from .contenders import Contender, NotInstalled, Ours, start_script
from .figures import Figure, figure, sized, timed
from .job import Job
from .turns import time_steps, turns
from .watch import proportional_size, watching


def _few_tokens(job: Job) -> Job:
    """So few that a step's memory is nearly all weights."""
    return replace(job, grid=(1, 8, 8), text_tokens=8)


def measure_weights(job: Job, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    path = job.write_model(folder / "weights.safetensors")
    # Memory needs no core of its own, so the CPU can show more workers than it has cores.
    available = ("cpu",) * 4 if devices[0] == "cpu" else devices
    crews = [available[:count] for count in (2, 4) if count <= len(available)]
    figures, absent = [], []
    for crew in crews:
        figures += _sharding(job, crew, rounds, path)
    try:
        figures += _loading(_few_tokens(job), crews, available[:1], rounds, path)
        figures += _quantised(job, available[:1], rounds, folder)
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
        Ours(pool, plans[name], _few_tokens(job), path).step()

    return time_steps(contenders, rounds, " and ".join(plans), warm_up)[0]


def _sharding(job: Job, devices: tuple[str, ...], rounds: int, path: Path) -> list[Figure]:
    count = len(devices)
    whole, sharded = Plan(devices, count), Plan(devices, count, fsdp=count)
    few, small = _few_tokens(job), replace(_few_tokens(job), heads=2, feed_forward=256, blocks=1)
    allowed = path.stat().st_size / count + 2 * job.block_bytes
    with Pool() as pool:
        # So that libraries, and the groups that sharding makes, are in the baseline.
        Ours(pool, sharded, small, small.write_model(path.with_name("small.safetensors"))).step()
        ours, pids = Ours(pool, sharded, few, path), [worker["pid"] for worker in pool.status()["workers"]]
        idle = [proportional_size(pid) for pid in pids]
        with watching(pids) as loading:
            ours.load()
        with watching(pids) as stepping:
            ours.step()
            ours.step()
        load, step = (max(peak - was for peak, was in zip(each, idle, strict=True)) for each in (loading, stepping))
        if devices[0] != "cpu":
            # A GPU's memory is not in a process's size.
            load, step = ours.most("weight_bytes"), ours.most("peak_bytes")
        seconds = _in_turn(pool, {"whole": whole, "sharded": sharded}, job, rounds, path)
    basis = f"file / {count} + 2 blocks"
    return [
        figure(f"{count} workers: memory in a step / ({basis})", step / allowed, 1.1, f"{step / 1e6:,.0f} MB"),
        figure(f"{count} workers: memory in the load / ({basis})", load / allowed, 1.15, f"{load / 1e6:,.0f} MB"),
        timed(f"{count} workers: sharded step / whole", seconds["sharded"], seconds["whole"], 1.1),
    ]


def against_offload(job: dict[str, Any], devices: Sequence[str], rounds: int, path: str) -> Figure:
    plan = Plan(tuple(devices), len(devices))
    plans = {"sharded": replace(plan, fsdp=len(devices)), "offloaded": replace(plan, offload="sequential")}
    with Pool() as pool:
        seconds = _in_turn(pool, plans, Job(**job), rounds, Path(path))
    link = ", slow link" if devices[0] == "cpu" else ""
    return timed(f"{len(devices)} workers{link}: sharded step / sequential", seconds["sharded"], seconds["offloaded"])


def _loading(job: Job, crews: list[tuple[str, ...]], alone: tuple[str, ...], rounds: int, path: Path) -> list[Figure]:
    figures = []
    for workers, shards in [*((len(crew), 1) for crew in crews[:1]), *((len(crew), len(crew)) for crew in crews)]:
        with contextlib.ExitStack() as stack:
            scripts = {"stock": "comfyui_loading.py 0 0", "ours": f"comfyui_loading.py {workers} {shards}"}
            hosts = {name: start_script(stack, script, alone, job, path) for name, script in scripts.items()}
            idle = proportional_size(hosts["ours"].pid)
            with watching([hosts["ours"].pid]) as peak:
                hosts["ours"].step()
            delays: dict[str, list[list[float]]] = {name: [] for name in hosts}
            for name in turns(hosts, rounds, "loading"):
                delays[name].append(hosts[name].step().output.tolist())
        name, growth = f"{workers} workers, {'sharded' if shards > 1 else 'whole'}", peak[0] - idle
        figures.append(figure(f"{name}: ComfyUI's growth / file", growth / path.stat().st_size, 0.05))
        for at, event in enumerate(("first step", "LoRA change")):
            ours, stock = ([each[at] for each in delays[who]] for who in ("ours", "stock"))
            figures.append(timed(f"{name}: wait for the {event} / stock's", ours, stock, 1.0))
    return figures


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
    return figures
