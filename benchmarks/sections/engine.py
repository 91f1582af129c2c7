"""The ComfyUI engine and the fallback, against the limit and against stock."""

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from .. import slow_link
from ..comfyui.engine import HELD
from ..contenders import Contender, Independent, NotInstalled, start_rival
from ..figures import Figure, difference, figure, sized, timed
from ..turns import ratio, time_steps
from ..watch import returning_freed_tensors
from ..workloads import WORKLOADS, Workload
from .speed import LIMIT, ONE, STOCK, ULYSSES

_FALLBACK = "the fallback"


def measure_engine(workload: Workload, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    section: dict[str, Any] = {"job": str(workload), "figures": [], "absent": []}
    if len(devices) < 2:
        return section | {"absent": ["two devices"]}
    path = workload.write_model(folder / "engine.safetensors")
    arguments = asdict(workload), devices[:2], rounds, str(path)
    try:
        section["figures"] += compare(*arguments, False)
    except NotInstalled:
        return section | {"absent": ["a ComfyUI checkout"]}
    if devices[0] == "cpu":
        section["figures"] += slow_link.on_gpus_or_slow_link("cpu", section["absent"], compare, *arguments, True)
    peaks = []
    for workers in (2, 1):
        with returning_freed_tensors(), contextlib.ExitStack() as stack:
            rival = start_rival(stack, f"comfyui.engine {workers} activation_bytes", devices[:1], workload, path)
            peaks.append(float(rival.step().output))
    section["figures"].append(sized("activation memory: two workers / one", peaks[0], peaks[1], at_most=0.65))
    section["figures"] += _unchanged_state(devices[0], rounds, folder)
    return section


def _unchanged_state(device: str, rounds: int, folder: Path) -> list[Figure]:
    """On a model so small that a step is little but the host's time."""
    workload = WORKLOADS["tiny"][0]
    with contextlib.ExitStack() as stack:
        path = workload.write_model(folder / "small.safetensors")
        rival = start_rival(stack, "comfyui.engine 2 state", [device], workload, path)
        plain, *others = torch.stack([rival.step().output for _ in range(rounds)]).T.tolist()
    figures = []
    for name, seconds in zip(list(HELD)[1:], others, strict=True):
        added = 1000 * statistics.median(above - below for above, below in zip(seconds, plain, strict=True))
        detail = f"{added:.1f} ms on top of {1000 * statistics.median(plain):.1f}"
        figures.append(figure(f"a patch that holds {name}: time / without", ratio(seconds, plain), 1.1, detail))
    return figures


def compare(fields: dict[str, Any], devices: Sequence[str], rounds: int, file: str, is_slow: bool) -> list[Figure]:
    with contextlib.ExitStack() as stack:

        def start(command: str, device: str = devices[0]) -> Contender:
            return start_rival(stack, f"comfyui.{command}", [device], Workload(**fields), Path(file))

        singles = [start("engine 1 output", device) for device in devices]
        contenders = {LIMIT: Independent(singles), ULYSSES: start("engine 2 output")}
        if not is_slow:
            contenders |= {ONE: singles[0], STOCK: start("stock"), _FALLBACK: start("engine 0 output")}
        seconds, last = time_steps(contenders, rounds, "the ComfyUI engine")
    if is_slow:
        return [timed("slow link, two workers: speed / limit", seconds[LIMIT], seconds[ULYSSES], at_least=0.85)]
    apart = max(difference(step.output, last[STOCK].output) for step in last.values())
    return [
        timed("two workers: speed / limit", seconds[LIMIT], seconds[ULYSSES], at_least=0.93),
        timed("two workers: speed / stock", seconds[STOCK], seconds[ULYSSES]),
        timed("one worker: time / stock", seconds[ONE], seconds[STOCK], at_most=1.05),
        timed("the fallback: time / stock", seconds[_FALLBACK], seconds[STOCK], at_most=1.02),
        figure("largest difference from stock, in millionths", apart * 1e6),
    ]
