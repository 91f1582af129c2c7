"""`parallel-dit plan`."""

from argparse import Namespace
from dataclasses import replace

import torch

from ..errors import InputError
from ..planning import planner
from ..planning.config import ParallelConfig
from ..planning.config_json import default_config, from_json, to_json
from ..planning.cost import ModelShape, Work
from ..planning.hardware import FABRICS, WITH_NVLINK
from ..planning.simulation import Cluster, best
from ..pool import Pool, plan_for
from ..weights import estimate
from ..weights.files import read_header
from ..weights.header import Header, short_name
from .model_names import find_model
from .table import megabytes, print_table


def run(arguments: Namespace) -> int:
    arguments.model = find_model(arguments.model, arguments.comfyui)
    if arguments.config:
        config = from_json(arguments.config.read_bytes())
        config = config if arguments.devices == "auto" else replace(config, devices=arguments.devices)
    else:
        config = default_config(arguments.devices)
    if arguments.simulate or arguments.gpu:
        _simulate(arguments, config)
    else:
        _measure(arguments, config)
    if arguments.save_config:
        arguments.save_config.write_text(to_json(config))
    return 0


def _describe(arguments: Namespace, dtype: str) -> tuple[Header, ModelShape, Work]:
    header = read_header(str(arguments.model.resolve()))
    shape = estimate.shape_of(header, getattr(torch, dtype).itemsize)
    work = estimate.work_of(header, arguments.batch, arguments.width, arguments.height, arguments.frames)
    tokens = ", ".join(f"{length:,} {stream}" for stream, length in work.lengths.items())
    print(f"{short_name(header.path)}: {shape.blocks} block(s) of width {shape.width:,} in {dtype}, by its header")
    print(f"{work.batch} batch row(s) of about {tokens} tokens")
    return header, shape, work


def _simulate(arguments: Namespace, config: ParallelConfig) -> None:
    if arguments.dtype == "float32":
        raise InputError("Only 16-bit arithmetic can be simulated. Leave out --dtype, or use bfloat16 or float16.")
    gpu, (_, shape, work) = arguments.gpu or "h100", _describe(arguments, arguments.dtype or "bfloat16")
    print("SIMULATED from assumed rates, and with memory enough. Nothing was measured. See docs/machines.md.")
    for name, fabric in FABRICS.items():
        if name == "nvlink" and gpu not in WITH_NVLINK:
            continue
        rows = []
        for count in arguments.simulate or (2, 4, 8):
            try:
                split, seconds, speed_up = best(Cluster(gpu, fabric, count), config, work, shape)
                rows.append((f"{count} GPUs", f"{seconds:.3g}", f"{speed_up:.1f}", str(split)))
            except InputError as error:
                rows.append((f"{count} GPUs", "-", "-", str(error).partition(". ")[0]))
        print(f"\nSimulated {gpu}, {name}: up to {fabric.description}")
        print_table(("", "s/call", "speed-up", ""), *rows)


def _measure(arguments: Namespace, config: ParallelConfig) -> None:
    plan = plan_for(config)
    dtype = arguments.dtype or ("float32" if plan.devices[0] == "cpu" else "bfloat16")
    header, shape, work = _describe(arguments, dtype)
    print(f"{plan}\nMeasuring {len(plan.devices)} worker(s)...", flush=True)
    with Pool() as pool:
        advice = pool.advise(plan, getattr(torch, dtype), shape, estimate.footprint_of(header, shape), work)
    weights, free = megabytes(advice.weight_bytes), megabytes(advice.free_bytes)
    print(f"\nWeights: {advice.placement}, {weights} of the {free} free\n")
    rows = []
    for each in advice.options:
        speed_up, fit = advice.one_worker_seconds / each.seconds, "" if each.fits else "does not fit"
        rows.append((str(each.split), f"{each.seconds:.3g}", f"{speed_up:.2f}", megabytes(each.activation_bytes), fit))
    print_table(("", "s/call", "speed-up", "activations", ""), *rows)
    print(f"\nChosen: {planner.explain(advice.options)}.")
