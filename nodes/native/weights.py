"""A worker's copy of a model's weights. Wherever they are placed, their values are those of stock with room enough."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .calls import Weights

# Where a layer keeps its `Fetch`, if the tensors to compute with are not its own parameters.
FETCH = "_parallel_dit_fetch"
# Takes the dtype that the layer computes in, and gives its weight and bias on the device.
Fetch = Callable[[torch.dtype | None], Mapping[str, Tensor]]


def with_fetched_weights(cast_bias_weight: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function through which each of ComfyUI's layers gets its weights when it is not simply loaded."""

    @functools.wraps(cast_bias_weight)
    def cast(layer: Any, input: Any = None, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (fetch := vars(layer).get(FETCH)) is None:
            return cast_bias_weight(layer, input, dtype, *args, **kwargs)
        usual = dict(layer._parameters)
        layer._parameters.update(fetch(kwargs.get("compute_dtype") or dtype or getattr(input, "dtype", None)))
        try:
            return cast_bias_weight(layer, input, dtype, *args, **kwargs)
        finally:
            layer._parameters.update(usual)

    return cast


class WorkerWeights:
    """What the two ways of loading share: a record of the modules as they arrived, to go back to."""

    total_bytes: int

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self.source, self._device, self.is_placed = weights, device, False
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

    @property
    def held_bytes(self) -> int:
        raise NotImplementedError

    def place(self, budget: float) -> None:
        """Put as much on the device as `budget` bytes hold. The rest is fetched as each layer runs."""
        raise NotImplementedError

    def release(self, wanted: float) -> None:
        """Take at least that many bytes off the device. `place` brings back only those."""
        raise NotImplementedError

    def apply_hooks(self, patches: dict[str, list[Any]] | None) -> bool:
        """Put a call's hook LoRAs in force, and return whether any weight has changed."""
        raise NotImplementedError

    def owns(self, value: object) -> bool:
        """Whether loading changes this object, so that the model must be unloaded before anything else does."""
        return id(value) in self._owned

    def evict(self) -> None:
        for table, name, tensor, data in self._unloaded:
            table[name] = tensor
            if data is not None:
                tensor.data = data
        for module, _ in self.source.tree:
            vars(module).pop(FETCH, None)
            if hasattr(module, "prev_comfy_cast_weights"):
                module.comfy_cast_weights = vars(module).pop("prev_comfy_cast_weights")
        self.is_placed = False


def _data(tensor: Any) -> Tensor | None:
    """A quantised tensor is replaced when it moves, and any other has its data replaced."""
    return None if tensor is None or hasattr(tensor, "__tensor_flatten__") else tensor.data


def _move_to_host(table: dict[str, Any], name: str, tensor: Tensor) -> None:
    if _data(tensor) is None:
        table[name] = nn.Parameter(tensor.cpu(), requires_grad=False)
    else:
        tensor.data = tensor.data.cpu()
