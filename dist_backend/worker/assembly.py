"""From a file's header to a model whose layers know where their weights are. No weight is read here."""

import functools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch
from diffusers.models.activations import GELU
from torch import nn

from ..errors import InputError
from ..families import detect
from ..families.record import Family
from ..placement import Footprint
from ..storage.layer import Fused, Layer, Part
from ..storage.residence import Residence
from ..storage.small import Small
from ..storage.unit import Unit
from ..weights.formats import FORMATS, require_known
from ..weights.header import FP8, Header, Weight
from ..weights.keymap import Rows, map_rows
from ..weights.packed import Packed


@dataclass(frozen=True)
class Precision:
    # What ComfyUI would store the weights as, and compute in.
    storage: torch.dtype
    compute: torch.dtype
    # The formats whose fast kernels may be used.
    fast: Collection[str] = ()


def outline(header: Header) -> tuple[Family, nn.Module, dict[str, tuple[Rows, ...]]]:
    """The family, its model with no weights, and where in the file each weight is."""
    require_known(header)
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


def assemble(header: Header, precision: Precision, device: torch.device) -> tuple[Family, nn.Module, Residence]:
    family, module, rows = outline(header)
    precise = family.keep_fp32(module)
    targets: dict[str, list[str]] = {}
    for name, parts in rows.items():
        targets.setdefault(parts[0].source, []).append(name)
    linears = {name: each for name, each in module.named_modules() if isinstance(each, nn.Linear)}
    stacks = [(stack, module.get_submodule(stack)) for stack in family.stacks]
    blocks = {f"{stack}.{number}": block for stack, each in stacks for number, block in each.named_children()}
    layers: dict[str, list[Layer]] = {name: [] for name in blocks}
    homes: dict[str, nn.Module] = {}
    small = {}
    # Matrices first: a bias needs its layer.
    for source, names in sorted(targets.items(), key=lambda item: item[1][0].endswith(".bias")):
        path, _, attribute = names[0].rpartition(".")
        stored, own = header.entries[source], precision
        if any(fnmatchcase(names[0], pattern) for pattern in precise):
            own = replace(precision, storage=torch.float32, compute=torch.float32)
        elif path in linears and header.is_quantised:
            # In a quantised file, ComfyUI's linear layers take no notice of `weight_dtype`.
            own = replace(precision, storage=precision.compute)
        if path in linears and attribute == "weight":
            paths = [name.removesuffix(".weight") for name in names]
            shape = sum(linears[each].out_features for each in paths), linears[path].in_features
            homes[path] = layer = _layer(source, replace(stored, shape=shape), own, device)
            _install(module, layer, {each: rows[f"{each}.weight"] for each in paths})
            layers.setdefault(next((name for name in blocks if path.startswith(f"{name}.")), path), []).append(layer)
        else:
            owner = homes[path] if path in linears else module.get_submodule(path)
            small[source] = Small(owner, attribute, stored, own.storage, own.compute)
    _activate_in_place(module.requires_grad_(False).eval())
    in_blocks = [(block, Unit(name, layers.pop(name), is_block=True)) for name, block in blocks.items()]
    others = [Unit(name, each, is_block=False) for name, each in layers.items()]
    return family, module, Residence(in_blocks, others, small, device)


def _layer(name: str, stored: Weight, precision: Precision, device: torch.device) -> Layer:
    through = kept = stored.data.dtype
    if stored.format in FORMATS and through not in FORMATS[stored.format].dtypes:
        through = kept = FORMATS[stored.format].dtypes[0]
    elif stored.format is None and (precision.storage in FP8 or through not in FP8):
        through = precision.storage
        kept = through if through.itemsize < precision.compute.itemsize else precision.compute
    packed = Packed(stored, kept, precision.fast, device) if stored.format or kept in FP8 else None
    return Layer(name, stored, through, kept, precision.compute, packed)


def _install(module: nn.Module, layer: Layer, places: Mapping[str, tuple[Rows, ...]]) -> None:
    fused = Fused(layer, len(places))
    for path, rows in places.items():
        module.set_submodule(path, layer if len(places) == len(rows) == 1 else Part(fused, rows))


def _activate_in_place(module: nn.Module) -> None:
    """A feed-forward's hidden layer is the largest tensor of a step. diffusers' GELU makes a second one."""
    for layer in module.modules():
        if isinstance(layer, GELU):
            layer.gelu = functools.partial(torch.ops.aten.gelu_, approximate=layer.approximate)


def footprint(residence: Residence, compute: torch.dtype) -> Footprint:
    movable = [unit.size for unit in residence.units if unit.is_movable]
    fixed = [unit.size for unit in residence.units if not unit.is_movable]
    layers = residence.layers.values()
    width = Counter(layer.in_features for layer in layers).most_common(1)[0][0]
    unpacked = max((layer.in_features * layer.out_features for layer in layers if layer.packed), default=0)
    return Footprint(
        fixed=sum(fixed) + sum(each.size for each in residence.small.values()),
        movable=sum(movable),
        largest_unit=max(movable),
        unpacking=2 * unpacked * compute.itemsize,
        # A feed-forward's hidden layer, its gate or its rounded copy, and about eight tensors of the model's width.
        token=(2 * max(layer.in_features for layer in layers) + 8 * width) * compute.itemsize,
    )
