"""GGUF weights in ComfyUI's own models. A matrix stays packed, and is unpacked, and given its LoRAs, at each use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import comfy.lora
import comfy.ops
import torch
from comfy_kitchen.tensor import BaseLayoutParams, QuantizedLayout, QuantizedTensor, register_layout_class
from torch import Tensor, nn

from ...dist_backend.weights.gguf_values import unpack_gguf

_LAYOUT = "ParallelDiTGgufLayout"
Patches = dict[str, list[Any]]


class GgufLayout(QuantizedLayout):
    @dataclass(frozen=True)
    class Params(BaseLayoutParams):
        """Its `scale` is not used, since each block of values has its own."""

        kind: str = ""

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Any) -> Tensor:
        return unpack_gguf(qdata, params.kind, params.orig_shape, params.orig_dtype)

    @classmethod
    def quantize(cls, tensor: Tensor, **options: Any) -> Any:
        raise NotImplementedError("Nothing is packed as GGUF.")

    @classmethod
    def get_plain_tensors(cls, qtensor: Any) -> tuple[Tensor, ...]:
        return (qtensor._qdata,)

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Any) -> dict[str, Tensor]:
        return {"": qdata}


register_layout_class(_LAYOUT, GgufLayout)


def packed(data: Tensor, kind: str, shape: tuple[int, ...]) -> Tensor:
    """As fp32, which leaves ComfyUI free to choose the dtype that the model computes in."""
    return QuantizedTensor(data, _LAYOUT, GgufLayout.Params(torch.ones(()), torch.float32, shape, kind))  # type: ignore[call-arg]


def is_packed(weight: object) -> bool:
    return getattr(weight, "_layout_cls", None) == _LAYOUT


class GgufOperations(comfy.ops.manual_cast):
    class Linear(comfy.ops.manual_cast.Linear):
        def convert_weight(self, weight: Any, **options: Any) -> Tensor:
            return weight.dequantize() if is_packed(weight) else weight

        def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
            """A packed weight cannot be given other data in place."""
            if not is_packed(weight := self._parameters["weight"]):
                return super()._apply(function, recurse)
            self._parameters["weight"] = None
            try:
                super()._apply(function, recurse)
                weight = nn.Parameter(function(weight), requires_grad=False)
            finally:
                self._parameters["weight"] = weight
            return self


def unpack_outside_linear_layers(model: nn.Module) -> None:
    for module in model.modules():
        for table in () if isinstance(module, GgufOperations.Linear) else (module._parameters, module._buffers):
            unpacked = {name: each.dequantize() for name, each in table.items() if each is not None and is_packed(each)}
            table.update({name: nn.Parameter(each, requires_grad=False) for name, each in unpacked.items()})


@dataclass(frozen=True, eq=False)
class _AtEachUse:
    key: str
    patches: list[Any]

    def __call__(self, weight: Tensor) -> Tensor:
        return comfy.lora.calculate_weight(self.patches, weight, self.key, intermediate_dtype=weight.dtype)


def packed_keys(model: nn.Module, prefix: str = "") -> set[str]:
    modules = model.named_modules(prefix=prefix)
    return {f"{name}.weight" for name, each in modules if is_packed(each._parameters.get("weight"))}


def with_patches_apart(
    model: nn.Module, patches: Patches, wrappers: Mapping[str, list[Any]], prefix: str = ""
) -> tuple[Patches, Patches]:
    """The patches and the weight wrappers, with the patches of packed weights turned into wrappers."""
    apart = packed_keys(model, prefix) & patches.keys() if patches else set()
    added = {key: [_AtEachUse(key, patches[key]), *wrappers.get(key, ())] for key in apart}
    return {key: each for key, each in patches.items() if key not in apart}, {**wrappers, **added}
