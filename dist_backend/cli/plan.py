"""`parallel-dit plan`."""

import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from ...nodes.workflows.files import is_media, read_workflow
from ...nodes.workflows.needs import Needs, needs_of
from ..errors import InputError
from ..planning import planner
from ..planning.advice import Advice, Devices, advise
from ..planning.config import ParallelConfig
from ..planning.config_json import default_config, from_json, to_json
from ..planning.cost import ModelShape, Work
from ..planning.encoder import ENCODER_ACTIVATIONS, GpuRoom, encoder_bytes_by_gpu
from ..planning.hardware import FABRICS, WITH_NVLINK
from ..planning.placement import Footprint, Room
from ..planning.plan import Plan, make_plan
from ..planning.simulation import Cluster, best, devices_of
from ..pool import Pool, plan_for
from ..utils.devices import RESERVED_BYTES
from ..weights import estimate
from ..weights.copies import size_of
from ..weights.files import read_header
from ..weights.header import short_name
from .cards import read_cards
from .model_names import ENCODERS, VAES, find_model
from .parsing import Default
from .table import megabytes, print_table

# A second card that gains less than this is not said to help.
_WORTH_HAVING = 1.05


class _Model(NamedTuple):
    name: str
    footprint: Footprint
    shape: ModelShape
    work: Work

    @property
    def size(self) -> int:
        return self.footprint.fixed + self.footprint.movable


class _Job(NamedTuple):
    models: list[_Model]
    # The bytes of the text encoders, and of the VAEs.
    encoder: int
    vae: int


def run(arguments: Namespace) -> int:
    if arguments.config:
        config = from_json(arguments.config.read_bytes())
        config = config if arguments.devices == "auto" else replace(config, devices=arguments.devices)
    else:
        config = default_config(arguments.devices)
    is_on_paper = arguments.simulate or arguments.gpu or arguments.cards
    if is_on_paper and arguments.dtype == "float32":
        raise InputError("Only 16-bit arithmetic can be simulated. Leave out --dtype, or use bfloat16 or float16.")
    if arguments.cards and (arguments.simulate or arguments.gpu):
        raise InputError("--cards is for one machine's cards, and --simulate and --gpu for equal ones. Give one kind.")
    if arguments.cards:
        _on_cards(arguments, config)
    elif is_on_paper:
        _simulate(arguments, config)
    else:
        _measure(arguments, config)
    if arguments.save_config:
        arguments.save_config.write_text(to_json(config))
    return 0


def _read_workflow(path: Path) -> Needs:
    try:
        needs = needs_of(read_workflow(path))
    except InputError as error:
        raise InputError(f"{path} cannot be read as a workflow. {error}") from None
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read as a workflow ({error}). Save or export it again.") from None
    if not needs.models:
        raise InputError(f"{path} has no loader with a model's file. Give the model itself, with --width and --height.")
    return needs


def _read_job(arguments: Namespace, dtype: str) -> _Job:
    path, comfyui = arguments.model, arguments.comfyui
    is_workflow = path.suffix.lower() == ".json" or is_media(path)
    needs = _read_workflow(path.expanduser()) if is_workflow else Needs([str(path)], [], [], {})
    flags = {name: getattr(arguments, name) for name in ("width", "height", "frames", "batch")}
    sizes, models = flags | {name: each for name, each in needs.sizes.items() if type(flags[name]) is Default}, []
    print("{width} x {height}, {frames} frame(s)".format(**sizes))
    for name in needs.models:
        header = read_header(str(find_model(Path(name), comfyui).resolve()))
        shape, work = estimate.shape_of(header, getattr(torch, dtype).itemsize), estimate.work_of(header, **sizes)
        tokens = ", ".join(f"{length:,} {stream}" for stream, length in work.lengths.items())
        print(f"{short_name(header.path)}: {shape.blocks} block(s) of width {shape.width:,} in {dtype}, by its header")
        print(f"{work.batch} batch row(s) of about {tokens} tokens")
        models.append(_Model(short_name(header.path), estimate.footprint_of(header, shape), shape, work))
    encoder, vae = (
        sum(size_of(str(find_model(Path(name), comfyui, folders))) for name in names)
        for names, folders in ((needs.encoders, ENCODERS), (needs.vaes, VAES))
    )
    return _Job(models, encoder, vae)


def _simulate(arguments: Namespace, config: ParallelConfig) -> None:
    gpu, (_, _, shape, work) = arguments.gpu or "h100", _read_job(arguments, arguments.dtype or "bfloat16").models[0]
    print("SIMULATED from assumed rates, with memory enough. Nothing was measured. See docs/maintainers/simulation.md.")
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


