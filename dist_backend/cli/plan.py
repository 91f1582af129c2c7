"""`parallel-dit plan`."""

from argparse import Namespace
from dataclasses import replace

import torch

from .. import planner
from ..config import ParallelConfig
from ..config_data import default_config, from_json, to_json
from ..cost import Anatomy, Work
from ..errors import InputError
from ..families import in_original_layout
from ..pool import ModelSpec, Pool, plan_for
from ..scale.hardware import FABRICS
from ..scale.simulate import Cluster, best
from ..weights.files import read_header
from ..weights.header import short_name
from ..worker.assembly import blocks_of, outline
from ..worker.sizes import anatomy
from .table import megabytes, print_table


def run(arguments: Namespace) -> int:
    if arguments.config:
        config = from_json(arguments.config.read_bytes())
        config = config if arguments.devices == "auto" else replace(config, devices=arguments.devices)
    else:
        config = default_config(arguments.devices)
    if arguments.simulate:
        _simulate(arguments, config)
    else:
        _measure(arguments, config)
    if arguments.save_config:
        arguments.save_config.write_text(to_json(config))
    return 0


def _describe(arguments: Namespace, dtype: str) -> tuple[ModelSpec, Anatomy, Work]:
    model = ModelSpec.of(arguments.model, getattr(torch, dtype))
    family, module, _ = outline(in_original_layout(read_header(model.path)))
    lengths = family.lengths(module, arguments.width, arguments.height, arguments.frames)
    tokens = ", ".join(f"{length:,} {stream}" for stream, length in lengths.items())
    print(f"{short_name(model.path)}: {family.name} in {dtype}, {arguments.batch} batch row(s) of {tokens} tokens")
    return (
        model,
        anatomy(family, blocks_of(family, module), model.compute_dtype.itemsize),
        Work(arguments.batch, lengths),
    )


def _simulate(arguments: Namespace, config: ParallelConfig) -> None:
    _, shape, work = _describe(arguments, "bfloat16")
    print(
        f"SIMULATED for {arguments.gpu} in 16 bits, from assumed rates, and with memory enough. See docs/machines.md."
    )
    for name, fabric in FABRICS.items():
        rows = []
        for count in arguments.simulate:
            try:
                split, seconds, speed_up = best(Cluster(arguments.gpu, fabric, count), config, work, shape)
                rows.append((f"{count} GPUs", f"{seconds:.3g}", f"{speed_up:.1f}", str(split)))
            except InputError as error:
                rows.append((f"{count} GPUs", "-", "-", str(error).partition(". ")[0]))
        print(f"\n{name}: {fabric.description}")
        print_table(("", "s/call", "speed-up", ""), *rows)


def _measure(arguments: Namespace, config: ParallelConfig) -> None:
    plan = plan_for(config)
    model, _, work = _describe(arguments, arguments.dtype or ("float32" if plan.devices[0] == "cpu" else "bfloat16"))
    print(f"{plan}\nMeasuring {len(plan.devices)} worker(s)...", flush=True)
    with Pool() as pool:
        advice = pool.advise(model, plan, work)
    print(
        f"\nWeights: {advice.placement}, {megabytes(advice.weight_bytes)} of the {megabytes(advice.free_bytes)} free\n"
    )
    print_table(
        ("", "s/call", "speed-up", "activations", ""),
        *(
            (
                str(each.split),
                f"{each.seconds:.3g}",
                f"{advice.one_worker_seconds / each.seconds:.2f}",
                megabytes(each.activation_bytes),
                "" if each.fits else "does not fit",
            )
            for each in advice.options
        ),
    )
    print(f"\nChosen: {planner.explain(advice.options)}.")
