"""A worker's parts of the layers under tensor parallel. Each is cut as its first call shows that it should be."""

import math
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..sharded_tensor.partition import Sharding
from ..weights.store.layer_store import LayerStore
from ..weights.store.packed_layer import Form, Values, plain_tensors


class CutLayers:
    def __init__(self, store: LayerStore) -> None:
        self._store = store
        # The layers that may be cut. Those that the store does not fetch are kept here, as they were last used.
        self.modules: Collection[nn.Module] = ()
        self._kept: dict[nn.Module, tuple[Hashable, Values]] = {}
        self._is_exact: dict[Hashable, bool] = {}
        self._cuts: dict[nn.Module, Sharding] = {}
        # The blocks' layers that have to stay whole.
        self.uncut: set[nn.Module] = set()

    @property
    def held_bytes(self) -> int:
        return sum(_size(values) for _, values in self._kept.values())

    def release(self, wanted: float = math.inf) -> int:
        """Take that many bytes off the device, or all. Each layer is cut again at its next call."""
        freed = 0
        while self._kept and freed < wanted:
            freed += _size(self._kept.popitem()[1][1])
        return freed

    def is_plain(self, layer: nn.Module) -> bool:
        """Whether its inputs may be shared out. A quantised layer may scale a token by all its features."""
        return layer in self.modules and not self._store.forms(self._store.layers[layer])["weight"].subclass

    def can_cut(self, layer: nn.Module, cut: Sharding) -> bool:
        if layer not in self.modules:
            return False
        source = self._store.layers[layer]
        if (key := (source.kind, cut)) not in self._is_exact:
            self._is_exact[key] = self.is_plain(layer) or (cut.dim == 0 and _cuts_exactly(source.load()["weight"], cut))
        if cut.dim == 0 and not self._is_exact[key]:
            self.uncut.add(layer)
        return self._is_exact[key]

    def call_cut(self, call: Callable[..., Tensor], layer: Any, cut: Sharding, x: Tensor) -> Tensor:
        self._cuts[layer] = cut
        try:
            # A layer may shape a result of more dims by its whole weight.
            return call(layer, x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])
        finally:
            del self._cuts[layer]

    def values(self, layer: nn.Module) -> Values:
        """What the layer is to compute with now."""
        store, cut = self._store, self._cuts.get(layer)
        if layer not in self.modules or store.is_fetched(layer):
            return _part(store.values(layer), cut)
        if self._kept.get(layer, (None,))[0] != (version := (store.layers[layer].version, cut)):
            self._kept.pop(layer, None)
            self._kept[layer] = version, _part(store.values(layer), cut)
        return self._kept[layer][1]


def _size(values: Values) -> int:
    return sum(each.nbytes for tensor in values.values() for each in plain_tensors(tensor))


def _part(values: Values, cut: Sharding | None) -> Values:
    if cut is None:
        return values
    rank = cut.partition.axis.group.rank
    part = {"weight": _cut(values["weight"], cut, rank)}
    if (bias := values.get("bias")) is not None:
        part["bias"] = _cut(bias, cut, rank) if cut.dim == 0 else torch.zeros_like(bias) if rank else bias
    return part


def _cut(tensor: Tensor, cut: Sharding, rank: int) -> Tensor:
    """Of a quantised tensor's parts, those that are as long as it is are cut with it."""

    def own(each: Tensor) -> Tensor:
        if each.shape[cut.dim : cut.dim + 1] != tensor.shape[cut.dim : cut.dim + 1]:
            return each.clone()
        # Not every operation takes 8-bit floats.
        bits = each.view(torch.uint8) if each.itemsize == 1 else each
        return cut.partition.cut(bits, cut.dim, rank).clone(memory_format=torch.contiguous_format).view(each.dtype)

    form, shape = Form.of(tensor), tuple(cut.local_shape(tensor.shape, rank))
    context = tree_map(lambda each: shape if each == form.shape else each, form.context, is_leaf=_is_tuple)
    return form._replace(shape=shape, context=context).filled(map(own, plain_tensors(tensor)))


def _is_tuple(value: object) -> bool:
    return isinstance(value, tuple)


def _cuts_exactly(weight: Tensor, cut: Sharding) -> bool:
    """Whether every worker's part of a quantised matrix stands for just those rows of the whole."""
    values, ranks = weight.dequantize(), range(cut.partition.axis.group.size)
    try:
        return all(
            torch.equal(_cut(weight, cut, each).dequantize(), cut.partition.cut(values, 0, each)) for each in ranks
        )
    except (RuntimeError, ValueError, AssertionError, IndexError):
        # The format cannot have so few rows.
        return False
