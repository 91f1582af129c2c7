"""Tensor parallel and PipeFusion: the weights that each worker holds, the pipeline's speed, and what it loses."""

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ...dist_backend.demo.sample import sample
from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import DenoiseLoop, LoopForward, ModelSpec, Pool
from ...dist_backend.pool.jobs import Job
from .. import slow_link
from ..contenders import Contender, Independent, Ours, Step, Watched
from ..figures import Figure, figure, psnr, sized, timed
from ..turns import time_steps
from ..workloads import Workload

_STEPS = 20
# As many as the stages, which is the default, and twice as many.
_CHUNKS = (2, 4)
_DRAINING_CHUNKS = 8
_SEEDS = 4


class _Sampling:
    """Euler steps, as one `DenoiseLoop` on the workers if `full`, or else as one request each."""

    def __init__(self, pool: Pool, plan: Plan, workload: Workload, path: Path, steps: int, full: bool = False) -> None:
        self._pool, self._plan, self._workload, self._steps, self._full = pool, plan, workload, steps, full
        self._model = ModelSpec.of(path, workload.torch_dtype)
        Ours(pool, plan, workload, path).step()

    def step(self) -> Step:
        (x, _, text), steps = self._workload.inputs(), range(self._steps)
        sigmas = [1 - step / self._steps for step in steps]
        timesteps = torch.tensor(sigmas)[:, None] * 1000
        if self._full:
            mix = [[1.0]]
            for sigma, following in zip(sigmas, [*sigmas[1:], 0], strict=True):
                mix.append([*(share * following / sigma for share in mix[-1]), 1 - following / sigma])
            call = LoopForward({"x": x, "timestep": timesteps[0], "context": text}, timesteps, [1.0])
            loop = DenoiseLoop(x.float(), sigmas, list(steps), mix, [call])
            (x,) = self._pool.call_each(self._model, self._plan, [loop])
        else:
            for step in steps:
                forward = Job({"x": x, "timestep": timesteps[step]}, {"context": text}, "prompt", step)
                x = x - self._pool.call_each(self._model, self._plan, [forward])[0] / self._steps
        self._pool.rest()
        return Step(x, None, 0, self._steps)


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
        (ours := Ours(pool, plan, workload, path)).load()
        held[name] = ours.most("weight_bytes")
    whole = held.pop("whole")
    return [sized(f"{name}: weights on each worker / whole", each, whole, 0.6) for name, each in held.items()]


def _losses(pool: Pool, two: tuple[str, ...]) -> list[Figure]:
    def pictures(plan: Plan) -> torch.Tensor:
        return torch.cat([sample(pool, plan, seed, _STEPS) for seed in range(_SEEDS)])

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
        draining = _Sampling(pool, replace(plan, patches=_DRAINING_CHUNKS), workload, path, _STEPS)
        full = {count: _Sampling(pool, replace(plan, patches=count), workload, path, _STEPS, True) for count in _CHUNKS}
        watched = {f"full pipeline, {count} patches": Watched(each, pool) for count, each in full.items()}
        (first, one), (second, other) = watched.items()
        stock = f"stock sampler, {_DRAINING_CHUNKS} patches"
        contenders: dict[str, Contender] = {first: one, "limit": Independent(halves), second: other, stock: draining}
        seconds = time_steps(contenders, rounds, "PipeFusion")[0]
    link, figures = ", slow link" * (devices[0] == "cpu"), []
    for name in (*watched, stock):
        title, least = f"PipeFusion{link}, {name}: speed / limit", 0.88 if name in watched else None
        figures.append(timed(title, seconds["limit"], seconds[name], at_least=least))
        if name in watched:
            figures.append(figure("    share of the time spent waiting", statistics.median(watched[name].shares)))
    return figures
