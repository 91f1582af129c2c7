"""Speed, as ratios between contenders that take turns in one run."""

import contextlib
import statistics
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..plan import Plan
from ..pool import Pool
from . import rival
from .contenders import IN_CHECKOUT, Contender, Independent, NotInstalled, Ours, Rival, Step
from .job import Job
from .turns import ratio, time_steps

ONE, LIMIT, ULYSSES, RING, DATA = "one worker", "limit", "Ulysses", "ring", "data parallel"
CACHE_DIT, DIFFUSERS, STOCK = "cache-dit", "plain diffusers", "stock ComfyUI"
_STOCK_SCRIPT = IN_CHECKOUT / "stock_comfyui.py"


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
        seconds, last = time_steps({name: contenders[name] for name in last}, rounds, "timing")

    reference = last[ONE].output.float()
    rows = {
        name: {
            "seconds": statistics.median(times),
            "all_seconds": times,
            "speed_up": ratio(seconds[ONE], times),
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
        contenders[DATA] = Ours(pool, Plan(devices, data=len(devices)), job, path, batch=len(devices))
        contenders[LIMIT] = Independent(singles)
        contenders[ULYSSES] = Ours(pool, Plan(devices, ulysses=len(devices)), job, path)
        contenders[CACHE_DIT] = start(["-m", rival.__name__, "cache-dit"], devices)
    return contenders


def _targets(seconds: dict[str, list[float]]) -> list[dict[str, Any]]:
    wanted = [
        (ULYSSES, LIMIT, 0.97),
        (ULYSSES, CACHE_DIT, 1.0),
        (ONE, DIFFUSERS, 0.97),
        (ONE, STOCK, 0.97),
        (DATA, LIMIT, 0.97),
    ]
    return [
        {"of": ours, "against": theirs, "at_least": least, "ratio": ratio(seconds[theirs], seconds[ours])}
        for ours, theirs, least in wanted
        if ours in seconds and theirs in seconds
    ]
