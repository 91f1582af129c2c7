"""A rival's process. `rival diffusers|cache-dit SETUP` runs one of those two, and other modules call `serve`.

Rivals stay out of our workers' processes, because cache-dit patches diffusers' classes.
"""

import functools
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ..dist_backend.protocol.codec import pack_message, read_message, write_frame
from ..dist_backend.protocol.messages import Done, StepStats
from ..dist_backend.utils import system
from ..dist_backend.worker.device import Device
from .flux_workload import FluxWorkload
from .workloads import Workload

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


def _cache_dit(setup: Setup) -> Forward:
    try:
        import cache_dit
    except ModuleNotFoundError:
        sys.exit(ABSENT)
    backend = "gloo" if setup.device == "cpu" else "nccl"
    dist.init_process_group(backend, store=dist.FileStore(setup.rendezvous), rank=setup.rank, world_size=setup.size)
    model = setup.workload.read_model(setup.path).to(setup.device).eval()
    # cache-dit has an asynchronous Ulysses for Flux, and none for Wan.
    config = cache_dit.ParallelismConfig(ulysses_size=setup.size, ulysses_async=setup.is_flux)
    cache_dit.enable_cache(model, parallelism_config=config)
    return functools.partial(setup.workload.plain_forward, model)


if __name__ == "__main__":
    serve(_cache_dit if sys.argv[1] == "cache-dit" else _diffusers)
