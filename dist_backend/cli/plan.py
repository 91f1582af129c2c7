"""`parallel-dit plan`."""

from argparse import Namespace
from dataclasses import replace

import torch

from .. import planner
from ..config_data import default_config, from_json, to_json
from ..cost import Work
from ..families import detect, in_original_layout
from ..pool import ModelSpec, Pool, plan_for
from ..weights.files import read_header
from ..weights.header import short_name
from .table import megabytes, print_table


def run(arguments: Namespace) -> int:
    if arguments.config:
        config = from_json(arguments.config.read_bytes())
        config = config if arguments.devices == "auto" else replace(config, devices=arguments.devices)
    else:
        config = default_config(arguments.devices)
    plan = plan_for(config)
    dtype = arguments.dtype or ("float32" if plan.devices[0] == "cpu" else "bfloat16")
    model = ModelSpec.of(arguments.model, getattr(torch, dtype))
    header = in_original_layout(read_header(model.path))
    family = detect(header)
    with torch.device("meta"):
        lengths = family.lengths(family.build(header), arguments.width, arguments.height, arguments.frames)
    tokens = ", ".join(f"{length:,} {stream}" for stream, length in lengths.items())
    print(f"{short_name(model.path)}: {family.name} in {dtype}, {arguments.batch} batch row(s) of {tokens} tokens")
    print(f"{plan}\nMeasuring {len(plan.devices)} worker(s)...", flush=True)
    with Pool() as pool:
        advice = pool.advise(model, plan, Work(arguments.batch, lengths))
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
    if arguments.save_config:
        arguments.save_config.write_text(to_json(config))
    return 0
