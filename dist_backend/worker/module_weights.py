"""The weights of a torch module with no patch. Its blocks' `nn.Linear` layers can be sharded, offloaded or cut."""

import functools
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..sharded_tensor.blocks import blocks_in, staged_blocks
from ..sharded_tensor.dispatcher import Role, one_step
from ..weights.header import Stored
from ..weights.reader import read_tensor
from ..weights.store.layer_store import Checkpoint, LayerStore, OwnPlacement
from ..weights.store.packed_layer import Values, plain_tensors
from .cut_layers import CutLayers

# Where a `FetchedLinear` keeps the function that gives its weights.
FETCH = "_parallel_dit_values"


class FetchedLinear(nn.Linear):
    """The class that a layer has while its weights are not simply on the device."""

    weight = property(lambda self: _values_of(self)["weight"])  # type: ignore[assignment]
    bias = property(lambda self: _values_of(self).get("bias"))  # type: ignore[assignment]

    def forward(self, input: Tensor) -> Tensor:
        values = _values_of(self)
        return F.linear(input, values["weight"], values.get("bias"))


def _values_of(layer: nn.Module) -> Values:
    return one_step(Role.LOOKUP, _fetch, layer)


def _fetch(layer: nn.Module) -> Values:
    return vars(layer)[FETCH](layer)


class _Weight(NamedTuple):
    table: dict[str, Any]
    key: str
    # What the table holds while the weight is off the device. It has the values, unless they are `stored`.
    resting: Tensor
    stored: Stored | None
    dtype: torch.dtype

    @property
    def size(self) -> int:
        if hasattr(self.resting, "__tensor_flatten__"):
            return sum(each.nbytes for each in plain_tensors(self.resting))
        return self.resting.numel() * self.dtype.itemsize

    def load(self, device: torch.device) -> Tensor:
        return (read_tensor(self.stored, device) if self.stored else self.resting.to(device)).to(self.dtype)


class _Layer:
    version = None

    def __init__(self, module: nn.Module, weights: list[_Weight], device: torch.device) -> None:
        self.module, self._weights, self._device = module, weights, device
        self.size = sum(each.size for each in weights)
        self.kind: Hashable = tuple((each.key, each.resting.shape, each.dtype) for each in weights)

    def load(self) -> Values:
        return {each.key: each.load(self._device) for each in self._weights}

    def as_stored(self) -> None:
        return None


class ModuleWeights:
    def __init__(
        self,
        model: nn.Module,
        stored: Mapping[str, Stored],
        dtypes: Mapping[str, torch.dtype],
        device: torch.device,
        parts: int,
    ) -> None:
        """By their names, the weights that are to be read from a file, and those that are to be converted.

        Tensor parallel cuts the layers into so many `parts`.
        """
        self._device, self._parts, self.is_placed = device, parts, False
        self._weights: dict[nn.Module, list[_Weight]] = {}
        for path, module in model.named_modules():
            tables: list[dict[str, Any]] = [module._parameters, module._buffers]
            named = ((f"{path}.{key}".lstrip("."), table, key, each) for table in tables for key, each in table.items())
            self._weights[module] = [
                _Weight(table, key, each, stored.get(name), dtypes.get(name, each.dtype))
                for name, table, key, each in named
                if each is not None
            ]
        blocks = {
            name: [each for each in block.modules() if type(each) is nn.Linear] for name, block in blocks_in(model)
        }
        uses = Counter(each for layers in blocks.values() for each in layers)
        movable = {
            name: [_Layer(each, self._weights[each], device) for each in layers if uses[each] == 1]
            for name, layers in blocks.items()
        }
        self.store = LayerStore(movable, {}, device, staged_blocks(dict(blocks_in(model))))
        self.cuts = CutLayers(self.store)
        others = (weights for module, weights in self._weights.items() if module not in self.store.layers)
        self.footprint = self.store.footprint(sum(each.size for weights in others for each in weights), 0, parts)
        self._moved: set[nn.Module] = set()
        # By `id`.
        self._loaded: dict[int, _Weight] = {}

    @property
    def held_bytes(self) -> int:
        return self._own_bytes + self.store.held_bytes + self.cuts.held_bytes

    @functools.cached_property
    def _own_bytes(self) -> int:
        return sum(each.size for each in self._loaded.values())

    def place(self, placement: OwnPlacement, checkpoint: Checkpoint) -> None:
        self.is_placed = False
        self.cuts.modules = {*self.store.layers} if self._parts > 1 else set()
        if (moved := self.store.arrange(placement) | {*self.cuts.modules}) != self._moved:
            self.cuts.release()
        self._moved = moved
        for layer in self.store.layers:
            layer.__class__, vars(layer)[FETCH] = FetchedLinear if layer in moved else nn.Linear, self.cuts.values
            for each in self._weights[layer] if layer in moved else ():
                self._unload(each)
        kept = [each for module, weights in self._weights.items() if module not in moved for each in weights]
        self.store.fill(checkpoint, [functools.partial(self._load, each) for each in kept])
        self.is_placed = True

    def release(self, wanted: float) -> None:
        """Take at least that many bytes off the device. `place` brings back only those."""
        self.is_placed = False
        wanted -= self.store.release(wanted)
        wanted -= self.cuts.release(wanted)
        for each in reversed([*self._loaded.values()]):
            if wanted > 0:
                self._unload(each)
                wanted -= each.size

    def _load(self, weight: _Weight) -> None:
        if id(weight) not in self._loaded:
            vars(self).pop("_own_bytes", None)
            weight.table[weight.key], self._loaded[id(weight)] = weight.load(self._device), weight

    def _unload(self, weight: _Weight) -> None:
        vars(self).pop("_own_bytes", None)
        weight.table[weight.key] = weight.resting
        self._loaded.pop(id(weight), None)
