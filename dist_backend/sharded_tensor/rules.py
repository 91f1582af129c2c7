"""For each torch operation that can run on a worker's own part: how its inputs and outputs are sharded.

A rule is given a `Call` on meta tensors of the whole shapes, and returns a `Strategy`, or None to have the inputs
gathered. It runs once for each set of shapes, and must decide alike on every worker.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .dispatcher import Role, one_step, refuse_recording
from .partition import FEWEST_TOKENS, Axis, Partition, Sharding

aten = torch.ops.aten


@dataclass
class Call:
    op: Any
    # By the names in the operation's schema, with and without its defaults.
    arguments: dict[str, Any]
    given: dict[str, Any]
    result: Any
    tensors: list[Tensor]
    # By the `id` of the meta tensor.
    shardings: dict[int, Sharding]
    axis: Axis

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def sharding(self, tensor: Tensor) -> Sharding | None:
        return self.shardings.get(id(tensor))

    @property
    def first(self) -> Tensor:
        return self.tensors[0]

    @property
    def outputs(self) -> list[Tensor]:
        return list(self.result) if isinstance(self.result, list | tuple) else [self.result] * (self.result is not None)


@dataclass
class Strategy:
    # By the `id` of the meta tensor. An input that is not listed is needed whole.
    inputs: dict[int, Sharding]
    # One for each output, or None where every worker gets the whole.
    outputs: list[Sharding | None]
    # Arguments that differ for the local call, such as sizes.
    changes: dict[str, Any] = field(default_factory=dict)
    # Takes the local tensors, and runs in place of the operation.
    run: Callable[..., Any] | None = None
    # Whether the output's sharding depends on values. `run` then returns it after the output.
    is_found_by_running: bool = False


Rule = Callable[[Call], Strategy | None]
_RULES: dict[str, Rule] = {}
# For operations that torch cannot run on meta tensors.
META_KERNELS: dict[Any, Callable[..., Any]] = {}


def rule_for(op: Any) -> Rule | None:
    """Rules are found by the operation's name, and an in-place operation has that of its plain form."""
    name = op.name().partition(".")[0].removeprefix("aten::")
    if found := _RULES.get(name) or _RULES.get(name.removesuffix("_")):
        return found
    is_pointwise = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return _pointwise if is_pointwise else None


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def broadcast(call: Call, tensors: Iterable[Tensor], ndim: int, whole: int = 0) -> tuple[Sharding, dict] | None:
    """Shard `tensors` alike, as broadcasting to `ndim` dims lines them up. The last `whole` dims cannot be sharded."""
    tensors = list(tensors)
    shape = [max((each.shape[at] for each in tensors if each.ndim >= -at), default=1) for at in range(-ndim, 0)]
    candidates = [
        (each, Sharding(found.dim + ndim - each.ndim, found.partition))
        for each in tensors
        if (found := call.sharding(each)) and found.dim < each.ndim - whole
        if each.shape[found.dim] == shape[found.dim - each.ndim]
    ]
    if not candidates:
        return None
    # What is written to stays where it is. Otherwise the largest does.
    written = call.arguments.get("out", call.first) if call.op._schema.is_mutable else None
    _, chosen = max(candidates, key=lambda each: (each[0] is written, each[0].numel()))
    from_end, length = chosen.dim - ndim, len(chosen.partition.owners)
    along = (each for each in tensors if each.ndim >= -from_end and each.shape[from_end] == length)
    return chosen, {id(each): Sharding(each.ndim + from_end, chosen.partition) for each in along}


def _elementwise(call: Call, tensors: Iterable[Tensor], whole: int = 0) -> Strategy | None:
    found = broadcast(call, tensors, (call.outputs or call.tensors)[0].ndim, whole)
    return found and Strategy(found[1], [found[0]] * len(call.outputs))


@rule("_to_copy clone copy fill zero alias detach lift_fresh masked_fill where lerp addcmul addcdiv nan_to_num clamp")
@rule("empty_like zeros_like ones_like full_like gelu silu mish softplus leaky_relu elu hardtanh hardswish polar")
@rule("complex _conj floor_divide clamp_min clamp_max add sub mul div pow sigmoid tanh relu neg exp rsqrt sqrt")
def _pointwise(call: Call) -> Strategy | None:
    return _elementwise(call, call.tensors)


