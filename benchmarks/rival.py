"""A rival's process. `rival diffusers|cache-dit|yunchang SETUP` runs one of those, and other modules call `serve`.

Rivals stay out of our workers' processes, because cache-dit patches diffusers' classes.
"""

import functools
import importlib.util
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ..dist_backend.protocol.codec import pack_message, read_message, write_frame
from ..dist_backend.protocol.messages import Done, StepStats
from ..dist_backend.utils import system
from ..dist_backend.worker.device import Device
from .flux_workload import FluxWorkload
from .workloads import Workload
from .yunchang_attention import split_with_yunchang

# The exit code of a rival that is not installed.
ABSENT = 77
Forward = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Setup:
    workload: Workload
    path: str
    device: str
    rank: int
    size: int
    rendezvous: str
    is_flux: bool


def serve(load: Callable[[Setup], Forward]) -> None:
    """Answer each message on stdin with one step's result. The setup is the last argument, as JSON."""
    incoming, outgoing = system.take_standard_streams()
    fields = json.loads(sys.argv[-1])
    setup = Setup(**fields | {"workload": (FluxWorkload if fields["is_flux"] else Workload)(**fields["workload"])})
    device = Device(setup.device)
    forward, inputs = load(setup), setup.workload.inputs(setup.device)
    while incoming.peek(1):  # type: ignore[attr-defined]
        request, _ = read_message(incoming)
        resting = device.reset_peak()
        with torch.inference_mode():
            output = forward(*inputs).cpu()
        stats = StepStats(peak_bytes=device.peak(), activation_bytes=device.peak() - resting)
        write_frame(outgoing, pack_message(request, Done(0, output, stats)))


def _diffusers(setup: Setup) -> Forward:
    model = setup.workload.read_model(setup.path).to(setup.device).eval()
    return functools.partial(setup.workload.plain_forward, model)


def _joined(setup: Setup, library: str) -> Any:
    """The model, once the processes have formed their group."""
    if not importlib.util.find_spec(library):
        sys.exit(ABSENT)
    backend, store = "gloo" if setup.device == "cpu" else "nccl", dist.FileStore(f"{setup.rendezvous}.{library}")
    dist.init_process_group(backend, store=store, rank=setup.rank, world_size=setup.size)
    return setup.workload.read_model(setup.path).to(setup.device).eval()


def _yunchang(setup: Setup) -> Forward:
    split_with_yunchang(model := _joined(setup, "yunchang"), setup.is_flux)
    return functools.partial(setup.workload.plain_forward, model)


def _cache_dit(setup: Setup) -> Forward:
    model = _joined(setup, "cache_dit")
    import cache_dit

    # cache-dit has an asynchronous Ulysses for Flux, and none for Wan.
    config = cache_dit.ParallelismConfig(ulysses_size=setup.size, ulysses_async=setup.is_flux)
    cache_dit.enable_cache(model, parallelism_config=config)
    return functools.partial(setup.workload.plain_forward, model)


if __name__ == "__main__":
    serve({"diffusers": _diffusers, "cache-dit": _cache_dit, "yunchang": _yunchang}[sys.argv[1]])
