"""A rival's process. `python -m ...rival diffusers|cache-dit SETUP` serves those two; `serve` suits any other.

Rivals stay out of our workers' processes, because cache-dit patches diffusers' classes.
"""

import functools
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .. import system
from ..protocol.frames import write_frame
from ..protocol.messages import Done, pack_message, read_message
from ..worker.device import Device
from .flux_job import FluxJob
from .job import Job

# The exit code of a rival that is not installed.
ABSENT = 77
Forward = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Setup:
    job: Job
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
    setup = Setup(**fields | {"job": (FluxJob if fields["is_flux"] else Job)(**fields["job"])})
    device = Device(setup.device)
    forward, inputs = load(setup), setup.job.inputs(setup.device)
    while incoming.peek(1):  # type: ignore[attr-defined]
        request, _ = read_message(incoming)
        resting = device.reset_peak()
        with torch.inference_mode():
            output = forward(*inputs).cpu()
        report = {"peak_bytes": device.peak(), "activation_bytes": device.peak() - resting}
        write_frame(outgoing, pack_message(request, Done(0, output, report)))


def _diffusers(setup: Setup) -> Forward:
    return functools.partial(setup.job.plain_forward, setup.job.read_model(setup.path).to(setup.device).eval())


def _cache_dit(setup: Setup) -> Forward:
    try:
        import cache_dit
    except ModuleNotFoundError:
        sys.exit(ABSENT)
    backend = "gloo" if setup.device == "cpu" else "nccl"
    dist.init_process_group(backend, store=dist.FileStore(setup.rendezvous), rank=setup.rank, world_size=setup.size)
    model = setup.job.read_model(setup.path).to(setup.device).eval()
    # It has an asynchronous Ulysses for Flux, and none for Wan.
    config = cache_dit.ParallelismConfig(ulysses_size=setup.size, ulysses_async=isinstance(setup.job, FluxJob))
    cache_dit.enable_cache(model, parallelism_config=config)
    return functools.partial(setup.job.plain_forward, model)


if __name__ == "__main__":
    serve(_cache_dit if sys.argv[1] == "cache-dit" else _diffusers)
