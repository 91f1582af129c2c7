"""Devices of unlike room and speed: what fits, the planner's choice among the placements, and the copies in RAM."""

import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

from ...dist_backend.planning.config import MEMORY_VARIABLE
from ...dist_backend.planning.plan import PLACEMENTS, STAGED, Plan
from ...dist_backend.pool import Pool
from .. import half_speed, slow_link
from ..checkout import find_comfyui
from ..comfyui.copies import copies_in_ram
from ..contenders import Contender, Independent, Ours
from ..figures import Figure, figure, timed
from ..turns import time_steps, turns
from ..workloads import Workload

UNEQUAL_WORKLOADS = {
    # Forty blocks, as Wan 14B has, in a file of 400 MB.
    "reference": Workload(3, 1536, 40, (1, 16, 12), text_tokens=16),
    "real": Workload(12, 8960, 30, (1, 32, 32), dtype="bfloat16"),
    "tiny": Workload(1, 256, 8, (1, 8, 8), text_tokens=8),
}
# Each device's room, as a share of the file.
_ROOMS = (1.8, 0.45), (0.95, 0.42), (0.45, 0.45)
# A placement that is this many times slower than the best is timed only once.
_BEATEN = 1.5


def measure_unequal(workload: Workload, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    if len(devices) < 2:
        return {"job": str(workload), "figures": [], "absent": ["two devices"]}
    two, path, absent = devices[:2], workload.write_model(folder / "unequal.safetensors"), list[str]()
    arguments = asdict(workload), two, rounds, str(path)
    mixes = compare(*arguments, "")
    if two[0] == "cpu":
        mixes += slow_link.on_gpus_or_slow_link("cpu", absent, compare, *arguments, "slow link, ")
    good = figure(f"choices within 5% of the best, of {len(mixes)}", sum(each["value"] <= 1.05 for each in mixes))
    figures = [*_what_fits(workload, two, path), *slow_link.on_gpus_or_slow_link(two[0], absent, in_stages, *arguments)]
    figures += [*mixes, good | {"at_least": len(mixes)}]
    if two[0] == "cpu" and (comfyui := find_comfyui()):
        figures += copies_in_ram(comfyui, workload, path)
    else:
        absent.append("CPU workers and a ComfyUI checkout")
    return {"job": str(workload), "figures": figures, "absent": absent}


@contextlib.contextmanager
def _pool_with(devices: Sequence[str], rooms: Sequence[float]) -> Iterator[Pool]:
    by_number = dict(zip((each.partition(":")[2] or str(at) for at, each in enumerate(devices)), rooms, strict=True))
    limits = (by_number.get(str(at), 1e9) / 1e9 for at in range(max(map(int, by_number)) + 1))
    with mock.patch.dict(os.environ, {MEMORY_VARIABLE: ",".join(map(str, limits))}), Pool() as pool:
        yield pool


def _placement(pool: Pool) -> dict[str, Any]:
    return pool.status()["models"][-1]["placement"]


def _offloaded(pool: Pool, ours: Ours) -> float:
    """By the second call, the planner has seen the model."""
    ours.step(), ours.step()
    ours.model.end_run()
    return max(filter(None, _placement(pool)["offloaded"]), default=0)


def _what_fits(workload: Workload, two: tuple[str, ...], path: Path) -> list[Figure]:
    size = path.stat().st_size
    with _pool_with(two, [0.95 * size, 0.42 * size]) as pool:
        offloaded = _offloaded(pool, ours := Ours(pool, Plan(two, 2, fsdp=2), workload, path))
        title = "rooms of 0.95 and 0.42 of the file, fsdp_degree 2: offloaded"
        figures = [figure(title, offloaded, 1e-9, _placement(pool)["text"])]
        activations = ours.model.job(ours.inputs).activation_bytes
    # The rooms shrink, which is the same as a model that grows.
    for share in (0.97, 0.95, 0.93, 0.91, 0.89, 0.87, 0.85, 0.8, 0.7, 0.5):
        with _pool_with(two, [activations + part * size / share for part in (2 / 3, 1 / 3)]) as pool:
            if not _offloaded(pool, Ours(pool, Plan(two, 2, automatic=True, placements=(STAGED,)), workload, path)):
                title = "the largest model with nothing offloaded / the rooms less activations"
                return [*figures, figure(title, share, detail=_placement(pool)["text"], at_least=0.9)]
    return figures


def in_stages(fields: dict[str, Any], devices: Sequence[str], rounds: int, file: str) -> list[Figure]:
    workload, path = Workload(**fields), Path(file)
    with contextlib.ExitStack() as stack:
        pool, *singles = (stack.enter_context(Pool()) for _ in range(3))
        limit = Independent(
            [Ours(one, Plan((each,)), workload, path) for one, each in zip(singles, devices, strict=True)]
        )
        contenders: dict[str, Contender] = {"limit": limit}
        contenders["ours"] = Ours(pool, Plan(tuple(devices), stages=2, patches=1), workload, path, batch=2)
        time_steps(contenders, 3, "warming up")
        seconds = time_steps(contenders, 3 * rounds, "exact stages")[0]
    link = ", slow link" * (devices[0] == "cpu")
    return [timed(f"exact stages with two rows{link}: speed / limit", seconds["limit"], seconds["ours"], at_least=0.9)]


def compare(fields: dict[str, Any], devices: Sequence[str], rounds: int, file: str, link: str) -> list[Figure]:
    workload, path, figures = Workload(**fields), Path(file), []
    can_slow = devices[0] == "cpu" and half_speed.is_available()
    for rooms, is_slowed in itertools.product(_ROOMS, (False, True)[: 1 + can_slow]):
        with contextlib.ExitStack() as stack:
            pool = stack.enter_context(_pool_with(devices, [each * path.stat().st_size for each in rooms]))
            if is_slowed:
                pool.examine(Plan(tuple(devices), 2))
                stack.enter_context(half_speed.busy_second_core())
                half_speed.pin([each["pid"] for each in pool.status()["workers"]])
            name = f"{link}rooms of {rooms[0]} and {rooms[1]}{', the second at half speed' * is_slowed}"
            figures.append(_choice(pool, Plan(tuple(devices), 2, automatic=True), workload, path, rounds, name))
    return figures


def _choice(pool: Pool, plan: Plan, workload: Workload, path: Path, rounds: int, name: str) -> Figure:
    def seconds_of(kinds: tuple[str, ...]) -> float:
        ours = Ours(pool, replace(plan, placements=kinds), workload, path)
        ours.step(), ours.step()
        started = time.perf_counter()
        ours.step()
        ours.model.end_run()
        return time.perf_counter() - started

    seconds_of(PLACEMENTS)
    chosen, seconds = _placement(pool)["kind"], {kind: list[float]() for kind in PLACEMENTS}
    for kind in turns(PLACEMENTS, rounds, name):
        best = min(min(each, default=float("inf")) for each in seconds.values())
        if kind == chosen or min(seconds[kind], default=0) < _BEATEN * best:
            seconds[kind].append(seconds_of((kind,)))
    medians = {kind: statistics.median(each) for kind, each in seconds.items()}
    detail = f"{chosen}; " + ", ".join(f"{kind} {each:.2f} s" for kind, each in medians.items())
    return figure(f"{name}: chosen / best", medians[chosen] / min(medians.values()), 1.05, detail)
