"""Tensor parallel: linear layers whose outputs, or whose inputs, are shared out by feature.

A layer with a whole input computes some of its outputs. The operations after it then run on those features, and a
layer that is given such a tensor takes the matching columns and sums its result with the other workers'.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from .dispatcher import Role, one_step
from .partition import Axis, Level, Partition, Sharding
from .rules import whole
from .tensor import Memory, ShardedTensor, dense, local_part, sharding_of

# What is taken as one head until an attention has been seen, if the layer has that many features for each worker.
_USUAL_HEAD = 128


class CutLayers(Protocol):
    """The weights, as tensor parallel needs them. A cut is a sharding of a matrix of `[outputs, inputs]`."""

    def can_cut(self, layer: Any, cut: Sharding) -> bool: ...

    def call_cut(self, call: Callable[..., Tensor], layer: Any, cut: Sharding, x: Tensor) -> Tensor:
        """`call(layer, x)`, with this worker's part of the layer's weights."""


class TensorParallel:
    def __init__(self) -> None:
        # The heads of the first attention, and their width. Outputs are shared out so that no head is cut.
        self.heads: tuple[int, int] | None = None

    def linear(
        self, axis: Axis, weights: CutLayers, call: Callable[..., Tensor], layer: Any, stays: bool, x: Tensor
    ) -> Tensor:
        """`call(layer, x)`. Unless it `stays` sharded, the result is whole."""
        held = sharding_of(x)
        if held and _can_cut(weights, layer, cut := Sharding(1, held.partition)):
            part = one_step(Role.LAYER, weights.call_cut, call, layer, cut, local_part(x, held, "linear"))
            return one_step(Role.EXCHANGE, axis.group.all_reduce, part)
        x, partition = whole(x.gathered("a linear layer")) if type(x) is ShardedTensor else x, self._by(axis, layer)
        if not _can_cut(weights, layer, cut := Sharding(0, partition)):
            return one_step(Role.LAYER, call, layer, x)
        part = one_step(Role.LAYER, weights.call_cut, call, layer, cut, x)
        geometry = dense((*x.shape[:-1], layer.out_features), part.dtype)
        out = ShardedTensor(part, Sharding(x.ndim - 1, partition), geometry, Memory())
        return out if stays and not held else out.gathered("a linear layer")

    def _by(self, axis: Axis, layer: Any) -> Partition:
        """Heads go to the workers in turn, so the parts of a fused layer are all shared out alike."""
        size, features = axis.group.size, layer.out_features
        heads, width = self.heads or (size, _USUAL_HEAD)
        if heads < size or features < size * width:
            return Partition.shared_out(axis, features)
        return Partition.of(axis, np.arange(features) // width % heads % size)


def _can_cut(weights: CutLayers, layer: Any, cut: Sharding) -> bool:
    return all(cut.partition.counts) and one_step(Role.LOOKUP, weights.can_cut, layer, cut)


def feature_sharding(tensor: Tensor) -> Sharding | None:
    while type(tensor) is ShardedTensor and tensor.sharding:
        if tensor.sharding.partition.axis.level is Level.FEATURES:
            return tensor.sharding
        tensor = tensor.local
    return None


def own_features(tensor: Tensor, wanted: Sharding | None) -> Tensor:
    """This worker's part along that dim, or with None all the features. Its rows and tokens stay sharded."""
    outer = sharding_of(tensor)
    if outer is None or outer.partition.axis.level is Level.FEATURES:
        return local_part(tensor, wanted, "attention")
    local = own_features(local_part(tensor, outer, "attention"), wanted)
    shape = wanted.local_shape(tensor.shape) if wanted else tensor.shape
    return ShardedTensor(local, outer, dense(shape, tensor.dtype), Memory(Memory()))
