"""Overheads that a user's run adds to a step: a real server, a slower worker, and the host's time."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...dist_backend.demo.sample import WEIGHTS, sample
from ...dist_backend.pipelines.folder_model import FolderModel
from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import Pool
from ..contenders import Contender, Independent, NotInstalled, Ours, start_rival
from ..figures import Figure, figure, timed
from ..turns import time_steps, turns
from ..workloads import Workload
from .exchange import small_exchange

_DEMO_STEPS = 10


def measure_overheads(workload: Workload, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    if len(devices) < 2:
        return {"job": str(workload), "figures": [], "absent": ["two devices"]}
    two, path, absent = devices[:2], workload.write_model(folder / "overheads.safetensors"), []
    figures = [small_exchange(folder), _demo(two, rounds)]
    if two[0] == "cpu" and hasattr(os, "sched_setaffinity") and len(os.sched_getaffinity(0)) > 1:
        figures += _one_at_half_speed(workload, two, rounds, path)
    else:
        absent.append("two cores to pin workers to")
    try:
        figures += host_time(workload, rounds, path) + _in_a_server(workload, two, rounds, path)
    except NotInstalled:
        absent.append("stock ComfyUI")
    return {"job": str(workload), "figures": figures, "absent": absent}


def _demo(two: tuple[str, ...], rounds: int) -> Figure:
    with Pool() as one, Pool() as both:
        pools = {"one": (FolderModel(one, WEIGHTS), Plan(two[:1])), "two": (FolderModel(both, WEIGHTS), Plan(two, 2))}
        seconds: dict[str, list[float]] = {name: [] for name in pools}
        for model, plan in pools.values():
            sample(model, plan, 0, 1)
        # The demo's runs are short, so it gets more rounds.
        for name in turns(pools, 3 * rounds, "demo"):
            started = time.perf_counter()
            sample(*pools[name], 0, _DEMO_STEPS)
            seconds[name].append(time.perf_counter() - started)
    return timed("the demo: two workers' speed / one's", seconds["one"], seconds["two"], at_least=1.5)


def host_time(workload: Workload, rounds: int, path: Path) -> list[Figure]:
    with contextlib.ExitStack() as stack:
        job = replace(workload, dtype="float32")
        rivals = [start_rival(stack, f"comfyui.host_time {way}", ("cpu",), job, path) for way in ("stock", "ours")]
        seconds = torch.stack([torch.cat([each.step().output for each in rivals], 1) for _ in range(3 * rounds)])
    figures = []
    for model, (stock, *ours) in zip(("Wan", "Flux"), seconds.permute(1, 2, 0), strict=True):
        for name, times, most in zip(("one worker", "Ulysses 8"), ours, (1.2, 1.5), strict=True):
            detail = f"{1000 * times.median():.2f} ms against {1000 * stock.median():.2f} ms"
            share = float((times / stock).median())
            figures.append(figure(f"{model}, {name}: the host's time for a block / stock's", share, most, detail))
    return figures


def _one_at_half_speed(workload: Workload, two: tuple[str, ...], rounds: int, path: Path) -> list[Figure]:
    """The second worker shares its core with a busy process."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    with contextlib.ExitStack() as stack:
        pool, *pools = (stack.enter_context(Pool()) for _ in range(3))
        by_speed = {"Ulysses": Plan(two, 2, by_speed=True), "ring": Plan(two, ring=2, by_speed=True)}
        plans = {"even": Plan(two, 2, by_speed=False), **by_speed}
        ours = {name: Ours(pool, plan, workload, path) for name, plan in plans.items()}
        singles = [Ours(each, Plan(two[:1]), workload, path) for each in pools]
        Independent(singles).step()
        ours["even"].step()
        busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(busy.kill)
        pids = [worker["pid"] for each in (pool, *pools) for worker in each.status()["workers"]]
        for pid, core in zip([*pids, busy.pid], [*cores, *cores, cores[1]], strict=True):
            os.sched_setaffinity(pid, {core})
        for name in 2 * list(by_speed):
            ours[name].step()

        def speed(contender: Contender, steps: int = 1) -> float:
            started = time.perf_counter()
            return sum(contender.step().count for _ in range(steps)) / (time.perf_counter() - started)

        speeds: dict[str, list[float]] = {name: [] for name in (*ours, "sum", "slow share")}
        waits: dict[str, list[list[float]]] = {name: [] for name in ours}
        for name in turns(["even", "Ulysses", "sum", "ring"], rounds, "one at half speed"):
            if name in ours:
                speeds[name].append(speed(ours[name]))
                waits[name].append([each["wait_seconds"] * speeds[name][-1] for each in pool.status()["workers"]])
                continue
            with ThreadPoolExecutor(2) as threads:
                quick, slow = threads.map(speed, singles, (2, 1))
            speeds["sum"].append(quick + slow)
            speeds["slow share"].append(slow / quick)
    seconds = {name: [1 / each for each in listed] for name, listed in speeds.items()}
    figures = [figure("the slowed worker's speed / the other's", statistics.median(speeds["slow share"]))]
    for name in by_speed:
        title = f"{name}, shares by speed: speed / the two speeds' sum"
        figures.append(timed(title, seconds["sum"], seconds[name], at_least=0.93))
        for worker, shares in zip(("quick", "slowed"), zip(*waits[name], strict=True), strict=True):
            figures.append(figure(f"    share of a step that the {worker} worker waits", statistics.median(shares)))
    return [*figures, timed("even shares: speed / the two speeds' sum", seconds["sum"], seconds["even"])]


def _in_a_server(workload: Workload, two: tuple[str, ...], rounds: int, path: Path) -> list[Figure]:
    with contextlib.ExitStack() as stack:
        stock = [start_rival(stack, "comfyui.prompts 0", (device,), workload, path) for device in two]
        ours = start_rival(stack, "comfyui.prompts 2", two[:1], workload, path)
        watched = start_rival(stack, "comfyui.prompts 2 watched", two[:1], workload, path)
        contenders: dict[str, Contender] = {"stock": stock[0], "ours": ours, "watched": watched}
        seconds = time_steps(contenders | {"limit": Independent(stock)}, rounds, "KSampler")[0]
    return [
        timed("KSampler in a server: speed / stock's", seconds["stock"], seconds["ours"]),
        timed("KSampler in a server: speed / two stock servers'", seconds["limit"], seconds["ours"], at_least=0.95),
        timed("    its speed with the status read ten times a second / without", seconds["ours"], seconds["watched"]),
    ]
