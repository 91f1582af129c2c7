"""Sharding a tensor by rows and tokens, and running a linear layer on a worker's own."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .partition import FEWEST_TOKENS, Axis, Level, Partition, Sharding
from .rules import whole
from .tensor import Memory, ShardedTensor, dense, geometry_of, local_part, sharding_of


def token_count(tensor: Tensor) -> int:
    """Over all its rows."""
    return math.prod(tensor.shape[:-1])


def is_long(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and math.prod(tensor.shape[tensor.ndim > 2 : -1]) >= FEWEST_TOKENS


def shard_tokens(tensor: Tensor, rows: Axis | None, sequence: Axis | None, as_copy: bool) -> Tensor:
    """The tensor itself if no axis cuts it. Without `as_copy` it shares the memory, and may only be read."""
    # The longest dim that is neither the batch nor the features.
    dim, shardings = max(range(tensor.ndim > 2, tensor.ndim - 1), key=tensor.shape.__getitem__), []
    if rows and dim and len(tensor) >= rows.group.size:
        shardings.append(Sharding(0, Partition.shared_out(rows, len(tensor))))
    if sequence:
        shardings.append(Sharding(dim, Partition.shared_out(sequence, tensor.shape[dim])))
    return _nested(tensor, shardings, as_copy) if shardings else tensor


def _nested(tensor: Tensor, shardings: list[Sharding], as_copy: bool) -> Tensor:
    if not shardings:
        return tensor.clone() if as_copy else tensor
    local = _nested(shardings[0].partition.cut(tensor, shardings[0].dim), shardings[1:], as_copy)
    return ShardedTensor(local, shardings[0], geometry_of(tensor), Memory(None if as_copy else Memory()))


def on_own_tokens(layer: Callable[..., Tensor], x: Tensor, *others: Any) -> Tensor:
    """Call `layer` on a plain tensor, or under tensor parallel on one that is sharded by features alone.

    Tensors among the `others`, such as a residual, line up with `x` as in broadcasting.
    """
    sharding = sharding_of(x)
    if sharding and sharding.dim < x.ndim - 1:
        parts = (_lined_up(each, x, sharding) for each in others)
        out = on_own_tokens(layer, local_part(x, sharding, "linear"), *parts)
        return ShardedTensor(out, sharding, dense((*x.shape[:-1], out.shape[-1]), out.dtype), Memory())
    if not (sharding and sharding.partition.axis.level is Level.FEATURES):
        x = _whole(x)
    given = list(map(_whole, others))
    if x.numel():
        return layer(x, *given)
    # A worker with no token. Kernels take no empty input, so one token of zeros shows the output's width and dtype.
    x, shape = x.new_zeros(1, x.shape[-1]), x.shape[:-1]
    given = [each.new_zeros(1, each.shape[-1]) if getattr(each, "ndim", 0) > 1 else each for each in given]
    return (out := layer(x, *given)).new_empty((*shape, out.shape[-1]))


def _whole(value: Any) -> Any:
    return whole(value.gathered("a linear layer")) if type(value) is ShardedTensor else value


def _lined_up(value: Any, x: Tensor, sharding: Sharding) -> Any:
    dim = sharding.dim - x.ndim + getattr(value, "ndim", 0)
    if not isinstance(value, Tensor) or dim < 0 or value.shape[dim] != x.shape[sharding.dim]:
        return value
    return local_part(value, Sharding(dim, sharding.partition), "linear")
