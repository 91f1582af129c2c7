"""What the client and a worker both know about diffusers' models: how to build one, and what its calls hold."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
from diffusers.utils import BaseOutput
from torch import nn

from ..protocol import plain

_DISTRIBUTION = "DiagonalGaussianDistribution"


def _own_class(module: str, name: str) -> Any:
    """One of diffusers' that has been imported already, since a name from the network must import nothing."""
    if module.partition(".")[0] != "diffusers" or module not in sys.modules:
        raise ValueError(f"{module} is no part of diffusers")
    return vars(sys.modules[module])[name]


def _output(module: str, name: str, fields: dict[str, Any]) -> BaseOutput:
    if not issubclass(kind := _own_class(module, name), BaseOutput):
        raise ValueError(f"{name} is no output")
    return kind(**fields)


def _generator(device: torch.device, state: str) -> torch.Generator:
    generator = torch.Generator(device)
    generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    return generator


KINDS = {
    "output": plain.Kind(
        lambda value: isinstance(value, BaseOutput) and is_diffusers_own(type(value)),
        lambda value: (type(value).__module__, type(value).__name__, dict(value)),
        _output,
    ),
    "distribution": plain.Kind(
        lambda value: type(value).__name__ == _DISTRIBUTION and is_diffusers_own(type(value)),
        lambda value: (type(value).__module__, value.parameters, value.deterministic),
        lambda module, *arguments: _own_class(module, _DISTRIBUTION)(*arguments),
    ),
    # As text, so that a model which draws from it is seen to change its arguments.
    "generator": plain.exactly(
        torch.Generator, lambda value: (value.device, value.get_state().numpy().tobytes().hex()), _generator
    ),
}


def is_diffusers_own(kind: type) -> bool:
    return kind.__module__.startswith("diffusers.")


def model_class(name: str) -> Any:
    """The class of diffusers' that has this name, if it is a model's."""
    kind = getattr(diffusers, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin) else None


@contextmanager
def without_weights() -> Iterator[None]:
    """Modules that are built in here have their parameters on the meta device, and all their other tensors."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    # A model may draw its first values on the CPU, which must not move the caller's generator.
    with nn.modules.module.register_module_parameter_registration_hook(to_meta), torch.random.fork_rng(devices=[]):
        yield
