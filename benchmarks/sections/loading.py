"""What loading a model costs: memory on the workers and in ComfyUI, and the wait against stock's."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import Pool
from ..contenders import NotInstalled, Ours, start_rival
from ..figures import Figure, figure, timed
from ..turns import turns
from ..watch import proportional_size, returning_freed_tensors, watching
from ..workloads import Workload
from .weights import device_sets, few_tokens


def measure_loading(workload: Workload, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    workload, sets, absent = few_tokens(workload), device_sets(devices), []
    path = workload.write_model(folder / "weights.safetensors")
    figures = [each for devices in sets for each in _memory(workload, devices, path)]
    try:
        figures += _waits(workload, sets, devices[:1], rounds, path)
    except NotInstalled:
        absent.append("stock ComfyUI")
    return {"job": str(workload), "file_bytes": path.stat().st_size, "figures": figures, "absent": absent}


def _memory(few: Workload, devices: tuple[str, ...], path: Path) -> list[Figure]:
    count = len(devices)
    sharded = Plan(devices, count, fsdp=count)
    small = replace(few, heads=2, feed_forward=256, blocks=1)
    allowed = path.stat().st_size / count + 2 * few.block_bytes
    with returning_freed_tensors(), Pool() as pool:
        # So that libraries, and the groups that sharding makes, are in the baseline.
        Ours(pool, sharded, small, small.write_model(path.with_name("small.safetensors"))).step()
        ours, pids = Ours(pool, sharded, few, path), [worker["pid"] for worker in pool.status()["workers"]]
        idle = [proportional_size(pid) for pid in pids]
        with watching(pids) as loading:
            ours.step()
        with watching(pids) as stepping:
            ours.step()
        load, step = (max(peak - was for peak, was in zip(each, idle, strict=True)) for each in (loading, stepping))
        if devices[0] != "cpu":
            # A GPU's memory is not in a process's size.
            load, step = ours.most("weight_bytes"), ours.most("peak_bytes")
    basis = f"file / {count} + 2 blocks"
    return [
        figure(f"{count} workers: memory in a step / ({basis})", step / allowed, 1.1, f"{step / 1e6:,.0f} MB"),
        figure(
            f"{count} workers: memory in the load and the first step / ({basis})",
            load / allowed,
            1.15,
            f"{load / 1e6:,.0f} MB",
        ),
    ]


def _waits(
    workload: Workload, sets: list[tuple[str, ...]], alone: tuple[str, ...], rounds: int, path: Path
) -> list[Figure]:
    figures, counts = [], [len(devices) for devices in sets]
    for workers, shards in [(count, 1) for count in counts[:1]] + [(count, count) for count in counts]:
        with contextlib.ExitStack() as stack:
            commands = {"stock": "comfyui.loading 0 0", "ours": f"comfyui.loading {workers} {shards}"}
            hosts = {name: start_rival(stack, command, alone, workload, path) for name, command in commands.items()}
            idle = proportional_size(hosts["ours"].pid)
            with watching([hosts["ours"].pid]) as peak:
                hosts["ours"].step()
            delays: dict[str, list[list[float]]] = {name: [] for name in hosts}
            for name in turns(hosts, rounds, "loading"):
                delays[name].append(hosts[name].step().output.tolist())
        name, growth = f"{workers} workers, {'sharded' if shards > 1 else 'whole'}", peak[0] - idle
        figures.append(figure(f"{name}: ComfyUI's growth / file", growth / path.stat().st_size, 0.05))
        for at, (event, most) in enumerate((("first step", 1.2), ("LoRA change", 1.0))):
            ours, stock = ([each[at] for each in delays[who]] for who in ("ours", "stock"))
            figures.append(timed(f"{name}: wait for the {event} / stock's", ours, stock, most))
    return figures
