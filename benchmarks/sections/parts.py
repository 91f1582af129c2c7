"""Tensor parallel and PipeFusion: the weights that each worker holds, the pipeline's speed, and what it loses."""

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ...dist_backend.demo.sample import WEIGHTS, sample
from ...dist_backend.pipelines.folder_model import FolderModel
from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import Pool
from ...dist_backend.pool.engine_session import Shortcuts
from .. import slow_link
from ..contenders import Contender, Independent, Ours, Step, Watched
from ..figures import Figure, figure, psnr, sized, timed
from ..turns import time_steps
from ..workloads import Workload

_STEPS = 20
# As many as the stages, which is the default, and more.
_CHUNKS = (2, 8)
_SEEDS = 4


class _Sampling:
    def __init__(self, pool: Pool, plan: Plan, workload: Workload, path: Path, steps: int) -> None:
        self._ours, self._steps = Ours(pool, plan, workload, path), steps
        self._ours.step()

    def step(self) -> Step:
        for step in range(self._steps):
            output = self._ours.forward(Shortcuts("prompt", step))
        self._ours.model.end_run()
        return Step(output, None, 0, self._steps)


def measure_parts(workload: Workload, devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    if len(devices) < 2:
        return {"job": str(workload), "figures": [], "absent": ["two devices"]}
    two, path, absent = devices[:2], workload.write_model(folder / "parts.safetensors"), list[str]()
    with Pool() as pool:
        figures = _weights_held(pool, workload, two, path) + _losses(pool, two)
    arguments = asdict(workload), two, rounds, str(path)
    figures += slow_link.on_gpus_or_slow_link(two[0], absent, against_limit, *arguments)
    return {"job": str(workload), "figures": figures, "absent": absent}


def _weights_held(pool: Pool, workload: Workload, two: tuple[str, ...], path: Path) -> list[Figure]:
    plans = {"whole": Plan(two, 2), "tensor parallel": Plan(two, tensor=2), "PipeFusion": Plan(two, stages=2)}
    held = {}
    for name, plan in plans.items():
        (ours := Ours(pool, plan, workload, path)).step()
        held[name] = ours.most("weight_bytes")
    whole = held.pop("whole")
    return [sized(f"{name}: weights on each worker / whole", each, whole, 0.6) for name, each in held.items()]


def _losses(pool: Pool, two: tuple[str, ...]) -> list[Figure]:
    model = FolderModel(pool, WEIGHTS)

    def pictures(plan: Plan) -> torch.Tensor:
        return torch.cat([sample(model, plan, seed, _STEPS) for seed in range(_SEEDS)])

    exact, figures = pictures(Plan(two, 2)), []
    for chunks, warmup in ((2, 1), (4, 1), (8, 1), (2, 4)):
        lossy = pictures(Plan(two, stages=2, patches=chunks, warmup=warmup))
        figures.append(psnr(f"PipeFusion, demo model, {chunks} patches, warm-up {warmup}", lossy, exact))
    return figures


def against_limit(fields: dict[str, Any], devices: Sequence[str], rounds: int, file: str) -> list[Figure]:
    workload, path, plan = Workload(**fields), Path(file), Plan(tuple(devices), stages=2)
    with contextlib.ExitStack() as stack:
        pool, *singles = (stack.enter_context(Pool()) for _ in range(3))
        halves = [
            _Sampling(one, Plan((device,)), workload, path, _STEPS // 2)
            for one, device in zip(singles, devices, strict=True)
        ]
        staged = {
            f"{count} patches": Watched(_Sampling(pool, replace(plan, patches=count), workload, path, _STEPS), pool)
            for count in _CHUNKS
        }
        contenders: dict[str, Contender] = {"limit": Independent(halves), **staged}
        seconds = time_steps(contenders, rounds, "PipeFusion")[0]
    link, figures = ", slow link" * (devices[0] == "cpu"), []
    for name, each in staged.items():
        figures.append(
            timed(f"PipeFusion{link}, {name}: speed / limit", seconds["limit"], seconds[name], at_least=0.88)
        )
        figures.append(figure("    share of the time spent waiting", statistics.median(each.shares)))
    return figures
