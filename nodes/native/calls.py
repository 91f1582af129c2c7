"""What ComfyUI's process asks of the engine in a worker. These objects cross in the mirror."""

import marshal
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .fingerprints import tensors_in

# For each module, its children.
Tree = tuple[tuple[nn.Module, tuple[tuple[str, Any], ...]], ...]
# What packs have set on modules, classes and functions that a worker imports: (where, the name, the value).
Overrides = tuple[tuple[Any, str, Any], ...]
USES_WEIGHTS = "code that reads or changes the model's weights during sampling"


def tree_of(*models: nn.Module) -> Tree:
    return tuple((each, tuple(each._modules.items())) for model in models for each in model.modules())


def weights_in(tree: Tree) -> Iterator[torch.Tensor]:
    """The parameters and buffers, and the tensors inside the quantised ones."""
    return tensors_in([table for module, _ in tree for table in (module._parameters, module._buffers)])


@contextmanager
def arranged_as(tree: Tree) -> Iterator[None]:
    now = [(module, module._modules) for module, _ in tree]
    for module, children in tree:
        vars(module)["_modules"] = dict(children)
    try:
        yield
    finally:
        for module, table in now:
            vars(module)["_modules"] = table


@dataclass(eq=False)
class Weights:
    """What one clone of a MODEL has ComfyUI load. The workers load again when they are given another."""

    model: nn.Module
    # Other models that its patches run, such as a ControlNet.
    others: tuple[nn.Module, ...]
    # The modules as they were at that time. A wrapper may swap some for the length of a call.
    tree: Tree
    patches: dict[str, list[Any]]
    weight_wrappers: dict[str, list[Any]]
    manual_cast_dtype: torch.dtype | None
    # The class of the MODEL, which is another pack's if that pack has a format of its own, and its plain settings.
    patcher: type
    settings: tuple[tuple[str, Any], ...]
    # Whether the MODEL is loaded with dynamic VRAM.
    is_dynamic: bool
    # Those on the code that applies LoRAs, as they were when the MODEL was loaded.
    overrides: Overrides


class Randomness(NamedTuple):
    """The state of the global generators, so that a patch draws what it would in ComfyUI's process."""

    python: bytes
    numpy: tuple[Any, ...]
    torch_cpu: bytes
    torch_gpu: bytes | None

    @classmethod
    def read(cls, device: torch.device) -> "Randomness":
        name, keys, *rest = np.random.get_state()
        gpu = torch.cuda.get_rng_state(device).numpy().tobytes() if device.type == "cuda" else None
        # As bytes, its 625 numbers cost the mirror nothing. Later versions of that format vary with reference counts.
        python = marshal.dumps(random.getstate(), 2)
        return cls(python, (name, keys.tobytes(), *rest), torch.get_rng_state().numpy().tobytes(), gpu)  # type: ignore[attr-defined]

    def restore(self, device: torch.device) -> None:
        random.setstate(marshal.loads(self.python))
        name, keys, position, has_gauss, gauss = self.numpy
        np.random.set_state((name, np.frombuffer(keys, np.uint32), position, has_gauss, gauss))
        torch.set_rng_state(torch.frombuffer(bytearray(self.torch_cpu), dtype=torch.uint8))
        if self.torch_gpu and device.type == "cuda":
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(self.torch_gpu), dtype=torch.uint8), device)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


class Call(NamedTuple):
    """One call of a method of the model."""

    method: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    # The call's `transformer_options`, which are among its arguments too.
    options: dict[str, Any]
    batch: int
    # The hook LoRAs that are in force, by weight.
    hook_patches: dict[str, list[Any]] | None
    overrides: Overrides
    randomness: Randomness
    # The dtype of `torch.autocast`, if the call is made under that.
    autocast: torch.dtype | None
    log_level: int


class Outcome(NamedTuple):
    """What comes back from a call, besides the changes to the mirror's objects."""

    result: Any
    # What it printed and logged.
    lines: tuple[tuple[str, int | None, str], ...]
    # The overrides that it has set to something else.
    reassigned: Overrides
    randomness: Randomness | None = None


def rounded(dtype: torch.dtype, convert: Any, weight: torch.Tensor, **options: Any) -> torch.Tensor:
    """For a merge: a mapped weight's values as the stock loader would have stored them. The workers call this too."""
    return convert(weight.to(dtype).to(weight.dtype), **options)


class VaeSize(NamedTuple):
    """In the place of a patch's VAE, of which the workers ask nothing else."""

    scale: int

    def spacial_compression_encode(self) -> int:
        return self.scale
