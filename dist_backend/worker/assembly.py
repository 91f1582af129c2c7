"""From a file to a model on this worker's device."""

import functools
from collections.abc import Callable
from fnmatch import fnmatchcase

import torch
from diffusers.models.activations import GELU
from torch import nn

from ..errors import InputError
from ..families import detect
from ..families.record import Family
from ..weights.header import Header
from ..weights.keymap import Rows, map_rows
from ..weights.reader import read_parameters


def outline(header: Header) -> tuple[Family, nn.Module, dict[str, tuple[Rows, ...]]]:
    """The family, its model with no weights, and where in the file each weight is. Reads only the header."""
    header.require_unquantised()
    family = detect(header)
    try:
        with torch.device("meta"):
            module = family.build(header)
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise header.error(f"has sizes that no {family.name} model has ({error}). Use the stock loader.") from error
    shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    return family, module, map_rows(header, family.keys, shapes)


def assemble(
    header: Header, storage: torch.dtype, compute: torch.dtype, device: torch.device, checkpoint: Callable[[str], None]
) -> tuple[Family, nn.Module]:
    """Weights are rounded to `storage` and kept as `compute`, which is what ComfyUI's cast at each use comes to."""
    family, module, rows = outline(header)
    precise = family.keep_fp32(module)
    weights = {}
    for name, stored in read_parameters(header, rows):
        checkpoint(f"loading {name}")
        # Always a copy: a view of the mapped file would change, or crash the worker, if the file were rewritten.
        weight = stored.to(device, copy=True)
        keep = any(fnmatchcase(name, pattern) for pattern in precise)
        weights[name] = weight.float() if keep else weight.to(storage).to(compute)
    module.requires_grad_(False).eval().load_state_dict(weights, assign=True)
    _activate_in_place(module)
    return family, module


def _activate_in_place(module: nn.Module) -> None:
    """A feed-forward's hidden layer is the largest tensor of a step. diffusers' GELU makes a second one."""
    for layer in module.modules():
        if isinstance(layer, GELU):
            layer.gelu = functools.partial(torch.ops.aten.gelu_, approximate=layer.approximate)
