"""`parallel-dit bench`."""

import importlib.util
import json
import math
import os
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from ...benchmarks.sections.baseline import measure_baseline
from ...benchmarks.sections.engine import measure_engine
from ...benchmarks.sections.hosts import measure_hosts
from ...benchmarks.sections.jobs import JOB_WORKLOADS, measure_jobs
from ...benchmarks.sections.link import LINK_WORKLOADS, measure_link
from ...benchmarks.sections.loading import measure_loading
from ...benchmarks.sections.lossy import LOSSY_WORKLOADS, measure_lossy
from ...benchmarks.sections.memory import measure_memory
from ...benchmarks.sections.overheads import measure_overheads
from ...benchmarks.sections.parts import measure_parts
from ...benchmarks.sections.planner import measure_planner
from ...benchmarks.sections.prompt import PROMPT_WORKLOADS, measure_prompt
from ...benchmarks.sections.scale import simulate_scale
from ...benchmarks.sections.speed import measure_speed
from ...benchmarks.sections.unequal import UNEQUAL_WORKLOADS, measure_unequal
from ...benchmarks.sections.vae import VAE_WORKLOADS, measure_vae
from ...benchmarks.sections.weights import measure_weights
from ...benchmarks.workloads import PIPELINE_WORKLOADS, PLANNER_WORKLOADS, WEIGHT_WORKLOADS, WORKLOADS
from ..errors import InputError
from ..planning.config import ParallelConfig
from ..planning.plan import make_plan
from .main import SECTIONS
from .table import megabytes, print_table

_SPEED_JOBS = {size: jobs[0] for size, jobs in WORKLOADS.items()}
# For each section: the title, the function, its job at each size, and the default number of rounds.
_FIGURES: dict[str, Any] = {
    "link": ("Hiding the link", measure_link, LINK_WORKLOADS, 8),
    "prompt": ("Whole prompts", measure_prompt, PROMPT_WORKLOADS, 5),
    "jobs": ("Queues, U-Nets and ControlNets", measure_jobs, JOB_WORKLOADS, 5),
    "baseline": ("Against another checkout", measure_baseline, _SPEED_JOBS, 5),
    "engine": ("ComfyUI's models", measure_engine, _SPEED_JOBS, 7),
    "hosts": ("Two hosts", measure_hosts, _SPEED_JOBS, 5),
    "overheads": ("Overheads", measure_overheads, _SPEED_JOBS, 5),
    "lossy": ("The lossy methods", measure_lossy, LOSSY_WORKLOADS, 3),
    "loading": ("Loading", measure_loading, WEIGHT_WORKLOADS, 5),
    "weights": ("Sharding, offload and quantised files", measure_weights, WEIGHT_WORKLOADS, 3),
    "parts": ("Tensor parallel and PipeFusion", measure_parts, PIPELINE_WORKLOADS, 5),
    "planner": ("The planner", measure_planner, PLANNER_WORKLOADS, 3),
    "unequal": ("Unequal devices", measure_unequal, UNEQUAL_WORKLOADS, 3),
    "scale": ("Scale on paper", simulate_scale, WORKLOADS, 1),
    "vae": ("The VAE", measure_vae, VAE_WORKLOADS, 5),
}


def run(arguments: Namespace) -> int:
    devices = make_plan(ParallelConfig(arguments.devices)).devices
    on_cpu = devices[0] == "cpu"
    if on_cpu:
        # One core stands in for one GPU, for every contender.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
        # Huge pages, for every contender too: page faults are a cost that GPUs lack, and a noisy one.
        os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    size = arguments.size or ("reference" if on_cpu else "real")
    speed_job, memory_job = WORKLOADS[size]
    sections = arguments.only or SECTIONS
    results: dict[str, Any] = {"devices": devices, "torch": torch.__version__}
    # Fail now rather than after the measuring.
    if arguments.plot and not ({"speed", "link"} & set(sections) and importlib.util.find_spec("matplotlib")):
        raise InputError('--plot needs the speed or link section, and matplotlib: pip install ".[bench]"')
    if arguments.baseline and not (arguments.baseline / "dist_backend").is_dir():
        raise InputError(f"{arguments.baseline} is no checkout of this pack. Give --baseline the folder of one.")
    for path in filter(None, (arguments.json, arguments.plot)):
        path.touch()
    with tempfile.TemporaryDirectory(prefix="parallel-dit-bench-") as folder:
        for name in (name for name in SECTIONS if name in sections):
            if name == "speed":
                results[name] = measure_speed(speed_job, devices, arguments.rounds or 7, Path(folder))
                _print_speed(results[name], devices)
            elif name == "memory":
                results[name] = measure_memory(memory_job, devices, Path(folder))
                _print_memory(results[name])
            else:
                title, measure, jobs, rounds = _FIGURES[name]
                more = [arguments.baseline] if measure is measure_baseline else []
                results[name] = measure(jobs[size], devices, arguments.rounds or rounds, Path(folder), *more)
                _print_figures(title, results[name])
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    if arguments.plot:
        from ...benchmarks.plot import write_plot

        write_plot(results, arguments.plot)
    return 0


def _print_speed(speed: dict[str, Any], devices: tuple[str, ...]) -> None:
    print(f"{speed['job']}\nOn {', '.join(devices)}; medians of {speed['rounds']} round(s)\n")
    rows = []
    for name, row in speed["rows"].items():
        sent, peak = megabytes(row["sent_bytes"]), megabytes(row["peak_bytes"])
        rows.append((name, f"{row['seconds']:.2f}", f"{row['speed_up']:.2f}", sent, peak, f"{row['difference']:.0e}"))
    print_table(("", "s/step", "speed-up", "sent/worker", "peak/worker", "difference"), *rows)
    print()
    for target in speed["targets"]:
        verdict = "met" if target["ratio"] >= target["at_least"] else "MISSED"
        print(f"  {target['of']} / {target['against']}: {target['ratio']:.3f} (target {target['at_least']}, {verdict})")
    for name in speed["absent"]:
        print(f"  {name} was not found, so it was left out. See docs/maintainers/benchmarks.md.")
    print()


def _print_figures(title: str, section: dict[str, Any]) -> None:
    def verdict(figure: dict[str, Any]) -> str:
        least, most = figure["at_least"], figure["at_most"]
        bounds = [f"at least {least}"] * bool(least) + [f"at most {most}"] * bool(most)
        met = (least or -math.inf) <= figure["value"] <= (most or math.inf)
        return ", ".join([*bounds, "met" if met else "MISSED"]) if bounds else ""

    print(f"{title}\n{section['job']}\n")
    print_table(*((each["name"], f"{each['value']:.3f}", verdict(each), each["detail"]) for each in section["figures"]))
    for name in section["absent"]:
        print(f"  What needs {name} was left out. See docs/maintainers/benchmarks.md.")
    print()


def _print_memory(memory: dict[str, Any]) -> None:
    print(f"Activation memory per worker\n{memory['job']}\n")
    rows = []
    for name, (short, long) in memory["rows"].items():
        rows.append((name, megabytes(short), megabytes(long), f"{long / short:.1f}x" if short else "-"))
    print_table(("", *(f"{tokens:,} tokens" for tokens in memory["tokens"]), "growth"), *rows)
