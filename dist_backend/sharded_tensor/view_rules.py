"""The rules for operations that give another view of a tensor's memory."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from .partition import Partition, Sharding
from .rules import Call, Strategy, along_others, rule


def _moved(call: Call, dim: int, **changes: object) -> Strategy:
    """The same partition, now along `dim` of each output."""
    found = call.shardings[id(call.first)]
    return Strategy({id(call.first): found}, [Sharding(dim, found.partition)] * len(call.outputs), changes)


def _dim(call: Call) -> int:
    return call.shardings[id(call.first)].dim


@rule("permute transpose t")
def _permute(call: Call) -> Strategy | None:
    order = list(range(ndim := call.first.ndim))
    if "dims" in call.arguments:
        order = [dim % ndim for dim in call["dims"]]
    else:
        one, other = call.arguments.get("dim0", 0), call.arguments.get("dim1", -1)
        order[one], order[other] = order[other], order[one]
    return _moved(call, order.index(_dim(call)))


@rule("unsqueeze")
def _unsqueeze(call: Call) -> Strategy | None:
    return _moved(call, _dim(call) + (call["dim"] % call.result.ndim <= _dim(call)))


@rule("select unbind")
def _select(call: Call) -> Strategy | None:
    dim = call["dim"] % call.first.ndim
    return None if dim == _dim(call) else _moved(call, _dim(call) - (dim < _dim(call)))


@rule("expand")
def _expand(call: Call) -> Strategy | None:
    dim = _dim(call) + call.result.ndim - call.first.ndim
    if call.result.shape[dim] != call.first.shape[_dim(call)]:
        return None
    return _moved(call, dim, size=[-1 if at == dim else size for at, size in enumerate(call.result.shape)])


@rule("view_as_real")
def _view_as_real(call: Call) -> Strategy | None:
    return _moved(call, _dim(call))


@rule("view_as_complex")
def _view_as_complex(call: Call) -> Strategy | None:
    return along_others(call, [-1])


@rule("slice")
def _slice(call: Call) -> Strategy | None:
    found = call.shardings[id(call.first)]
    if call["dim"] % call.first.ndim != found.dim:
        return _moved(call, found.dim)
    start, stop, step = slice(call["start"], call["end"], call["step"]).indices(call.first.shape[found.dim])
    if step != 1:
        return None
    old = found.partition
    changes = {"start": old.held_before(start), "end": old.held_before(stop)}
    new = Partition.of(call.axis, old.owners[start:stop])
    return Strategy({id(call.first): found}, [Sharding(found.dim, new)], changes)


@rule("split split_with_sizes unsafe_split")
def _split(call: Call) -> Strategy | None:
    found = call.shardings[id(call.first)]
    if call["dim"] % call.first.ndim != found.dim:
        return _moved(call, found.dim)
    edges = itertools.accumulate((each.shape[found.dim] for each in call.outputs), initial=0)
    parts = [Partition.of(call.axis, found.partition.owners[start:stop]) for start, stop in itertools.pairwise(edges)]
    counts, outputs = [each.count for each in parts], [Sharding(found.dim, each) for each in parts]
    return Strategy({id(call.first): found}, [*outputs], run=lambda local: local.split_with_sizes(counts, found.dim))


@rule("view _unsafe_view _reshape_alias squeeze")
def _reshape(call: Call) -> Strategy | None:
    if "dtype" in call.arguments:
        return along_others(call, [-1])
    old = call.shardings[id(call.first)]
    new = reshaped(old, call.first.shape, call.result.shape)
    if new is None:
        return None
    shape = new.local_shape(call.result.shape)

    def run(local: Tensor) -> Tensor:
        # It copies where a worker's strides allow no view. `ShardedTensor` then makes the result read-only.
        return local.reshape(shape)

    return Strategy({id(call.first): old}, [new], run=run)


def reshaped(old: Sharding, before: Sequence[int], after: Sequence[int]) -> Sharding | None:
    """The sharding under which every element stays with its worker, if one dim of the new shape can have it."""
    if not math.prod(before):
        return None
    axis, length = old.partition.axis, before[old.dim]
    inner = math.prod(before[old.dim + 1 :])
    for dim in sorted(range(len(after)), key=lambda dim: after[dim] != length):
        new_inner = math.prod(after[dim + 1 :])
        if (after[dim], new_inner) == (length, inner):
            return Sharding(dim, old.partition)
        # Owners are written out for the elements of one period of both dims, in steps that cross neither.
        step, period = math.gcd(inner, new_inner), math.lcm(length * inner, after[dim] * new_inner)
        if after[dim] == 1 or after[dim] * new_inner <= inner or new_inner >= length * inner:
            continue
        owners = np.tile(np.repeat(old.partition.owners, inner // step), period // (length * inner))
        owners = owners.reshape(-1, after[dim], new_inner // step)
        if (owners == owners[:1, :, :1]).all():
            return Sharding(dim, Partition.of(axis, owners[0, :, 0]))
    return None
