"""ComfyUI's own classes on the workers, and the fallback, against the limit and against stock."""

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from .. import slow_link
from ..comfyui.engine import HELD, SMALL_FILE
from ..contenders import Contender, Independent, NotInstalled, start_rival
from ..figures import Figure, difference, figure, sized, timed
from ..turns import ratio, time_steps
from ..watch import returning_freed_tensors
from ..workloads import WEIGHT_WORKLOADS, WORKLOADS, Workload
from .speed import LIMIT, ONE, STOCK
from .weights import few_tokens

_PLAIN, _PATCHED, _FALLBACK = "two workers", "two workers, a patch", "the fallback"
_DEEP = 60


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
            rival = start_rival(stack, f"comfyui.engine plain {workers} activation_bytes", devices[:1], workload, path)
            peaks.append(float(rival.step().output))
    section["figures"].append(sized("activation memory: two workers / one", peaks[0], peaks[1], at_most=0.65))
    section["figures"] += fixed_cost(devices[0], rounds, folder) + unchanged_state(devices[0], rounds, folder)
    if devices[0] == "cpu":
        is_tiny = workload == WORKLOADS["tiny"][0]
        section["figures"].append(sharded_memory(WEIGHT_WORKLOADS["tiny" if is_tiny else "reference"], folder))
    return section


def _measured(command: str, device: str, workload: Workload, path: Path, rounds: int) -> list[list[float]]:
    """Each of a rival's figures, by round."""
    with contextlib.ExitStack() as stack:
        rival = start_rival(stack, f"comfyui.engine {command}", [device], workload, workload.write_model(path))
        return torch.stack([rival.step().output for _ in range(rounds)]).T.tolist()


def fixed_cost(device: str, rounds: int, folder: Path) -> list[Figure]:
    """With four tokens, there is no arithmetic for a second worker to save."""
    figures = []
    for blocks in (1, _DEEP):
        workload = replace(WORKLOADS["tiny"][0], heads=1, feed_forward=64, blocks=blocks, grid=(1, 2, 2), text_tokens=1)
        seconds = _measured("plain 2 fixed_cost", device, workload, folder / "fixed.safetensors", rounds)
        here, ours, request = (1000 * statistics.median(each) for each in seconds)
        detail = f"{ours:.1f} ms against {here:.1f} ms in process"
        figures.append(figure(f"{blocks} block(s), two workers: a step's fixed cost, in ms", ours - here, 5, detail))
        figures.append(figure("    the part of our step that is outside the workers' call", request))
    return figures


def unchanged_state(device: str, rounds: int, folder: Path) -> list[Figure]:
    """On a model so small that a step is little but the host's time."""
    plain, *others = _measured("patched 2 state", device, WORKLOADS["tiny"][0], folder / SMALL_FILE, rounds)
    figures = []
    for name, seconds in zip(list(HELD)[1:], others, strict=True):
        added = 1000 * statistics.median(above - below for above, below in zip(seconds, plain, strict=True))
        detail = f"{added:.1f} ms on top of {1000 * statistics.median(plain):.1f}"
        figures.append(figure(f"a patch that holds {name}: time / without", ratio(seconds, plain), 1.1, detail))
    return figures


def sharded_memory(workload: Workload, folder: Path) -> Figure:
    WORKLOADS["tiny"][0].write_model(folder / SMALL_FILE)
    path = workload.write_model(folder / "sharded.safetensors")
    with returning_freed_tensors(), contextlib.ExitStack() as stack:
        rival = start_rival(stack, "comfyui.engine plain 2 sharded_growth", ["cpu"], few_tokens(workload), path)
        growth = float(rival.step().output)
    expected = path.stat().st_size / 2 + 2 * workload.block_bytes
    return sized("a sharded worker's memory / (half the file and two blocks)", growth, expected, at_most=1.1)


def compare(fields: dict[str, Any], devices: Sequence[str], rounds: int, file: str, is_slow: bool) -> list[Figure]:
    with contextlib.ExitStack() as stack:

        def start(command: str, device: str = devices[0]) -> Contender:
            return start_rival(stack, f"comfyui.{command}", [device], Workload(**fields), Path(file))

        singles, workers = [start("engine plain 1 output", device) for device in devices], "auto" if is_slow else 2
        ways = {_PLAIN: "plain", _PATCHED: "patched"}
        contenders: dict[str, Contender] = {LIMIT: Independent(singles)}
        contenders |= {name: start(f"engine {way} {workers} output") for name, way in ways.items()}
        if not is_slow:
            contenders |= {ONE: singles[0], STOCK: start("stock"), _FALLBACK: start("engine fallback 1 output")}
        seconds, last = time_steps(contenders, rounds, "ComfyUI's classes")
    link = "slow link, the planner's choice, " if is_slow else ""
    figures = [timed(f"{link}{name}: speed / limit", seconds[LIMIT], seconds[name], at_least=0.97) for name in ways]
    if is_slow:
        return figures
    apart = max(difference(step.output, last[STOCK].output) for step in last.values())
    return [
        *figures,
        timed("two workers: speed / stock", seconds[STOCK], seconds[_PLAIN]),
        timed("one worker: time / stock", seconds[ONE], seconds[STOCK], at_most=1.05),
        timed("the fallback: time / stock", seconds[_FALLBACK], seconds[STOCK], at_most=1.02),
        figure("largest difference from stock, in millionths", apart * 1e6),
    ]