def _on_cards(arguments: Namespace, config: ParallelConfig) -> None:
    cards = read_cards(arguments.cards)
    plan = make_plan(config, len(cards))
    if plan.devices[0] == "cpu":
        raise InputError("--cards names GPUs, but devices is cpu. Leave out one of them.")
    job, cards = _read_job(arguments, arguments.dtype or "bfloat16"), [cards[int(each[5:])] for each in plan.devices]
    link = "with" if arguments.peer_to_peer else "without"
    print(f"SIMULATED from assumed rates, on PCIe 4 {link} peer-to-peer. Nothing was measured. See docs/recipes.md.")
    names = [f"{device} ({card.name}, {card.gigabytes:g} GB)" for device, card in zip(plan.devices, cards, strict=True)]
    _report(plan, job, devices_of(cards, arguments.peer_to_peer), names)


def _measure(arguments: Namespace, config: ParallelConfig) -> None:
    plan = plan_for(config)
    dtype = arguments.dtype or ("float32" if plan.devices[0] == "cpu" else "bfloat16")
    job = _read_job(arguments, dtype)
    print(f"{plan}\nMeasuring {len(plan.devices)} worker(s)...", flush=True)
    with Pool() as pool:
        devices = pool.devices(plan, getattr(torch, dtype))
    names = [f"worker {rank} ({device})" for rank, device in enumerate(plan.devices)]
    _report(plan, job, devices, names)


def _report(plan: Plan, job: _Job, devices: Devices, names: Sequence[str]) -> None:
    total, ranks = sum(each.size for each in job.models), range(len(names))
    gpus = [GpuRoom(size + RESERVED_BYTES, True) for size in devices.sizes]
    encoder = encoder_bytes_by_gpu(gpus, job.encoder, total, 0, ENCODER_ACTIVATIONS)
    left = [size - own - job.vae for size, own in zip(devices.sizes, encoder, strict=True)]

    def beside(sizes: Sequence[float], other_bytes: int) -> list[Advice]:
        def advised(model: _Model) -> Advice:
            others = other_bytes + total - model.size
            rooms = [Room(each, math.inf, model.size / total) for each in sizes] if others else []
            return advise(plan, model.footprint, model.shape, model.work, devices, rooms, others)

        return list(map(advised, job.models))

    found, stays = beside(left, job.encoder + job.vae), "It all stays loaded."
    if not all(each.keeps_others for each in found):
        found, stays = beside(devices.sizes, 0), "These take turns, so each prompt loads some of them again."
        if all(each.keeps_others for each in found):
            stays = "The models stay loaded, but give up some weights whenever the text encoder runs."
    for model, advice in zip(job.models, found, strict=True):
        _print_model(model, advice)
    rows = [("room", *map(megabytes, devices.sizes))]
    for model, advice in zip(job.models, found, strict=True):
        rows.append((model.name, *(megabytes(advice.chosen.placement.bytes_needed(model.footprint, r)) for r in ranks)))
    rows.append(("activations", *(megabytes(max(each.chosen.activations[rank] for each in found)) for rank in ranks)))
    rows += [("text encoder", *map(megabytes, encoder))] * bool(job.encoder)
    rows += [("VAE", *[megabytes(job.vae)] * len(names))] * bool(job.vae)
    print("\nWhere everything goes")
    print_table(("", *names), *rows)
    if job.encoder or job.vae or job.models[1:]:
        print(stays)
    if len(names) > 1:
        gain = sum(each.best_seconds for each in found) / sum(each.options[0].seconds for each in found)
        verdict = "So the other cards help." if gain >= _WORTH_HAVING else "So the others do not make a step faster."
        print(f"\nPredicted gain over {names[found[0].best_rank]} alone: {gain:.2f} times. {verdict}")


def _print_model(model: _Model, advice: Advice) -> None:
    print(f"\nWeights of {model.name}: {advice.chosen.placement}{'' if advice.chosen.fits else ', which may not fit'}")
    if advice.placements[1:]:
        times = ((str(each.placement), each.seconds or math.inf) for each in advice.placements)
        rows = ((name, f"{seconds:.3g}", f"{advice.best_seconds / seconds:.2f}") for name, seconds in times)
        print_table(("", "s/call", "speed-up"), *rows)
    if advice.options[1:]:
        print()
        splits = []
        for each in advice.options:
            speed_up, fit = f"{advice.best_seconds / each.seconds:.2f}", "" if each.fits else "does not fit"
            splits.append((str(each.split), f"{each.seconds:.3g}", speed_up, megabytes(each.activation_bytes), fit))
        print_table(("", "s/call", "speed-up", "activations", ""), *splits)
        print(f"\nChosen: {planner.explain(advice.options)}.")
