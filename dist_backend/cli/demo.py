"""`parallel-dit demo`."""

import os
import time
from argparse import Namespace
from pathlib import Path

import torch
from einops import rearrange
from PIL import Image
from tqdm import tqdm

from ..demo.sample import WEIGHTS, sample
from ..errors import InputError
from ..pipelines.folder_model import FolderModel
from ..planning.config import ParallelConfig
from ..planning.plan import Plan, make_plan
from ..pool import Pool

_ZOOM = 4


def run(arguments: Namespace) -> int:
    devices = make_plan(ParallelConfig(arguments.devices)).devices[:2]
    if len(devices) < 2:
        raise InputError(f"The demo needs two devices, and got only {devices[0]}. List two GPUs, or use --devices cpu.")
    arguments.output.mkdir(parents=True, exist_ok=True)
    # On the CPU one core stands in for one GPU. Otherwise the single worker would take them all.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    seed = arguments.seed % 2**64
    pictures, seconds = [], []
    with Pool() as pool:
        model = FolderModel(pool, WEIGHTS)
        for name, plan in (("one worker", Plan(devices[:1])), ("two workers", Plan(devices, ulysses=2))):
            print(f"Starting {name}...", flush=True)
            sample(model, plan, seed, steps=1)
            with tqdm(total=arguments.steps, desc=name, unit="step") as bar:
                started = time.perf_counter()
                pictures.append(sample(model, plan, seed, arguments.steps, on_step=bar.update))
                seconds.append(time.perf_counter() - started)
            path = arguments.output / f"{name.replace(' ', '-')}.png"
            _write_png(pictures[-1], path)
            print(f"{name}: {seconds[-1]:.2f} s, written to {path}")
    print(f"Two workers were {seconds[0] / seconds[1]:.2f} times as fast as one.")
    print(f"Largest difference between the pictures: {(pictures[0] - pictures[1]).abs().max():.1e} (white is 1)")
    return 0


def _write_png(pictures: torch.Tensor, path: Path) -> None:
    sheet = Image.fromarray(rearrange((pictures * 255).round().byte(), "n c h w -> h (n w) c").numpy())
    sheet.resize((sheet.width * _ZOOM, sheet.height * _ZOOM), Image.Resampling.NEAREST).save(path)
