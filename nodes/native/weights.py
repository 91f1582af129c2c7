"""A worker's copy of a model's weights. Wherever they are placed, their values are those of stock with room enough."""

import functools
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from ...dist_backend.planning.placement import Footprint
from ...dist_backend.sharded_tensor.blocks import blocks_in, is_linear, staged_blocks
from ...dist_backend.sharded_tensor.dispatcher import Role, one_step
from ...dist_backend.weights.store.layer_store import Checkpoint, LayerStore, OwnPlacement
from ...dist_backend.weights.store.packed_layer import Values
from ...dist_backend.worker.cut_layers import CutLayers
from .calls import Weights, arranged_as
from .gguf_weights import with_patches_apart
from .movable_layer import MovableLayer
from .stock_layer import StockLayer, is_by_token, layers_of

# Where a layer keeps a function that gives its weight and bias on the device, if those are not its own parameters.
# It takes the dtype that the layer computes in.
FETCH = "_parallel_dit_fetch"
Loads = list[Callable[[], None]]


def with_fetched_weights(cast_bias_weight: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function through which each of ComfyUI's layers gets its weights when it is not simply loaded."""

    @functools.wraps(cast_bias_weight)
    def cast(layer: Any, input: Any = None, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if FETCH not in vars(layer):
            return cast_bias_weight(layer, input, dtype, *args, **kwargs)
        usual, compute = dict(layer._parameters), kwargs.get("compute_dtype") or dtype or getattr(input, "dtype", None)
        layer._parameters.update(one_step(Role.LOOKUP, _fetch, layer, compute))
        try:
            return cast_bias_weight(layer, input, dtype, *args, **kwargs)
        finally:
            layer._parameters.update(usual)

    return cast


def _fetch(layer: nn.Module, compute: torch.dtype | None) -> Values:
    return vars(layer)[FETCH](compute)


class WorkerWeights:
    """What ComfyUI's two ways of loading share. Each loads the layers that are not sharded, offloaded or cut."""

    footprint: Footprint

    def __init__(self, weights: Weights, device: torch.device, parts: int) -> None:
        """Tensor parallel cuts the layers into so many `parts`."""
        self.source, self._device, self._parts, self.is_placed = weights, device, parts, False
        # It gives the weights the names that the patches have for them.
        self._holder = nn.Module()
        self._holder.diffusion_model, self._holder.others = weights.model, nn.ModuleList(weights.others)
        tables: list[dict[str, Any]] = [
            table for module, _ in weights.tree for table in (module._parameters, module._buffers)
        ]
        for table in () if weights.is_dynamic else tables:
            # Under --highvram, ComfyUI makes a patch's own model on its GPU.
            for name, each in table.items():
                if each is not None and each.is_cuda:
                    _move_to_host(table, name, each)
        # Putting these back frees the device with no copy to the host, where they are the file's own pages.
        self._unloaded = [(table, name, each, _data(each)) for table in tables for name, each in table.items()]
        self._owned = {*map(id, tables), *(id(each) for _, _, each, _ in self._unloaded if each is not None)}
        self._owned |= {id(data.untyped_storage()) for *_, data in self._unloaded if type(data) is Tensor}
        with arranged_as(weights.tree):
            self._patches, self._wrappers = with_patches_apart(self._holder, weights.patches, weights.weight_wrappers)
            found = layers_of(self._holder)
            self._layers = {each: StockLayer(name, each, self._patches, weights.is_dynamic) for name, each in found}
            self._movable = {
                each: self._as_movable(layer) for each, layer in self._layers.items() if self._can_move(layer)
            }
            self._make_store()
        self.cuts = CutLayers(self.store)
        # The layers that are not loaded as stock would load them.
        self._moved: set[nn.Module] = set()

    def _as_movable(self, layer: StockLayer) -> MovableLayer:
        dtypes = getattr(self.source.model, "dtype", None), self.source.manual_cast_dtype
        return MovableLayer(layer, self._device, layer.likely_compute_dtype(self._device, *dtypes))

    def _make_store(self) -> None:
        """A block's norms and the like stay on the device, and so does a layer that several blocks share."""
        blocks = {name: list(block.modules()) for name, block in blocks_in(self.source.model)}
        uses, movable = Counter(each for modules in blocks.values() for each in modules), self._movable
        in_blocks = {
            name: [movable[each] for each in modules if each in movable and is_linear(each) and uses[each] == 1]
            for name, modules in blocks.items()
        }
        others = {layer.stock.name: layer for each, layer in movable.items() if not uses[each] and layer.stock.is_large}
        self.store = LayerStore(in_blocks, others, self._device, staged_blocks(dict(blocks_in(self.source.model))))
        self._in_blocks = [each.module for layers in in_blocks.values() for each in layers]

    def _set_footprint(self, total: int) -> None:
        """`total` is the bytes of all the weights on the device."""
        fixed = total - sum(each.size for each in self.store.layers.values())
        scratch = max((each.scratch for each in self._movable.values()), default=0)
        self.footprint = self.store.footprint(max(0, fixed), scratch, self._parts)

    def _can_move(self, layer: StockLayer) -> bool:
        raise NotImplementedError

    @property
    def held_bytes(self) -> int:
        return self._own_bytes + self.store.held_bytes + self.cuts.held_bytes

    @property
    def _own_bytes(self) -> int:
        raise NotImplementedError

    def place(self, placement: OwnPlacement, checkpoint: Checkpoint) -> None:
        self.is_placed, was_placed = False, self.is_placed
        self.cuts.modules = {each for each in self._in_blocks if self._parts > 1 and self._may_cut(each)}
        self.cuts.uncut = {*self._in_blocks} - self.cuts.modules
        if (moved := self.store.arrange(placement) | {*self.cuts.modules}) != self._moved:
            self.cuts.release()
        with arranged_as(self.source.tree):
            rest = self._load(moved, placement, was_placed)
        self._moved = moved
        for each in moved:
            have_it_cast(each)
            vars(each)[FETCH] = functools.partial(self._values, self._movable[each])
        self.store.fill(checkpoint, rest)
        self.is_placed = True

    def _may_cut(self, layer: nn.Module) -> bool:
        name, weight = self._layers[layer].name, self._layers[layer].weights["weight"]
        is_wrapped = any(f"{name}.{key}" in self._wrappers for key in layer._parameters)
        return is_by_token(layer) and weight.shape == (layer.out_features, layer.in_features) and not is_wrapped

    def _load(self, moved: Collection[nn.Module], placement: OwnPlacement, was_placed: bool) -> Loads:
        """Load all but the `moved` layers, or return what does. Until then, `_moved` has those of the last time."""
        raise NotImplementedError

    def _values(self, layer: MovableLayer, compute: torch.dtype | None) -> Values:
        layer.compute = compute or layer.compute
        return self.cuts.values(layer.module)

    def release(self, wanted: float) -> None:
        """Take at least that many bytes off the device. `place` brings back only those."""
        wanted -= self.store.release(wanted)
        wanted -= self.cuts.release(wanted)
        if wanted > 0:
            with arranged_as(self.source.tree):
                self._release(wanted)

    def _release(self, wanted: float) -> None:
        raise NotImplementedError

    def apply_hooks(self, patches: dict[str, list[Any]] | None) -> bool:
        """Put a call's hook LoRAs in force, and return whether any weight has changed."""
        raise NotImplementedError

    def as_loaded(self, weight: Tensor) -> Tensor:
        """What code that reads this parameter would find in stock."""
        return weight

    def owns(self, value: object) -> bool:
        """Whether loading changes this object, so that the model must be unloaded before anything else does."""
        return id(value) in self._owned

    def _restore(self) -> None:
        """Put the modules back as they arrived."""
        for table, name, tensor, data in self._unloaded:
            table[name] = tensor
            if data is not None:
                tensor.data = data
        for module, _ in self.source.tree:
            vars(module).pop(FETCH, None)
            if hasattr(module, "prev_comfy_cast_weights"):
                module.comfy_cast_weights = vars(module).pop("prev_comfy_cast_weights")
        self.is_placed, self._moved = False, set()


def have_it_cast(layer: Any) -> None:
    vars(layer).setdefault("prev_comfy_cast_weights", layer.comfy_cast_weights)
    layer.comfy_cast_weights = True


def _data(tensor: Any) -> Tensor | None:
    """A quantised tensor is replaced when it moves, and any other has its data replaced."""
    return None if tensor is None or hasattr(tensor, "__tensor_flatten__") else tensor.data


def _move_to_host(table: dict[str, Any], name: str, tensor: Tensor) -> None:
    if _data(tensor) is None:
        table[name] = nn.Parameter(tensor.cpu(), requires_grad=False)
    else:
        tensor.data = tensor.data.cpu()
