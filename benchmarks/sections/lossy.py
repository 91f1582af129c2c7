"""What each lossy method gains and loses on the trained demo model."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ...dist_backend.demo.sample import WEIGHTS, sample
from ...dist_backend.pipelines.folder_model import FolderModel
from ...dist_backend.planning import calibration
from ...dist_backend.planning.approximations import Approximations, FastAttention, StepCache
from ...dist_backend.planning.plan import Plan
from ...dist_backend.pool import Pool
from .. import slow_link
from ..contenders import Step
from ..figures import Figure, psnr, timed
from ..turns import time_steps

# The number of steps, and the number of seeds. Each seed makes four pictures.
LOSSY_WORKLOADS = {"reference": (20, 4), "real": (20, 4), "tiny": (4, 1)}


@dataclass(frozen=True)
class _Sampling:
    model: FolderModel
    plan: Plan
    steps: int
    approximations: Callable[[int], Approximations | None] = lambda step: None

    def pictures(self, seeds: int) -> torch.Tensor:
        draw = functools.partial(sample, self.model, self.plan, steps=self.steps, approximations=self.approximations)
        return torch.cat([draw(seed) for seed in range(seeds)])

    def step(self) -> Step:
        return Step(self.pictures(1), None, 0)


def measure_lossy(workload: tuple[int, int], devices: tuple[str, ...], rounds: int, folder: Path) -> dict[str, Any]:
    (steps, seeds), two, absent = workload, devices[:2], list[str]()
    with Pool() as pool:
        exact = _Sampling(FolderModel(pool, WEIGHTS), Plan(two, len(two)), steps)
        settings = _step_caches(steps) | _fast_attentions(exact, seeds)
        lossy = {name: replace(exact, approximations=each) for name, each in settings.items()}
        figures = _compare(exact, lossy, seeds, rounds)
    available = ("cpu",) * 4 if devices[0] == "cpu" else devices
    figures += slow_link.on_gpus_or_slow_link(devices[0], absent, in_8_bits, available, steps, seeds, rounds)
    return {"job": f"The demo model, {steps} steps", "figures": figures, "absent": absent}


def _step_caches(steps: int) -> dict[str, Callable[[int], Approximations]]:
    caches = {f"first block, threshold {each}": StepCache(each) for each in (0.08, 0.15, 0.3)}
    for own, cross in ((2, 4), (3, 6), (5, 8)):
        cache = StepCache(method="attention_broadcast", self_attention_every=own, cross_attention_every=cross)
        caches[f"attention broadcast, every {own} and {cross}"] = cache
    return {name: functools.partial(cache.at, steps=steps) for name, cache in caches.items()}


def _fast_attentions(exact: _Sampling, seeds: int) -> dict[str, Callable[[int], Approximations]]:
    default, sums = FastAttention(), dict[int, torch.Tensor]()
    measuring = Approximations(window=default.window_size, prompt_half=0)
    # Calibrate on other seeds than those of the pictures that are judged.
    for seed in range(seeds, seeds + default.n_calib):
        sample(exact.model, exact.plan, seed, exact.steps, approximations=lambda step: measuring, sums=sums)
    errors = calibration.relative_errors(sums, exact.steps)

    def by_step(threshold: float) -> Callable[[int], Approximations]:
        return [replace(measuring, methods=each) for each in calibration.choose_methods(errors, threshold)].__getitem__

    return {f"fast attention, threshold {each}": by_step(each) for each in (0.1, 0.25, 0.5)}


def in_8_bits(devices: Sequence[str], steps: int, seeds: int, rounds: int) -> list[Figure]:
    figures, link = [], ", slow link" * (devices[0] == "cpu")
    with Pool() as pool:
        model = FolderModel(pool, WEIGHTS)
        for name, ulysses, ring in (("Ulysses 2", 2, 1), ("ring 2", 1, 2), ("Ulysses 2 x ring 2", 2, 2)):
            if ulysses * ring <= len(devices):
                exact = _Sampling(model, Plan(tuple(devices[: ulysses * ring]), ulysses, ring), steps)
                rounded = replace(exact, plan=replace(exact.plan, in_8_bits=True))
                figures += _compare(exact, {f"8-bit exchange{link}, {name}": rounded}, seeds, rounds)
    return figures


def _compare(exact: _Sampling, lossy: Mapping[str, _Sampling], seeds: int, rounds: int) -> list[Figure]:
    right = exact.pictures(seeds)
    seconds = time_steps({"exact": exact, **lossy}, rounds, "lossy methods")[0]
    figures = []
    for name, sampling in lossy.items():
        figures.append(timed(f"{name}: speed-up", seconds["exact"], seconds[name]))
        figures.append(psnr(name, sampling.pictures(seeds), right))
    return figures