def along_others(call: Call, dims: Iterable[int]) -> Strategy | None:
    """For an operation that mixes only these dims of its first input, and keeps the others where they are."""
    found = call.sharding(call.first)
    if not found or found.dim in {dim % call.first.ndim for dim in dims}:
        return None
    return Strategy({id(call.first): found}, [found] * len(call.outputs))


@rule("linear comfy_kitchen::int8_linear glu")
def _last_dim(call: Call) -> Strategy | None:
    return along_others(call, [call.arguments.get("dim", -1)])


@rule("layer_norm native_layer_norm _fused_rms_norm")
def _norm(call: Call) -> Strategy | None:
    return along_others(call, range(-len(call["normalized_shape"]), 0))


@rule("rms_norm")
def _rms_norm(call: Call) -> Strategy | None:
    """Wan's and LTX's span all the heads, of which a worker has only some under tensor parallel or `hidden`."""
    found, width = call.sharding(call.first), call.first.shape[-1]
    is_across = found and found.dim == call.first.ndim - 1 and len(call["normalized_shape"]) == 1
    if not (found and is_across):
        return _norm(call)
    dtype, group = call.result.dtype, call.axis.group
    exact = torch.promote_types(dtype, torch.float32)
    eps = torch.finfo(exact).eps if call["eps"] is None else call["eps"]

    def run(x: Tensor, weight: Tensor | None = None) -> Tensor:
        squares = one_step(Role.EXCHANGE, group.all_gather, x.to(exact).square().sum(-1, keepdim=True)).sum(0)
        x = x * (squares / width + eps).rsqrt()
        return (x if weight is None else x * weight).to(dtype)

    inputs = {id(each): Sharding(each.ndim - 1, found.partition) for each in call.tensors}
    return Strategy(inputs, [found], run=run)


@rule("_softmax _log_softmax _safe_softmax cumsum sort topk flip roll")
def _given_dims(call: Call) -> Strategy | None:
    dims = call.arguments.get("dims", [call.arguments.get("dim")])
    return along_others(call, dims) if dims else None


@rule("index_select")
def _index_select(call: Call) -> Strategy | None:
    source, index, dim = call["self"], call["index"], call["dim"] % call.first.ndim
    if not call.sharding(source) and (found := call.sharding(index)):
        return Strategy({id(index): found}, [Sharding(dim, found.partition)])
    return along_others(call, [dim])


@rule("index")
def _index(call: Call) -> Strategy | None:
    """One list of positions, as sparse attention puts the tokens in tiles with. Each stays with its worker."""
    found, index = call.sharding(call.first), call.tensors[-1]
    if not found or len(call.tensors) != 2 or call.sharding(index) or index.ndim != 1 or index.itemsize == 1:
        return None
    if (dim := [each is index for each in call["indices"]].index(True)) != found.dim:
        return along_others(call, [dim])
    if len(index) < FEWEST_TOKENS:
        return None
    axis, owners = call.axis, found.partition.owners
    places = np.cumsum(owners == axis.group.rank) - 1

    def run(local: Tensor, index: Tensor) -> tuple[Tensor, Sharding]:
        refuse_recording("picks tokens by an index")
        positions = index.numpy(force=True)
        own = torch.from_numpy(places[positions[owners[positions] == axis.group.rank]]).to(local.device)
        return local.index_select(dim, own), Sharding(dim, Partition.of(axis, owners[positions]))

    return Strategy({id(call.first): found}, [None], run=run, is_found_by_running=True)


@rule("comfy_kitchen::adaln comfy_kitchen::rms_adaln")
def _modulated_norm(call: Call) -> Strategy | None:
    return _elementwise(call, call.tensors, whole=1)


@rule(
    " ".join(
        f"comfy_kitchen::{kind}_rope{layout}{count}"
        for kind in ("apply", "rms")
        for layout in ("", "_split_half")
        for count in ("", "1")
    )
)
def _rope(call: Call) -> Strategy | None:
    """The table has the leading dims of the queries, or 1, and then `[pairs, 2, 2]` for their last."""
    table, first, found = call["freqs_cis"], call.first, call.sharding(call.first)
    if not found or not all(found.partition.counts) or found.dim == first.ndim - 1 or table.ndim > first.ndim + 2:
        return None
    turned, length = call.tensors[: [each is table for each in call.tensors].index(True)], first.shape[found.dim]
    at = found.dim - (first.ndim + 2 - table.ndim)
    if any(each.shape[found.dim] != length for each in turned) or (at >= 0 and table.shape[at] not in (1, length)):
        return None
    inputs = {id(each): found for each in turned}
    if at >= 0 and table.shape[at] == length:
        inputs[id(table)] = Sharding(at, found.partition)
    return Strategy(inputs, [found] * len(call.outputs))


