"""Speed, as ratios between contenders that take turns in one run."""

import contextlib
import statistics
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import Pool
from ..contenders import Contender, Independent, NotInstalled, Ours, Rival, Step
from ..figures import difference
from ..turns import ratio, time_steps
from ..workloads import Workload

ONE, LIMIT, ULYSSES, RING, DATA = "one worker", "limit", "Ulysses", "ring", "data parallel"
PLANNED = "the planner's choice"
CACHE_DIT, YUNCHANG, DIFFUSERS, STOCK = "cache-dit", "yunchang", "plain diffusers", "stock ComfyUI"


def measure_speed(workload: Workload, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    path = workload.write_model(folder / "speed.safetensors")
    with contextlib.ExitStack() as stack:
        contenders = _contenders(stack, workload, devices, path)
        last: dict[str, Step] = {}
        absent = []
        for name in tqdm(list(contenders), "warming up", leave=False):
            try:
                last[name] = contenders[name].step()
            except NotInstalled:
                absent.append(name)
        seconds, last = time_steps({name: contenders[name] for name in last}, rounds, "timing")

    rows = {
        name: {
            "seconds": statistics.median(times),
            "all_seconds": times,
            "speed_up": ratio(seconds[ONE], times),
            "sent_bytes": last[name].sent_bytes,
            "peak_bytes": last[name].peak_bytes,
            "difference": difference(last[name].output, last[ONE].output),
        }
        for name, times in seconds.items()
    }
    return {"job": str(workload), "rounds": rounds, "rows": rows, "absent": absent, "targets": _targets(seconds)}


def _contenders(
    stack: contextlib.ExitStack, workload: Workload, devices: tuple[str, ...], path: Path
) -> dict[str, Contender]:
    def start(command: str, on: tuple[str, ...]) -> Rival:
        return stack.enter_context(contextlib.closing(Rival(command, on, workload, path)))

    singles = [Ours(stack.enter_context(Pool()), Plan((device,)), workload, path) for device in devices]
    contenders: dict[str, Contender] = {DIFFUSERS: start("rival diffusers", devices[:1])}
    contenders[ONE] = singles[0]
    contenders[STOCK] = start("comfyui.stock", devices[:1])
    if len(devices) > 1:
        pool = stack.enter_context(Pool())
        contenders[RING] = Ours(pool, Plan(devices, ring=len(devices)), workload, path)
        contenders[DATA] = Ours(pool, Plan(devices, data=len(devices)), workload, path, batch=len(devices))
        contenders[LIMIT] = Independent(singles)
        contenders[ULYSSES] = Ours(pool, Plan(devices, ulysses=len(devices)), workload, path)
        contenders[CACHE_DIT] = start("rival cache-dit", devices)
        contenders[YUNCHANG] = start("rival yunchang", devices)
    return contenders


def _targets(seconds: dict[str, list[float]]) -> list[dict[str, Any]]:
    wanted = [
        (ULYSSES, LIMIT, 0.97),
        (ULYSSES, CACHE_DIT, 1.0),
        (ULYSSES, YUNCHANG, 1.0),
        (ONE, DIFFUSERS, 0.97),
        (ONE, STOCK, 0.97),
        (DATA, LIMIT, 0.97),
    ]
    return [
        {"of": ours, "against": theirs, "at_least": least, "ratio": ratio(seconds[theirs], seconds[ours])}
        for ours, theirs, least in wanted
        if ours in seconds and theirs in seconds
    ]
