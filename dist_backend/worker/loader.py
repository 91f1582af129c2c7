"""From a file's header to a model whose layers know where their weights are. No weight is read here."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import torch
from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from torch import nn

from ..models.families import build_on_meta
from ..models.families.record import Family
from ..parallel.group import Group
from ..parallel.tensor import share_block, share_gates
from ..planning.cost import ModelShape
from ..utils.requirements import require
from ..weights.formats import FORMATS
from ..weights.header import FP8, Header, Weight, short_name
from ..weights.keymap import Rows, rename
from ..weights.quantisation import PLAIN_FP8, QuantMethod
from ..weights.store.linear import FusedLinear, LinearSlice, StoredLinear
from ..weights.store.parallel_linear import ParallelLinear
from ..weights.store.replicated import ReplicatedWeight
from ..weights.store.unit import FetchUnit
from ..weights.store.weight_store import WeightStore
from ..weights.tensor_shard import TensorShard
from .sizes import shape_of

# By name, the rows of the file's tensors that a parameter is made of.
_RowsByName = Mapping[str, tuple[Rows, ...]]


@dataclass(frozen=True)
class Dtypes:
    # The dtypes that ComfyUI would store the weights in, and compute in.
    storage: torch.dtype
    compute: torch.dtype
    # The formats whose fast kernels may be used.
    fast: Collection[str] = ()
    # As in `ModelSpec`.
    by_name: Mapping[str, torch.dtype] = field(default_factory=dict)
    is_dynamic: bool = False


@dataclass(frozen=True)
class BuiltModel:
    family: Family
    module: nn.Module
    store: WeightStore
    shape: ModelShape
    # The numbers of this stage's blocks, and the name of every weight in the file, kept here or not.
    own_blocks: range
    names: Collection[str]


def blocks_of(family: Family, module: nn.Module) -> dict[str, nn.Module]:
    stacks = [(stack, module.get_submodule(stack)) for stack in family.stacks]
    return {f"{stack}.{number}": block for stack, each in stacks for number, block in each.named_children()}


def build_model(
    header: Header,
    precision: Dtypes,
    device: torch.device,
    tensor: Group | None = None,
    choose_blocks: Callable[[int], range] = range,
) -> BuiltModel:
    """`tensor` is the tensor-parallel group. `choose_blocks` gives this stage's blocks, from how many there are."""
    family, module, rows = build_on_meta(header)
    if family.least_kitchen:
        require("comfy-kitchen", family.least_kitchen, f"{short_name(header.path)}, a {family.name} model,")
    precise, blocks = family.keep_fp32(module), blocks_of(family, module)
    shape, own_blocks = shape_of(family, blocks, precision.compute.itemsize), choose_blocks(len(blocks))
    layers: dict[str, list[StoredLinear]] = {name: [] for number, name in enumerate(blocks) if number in own_blocks}
    cuts = _cuts(header, family, blocks, rows, tensor) if tensor and tensor.size > 1 else {}
    targets: dict[str, list[str]] = {}
    for name, parts in rows.items():
        targets.setdefault(parts[0].source, []).append(name)
    linears = {name: each for name, each in module.named_modules() if isinstance(each, nn.Linear)}
    installed: dict[str, nn.Module] = {}
    small, by_name = {}, {rename(name, family.keys): each for name, each in precision.by_name.items()}
    # Matrices first: a bias needs its layer.
    for source, names in sorted(targets.items(), key=lambda item: item[1][0].endswith(".bias")):
        block = next((name for name in blocks if names[0].startswith(f"{name}.")), None)
        if block and block not in layers:
            continue
        path, _, attribute = names[0].rpartition(".")
        stored, own = header.entries[source], precision
        if any(fnmatchcase(names[0], pattern) for pattern in precise):
            own = replace(precision, storage=torch.float32, compute=torch.float32)
        elif path in linears and header.is_quantised:
            # In a quantised file, ComfyUI's linear layers take no notice of `weight_dtype`.
            own = replace(precision, storage=precision.compute)
        if stored.format is None:
            own = replace(own, storage=by_name.get(rename(source, family.keys), own.storage))
        if path in linears and attribute == "weight":
            paths = [name.removesuffix(".weight") for name in names]
            sides = sum(linears[each].out_features for each in paths), linears[path].in_features
            installed[path] = layer = _layer(
                source, replace(stored, shape=sides), own, device, cuts.get(source), tensor
            )
            _install(module, layer, {each: rows[f"{each}.weight"] for each in paths}, cuts.get(source), bool(block))
            layers.setdefault(block or path, []).append(layer)
        else:
            owner = installed[path] if path in linears else module.get_submodule(path)
            small[source] = ReplicatedWeight(owner, attribute, stored, own.storage, own.compute)
    _trim_feed_forwards(module.requires_grad_(False).eval())
    share_gates(module)
    in_blocks = [
        (each, FetchUnit(name, layers.pop(name), is_block=True)) for name, each in blocks.items() if name in layers
    ]
    others = [FetchUnit(name, each, is_block=False) for name, each in layers.items()]
    return BuiltModel(family, module, WeightStore(in_blocks, others, small, device), shape, own_blocks, targets)


