"""A call of a model that the workers have built from its file."""

import zlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The states of torch's generators on the CPU, and on the GPU if the caller has one.
RandomStates = tuple[Tensor, Tensor | None]


class PlainCall(NamedTuple):
    method: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = MappingProxyType({})
    batch: int = 1
    # What the host's adapter needs besides.
    settings: Mapping[str, Any] = MappingProxyType({})
    # For a VAE: its input is cut into bands at multiples of this many rows.
    band_rows: int = 0

    def as_tuple(self) -> tuple[Any, ...]:
        return tuple(self._replace(kwargs=dict(self.kwargs), settings=dict(self.settings)))


def random_states(device: torch.device) -> RandomStates:
    return torch.get_rng_state(), torch.cuda.get_rng_state(device) if device.type == "cuda" else None


def restore_random_states(states: RandomStates, device: torch.device) -> None:
    on_cpu, on_gpu = states
    torch.set_rng_state(on_cpu := on_cpu.cpu())
    if device.type == "cuda" and on_gpu is not None:
        torch.cuda.set_rng_state(on_gpu.cpu(), device)
    elif device.type == "cuda":
        # Every worker must draw the same numbers.
        torch.cuda.manual_seed(zlib.crc32(on_cpu.numpy().tobytes()))