@rule("mm bmm addmm baddbmm")
def _matrix_product(call: Call) -> Strategy | None:
    *added, left, right = call.tensors
    ndim = left.ndim
    for tensor, other, summed in ((left, right, ndim - 1), (right, left, ndim - 2)):
        if (found := call.sharding(tensor)) and found.dim != summed:
            inputs = {id(tensor): found} | ({id(other): found} if found.dim < ndim - 2 else {})
            for each in added:
                if (at := found.dim - ndim + each.ndim) >= 0 and each.shape[at] == tensor.shape[found.dim]:
                    inputs[id(each)] = Sharding(at, found.partition)
            return Strategy(inputs, [found])
    return None


@rule("sum mean amax amin var std var_mean std_mean linalg_vector_norm max min any all")
def _reduction(call: Call) -> Strategy | None:
    first, found = call.first, call.sharding(call.first)
    if "other" in call.arguments:
        return _pointwise(call)
    if not found or len(call.tensors) > 1:
        return None
    given = call.arguments.get("dim")
    dims = sorted({dim % first.ndim for dim in ([given] if isinstance(given, int) else given or range(first.ndim))})
    if found.dim not in dims:
        dim = found.dim - sum(each < found.dim for each in dims) * (not call.arguments.get("keepdim"))
        return Strategy({id(first): found}, [Sharding(dim, found.partition)] * len(call.outputs))
    name, result = call.op.overloadpacket.__name__, call.result
    if name not in ("sum", "mean") or not result.is_floating_point() or not first.is_floating_point():
        return None
    shape, dtype, count = result.shape, result.dtype, math.prod(first.shape[dim] for dim in dims)
    group, exact = call.axis.group, torch.promote_types(dtype, torch.float32)

    def total(local: Tensor) -> Tensor:
        # Every worker adds the same parts in the same order, so a cache that tests the sum decides alike on all.
        parts = one_step(Role.EXCHANGE, group.all_gather, whole(local.sum(dims, dtype=exact))).sum(0)
        return (parts / count if name == "mean" else parts).to(dtype).view(shape)

    return Strategy({id(first): found}, [None], run=total)


def whole(tensor: Tensor) -> Tensor:
    """The tensor with all its positions, whether it was sharded or not."""
    while hasattr(tensor, "gathered"):
        tensor = tensor.gathered()
    return tensor


@rule("cat")
def _cat(call: Call) -> Strategy | None:
    dim, tensors = call["dim"] % call.result.ndim, [each for each in call["tensors"] if each.shape != (0,)]
    found = call.sharding(max(filter(call.sharding, tensors), key=Tensor.numel, default=call.first))
    if not found:
        return None
    if found.dim != dim:
        return Strategy({id(each): found for each in tensors}, [found])
    inputs = {}
    for each in tensors:
        own = call.sharding(each)
        is_cut = own and own.dim == dim
        inputs[id(each)] = own if own and is_cut else Sharding(dim, Partition.shared_out(call.axis, each.shape[dim]))
    owners = np.concatenate([each.partition.owners for each in inputs.values()])
    return Strategy(inputs, [Sharding(dim, Partition.of(call.axis, owners))])


@rule("stack")
def _stack(call: Call) -> Strategy | None:
    found = next(filter(None, map(call.sharding, call.tensors)))
    dim = found.dim + (call["dim"] % call.result.ndim <= found.dim)
    return Strategy({id(each): found for each in call.tensors}, [Sharding(dim, found.partition)])


@rule("repeat")
def _repeat(call: Call) -> Strategy | None:
    found = call.shardings[id(call.first)]
    dim = found.dim + call.result.ndim - call.first.ndim
    owners = np.tile(found.partition.owners, call["repeats"][dim])
    return Strategy({id(call.first): found}, [Sharding(dim, Partition.of(call.axis, owners))])


@rule("new_empty new_zeros new_ones new_full")
def _new(call: Call) -> Strategy | None:
    """Only the dtype and the device are read."""
    return Strategy({id(call.first): call.shardings[id(call.first)]}, [None])