def _cuts(
    header: Header, family: Family, blocks: Mapping[str, nn.Module], rows: _RowsByName, group: Group
) -> dict[str, TensorShard]:
    """The tensor-parallel shards of every stage's blocks, so that all workers refuse a model that any one must."""

    def locate(block: str, layer: str) -> tuple[str, Weight, int]:
        part = min(rows[f"{block}.{layer}.weight"], key=lambda each: each.start)
        return part.source, header.entries[part.source], part.start

    cuts: dict[str, TensorShard] = {}
    for name, block in blocks.items():
        cuts |= share_block(block, family.stacks[name.rpartition(".")[0]], functools.partial(locate, name), group)
    return cuts


def _layer(
    name: str, stored: Weight, precision: Dtypes, device: torch.device, cut: TensorShard | None, tensor: Group | None
) -> StoredLinear:
    through = kept = stored.data.dtype
    if stored.format in FORMATS and through not in FORMATS[stored.format].dtypes:
        through = kept = FORMATS[stored.format].dtypes[0]
    elif stored.format is None and (precision.storage in FP8 or through not in FP8):
        through = precision.storage
        kept = through if through.itemsize < precision.compute.itemsize else precision.compute
    here = replace(stored, shape=cut.shape(stored.shape)) if cut else stored
    # Under dynamic VRAM, ComfyUI multiplies in plain fp8 only if the file has the weight so.
    is_converted = precision.is_dynamic and stored.data.dtype != kept
    fast = [each for each in precision.fast if not (each == PLAIN_FP8 and is_converted)]
    quant = QuantMethod(here, kept, fast, device) if stored.format or kept in FP8 else None
    arguments = name, stored, through, kept, precision.compute, quant, precision.storage
    return ParallelLinear(cut, tensor.all_reduce, *arguments) if cut and tensor else StoredLinear(*arguments)


def _install(
    module: nn.Module, layer: StoredLinear, by_path: _RowsByName, cut: TensorShard | None, is_in_block: bool
) -> None:
    fused = FusedLinear(layer, len(by_path))
    for path, rows in by_path.items():
        if cut and not cut.joins:
            rows = tuple(Rows(each.source, cut.local(each.start), cut.local(each.stop)) for each in rows)
        module.set_submodule(path, layer if len(by_path) == len(rows) == 1 else LinearSlice(fused, rows, is_in_block))


def _trim_feed_forwards(module: nn.Module) -> None:
    """Make GELU work in place: diffusers' copies the feed-forward's hidden layer, the largest tensor of a step."""
    for layer in list(module.modules()):
        if isinstance(layer, FeedForward) and isinstance(layer.net[1], nn.Dropout):
            # Dropout does nothing at inference. The other layers keep their names.
            delattr(layer.net, "1")
        if isinstance(layer, GELU):
            layer.gelu = functools.partial(torch._C._nn.gelu_, approximate=layer.approximate)  # type: ignore[attr-defined]
