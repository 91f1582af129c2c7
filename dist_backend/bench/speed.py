"""Speed, as ratios between contenders that take turns in one run."""

import contextlib
import statistics
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..plan import Plan
from ..pool import Pool
from . import rival
from .contenders import Contender, Independent, NotInstalled, Ours, Rival, Step
from .job import Job

ONE, LIMIT, ULYSSES, RING = "one worker", "limit", "Ulysses", "ring"
CACHE_DIT, DIFFUSERS, STOCK = "cache-dit", "plain diffusers", "stock ComfyUI"
# In a checkout only: it imports ComfyUI, which the backend never does.
_STOCK_SCRIPT = Path(__file__).resolve().parents[2] / "benchmarks" / "stock_comfyui.py"


def measure_speed(job: Job, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    path = job.write_model(folder / "speed.safetensors")
    with contextlib.ExitStack() as stack:
        contenders = _contenders(stack, job, devices, path)
        last: dict[str, Step] = {}
        absent = [] if STOCK in contenders else [STOCK]
        for name in tqdm(list(contenders), "warming up", leave=False):
            try:
                last[name] = contenders[name].step()
            except NotInstalled:
                absent.append(name)
        seconds: dict[str, list[float]] = {name: [] for name in last}
        # Every other round runs backwards, so that a drift in the machine's speed favours nobody.
        turns = [name for index in range(rounds) for name in list(seconds)[:: -1 if index % 2 else 1]]
        for name in tqdm(turns, "timing", leave=False):
            started = time.perf_counter()
            last[name] = contenders[name].step()
            seconds[name].append((time.perf_counter() - started) / last[name].count)

    reference = last[ONE].output.float()
    rows = {
        name: {
            "seconds": statistics.median(times),
            "all_seconds": times,
            "speed_up": _ratio(seconds[ONE], times),
            "sent_bytes": last[name].sent_bytes,
            "peak_bytes": last[name].peak_bytes,
            "difference": float((last[name].output.float() - reference).abs().max() / reference.abs().max()),
        }
        for name, times in seconds.items()
    }
    return {"job": str(job), "rounds": rounds, "rows": rows, "absent": absent, "targets": _targets(seconds)}


def _contenders(stack: contextlib.ExitStack, job: Job, devices: tuple[str, ...], path: Path) -> dict[str, Contender]:
    def start(command: list[str], on: tuple[str, ...]) -> Rival:
        return stack.enter_context(contextlib.closing(Rival(command, on, job, path)))

    singles = [Ours(stack.enter_context(Pool()), Plan((device,)), job, path) for device in devices]
    contenders: dict[str, Contender] = {DIFFUSERS: start(["-m", rival.__name__, "diffusers"], devices[:1])}
    contenders[ONE] = singles[0]
    if _STOCK_SCRIPT.exists():
        contenders[STOCK] = start([str(_STOCK_SCRIPT)], devices[:1])
    if len(devices) > 1:
        pool = stack.enter_context(Pool())
        contenders[RING] = Ours(pool, Plan(devices, ring=len(devices)), job, path)
        contenders[LIMIT] = Independent(singles)
        contenders[ULYSSES] = Ours(pool, Plan(devices, ulysses=len(devices)), job, path)
        contenders[CACHE_DIT] = start(["-m", rival.__name__, "cache-dit"], devices)
    return contenders


def _ratio(baseline: list[float], times: list[float]) -> float:
    """How many times as fast as the baseline: the median over the rounds, each compared within itself."""
    return statistics.median(theirs / ours for theirs, ours in zip(baseline, times, strict=True))


def _targets(seconds: dict[str, list[float]]) -> list[dict[str, Any]]:
    wanted = [(ULYSSES, LIMIT, 0.95), (ULYSSES, CACHE_DIT, 1.0), (ONE, DIFFUSERS, 0.97), (ONE, STOCK, 0.97)]
    return [
        {"of": ours, "against": theirs, "at_least": least, "ratio": _ratio(seconds[theirs], seconds[ours])}
        for ours, theirs, least in wanted
        if ours in seconds and theirs in seconds
    ]
