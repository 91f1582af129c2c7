"""A quantised weight with its patches merged into it, as ComfyUI merges them."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .. import rounding
from ..header import Weight
from ..patches import Patch, apply, merge_of
from ..quantisation import INTEGER_FORMATS, QuantMethod
from ..reader import as_bytes, read_tensor
from .sources import TensorSource, resolved, verbatim

# They scale a layer's input, and stay as they are.
_UNCHANGED = ("input_scale", "pre_quant_scale")


def merge(stored: Weight, dtype: torch.dtype, patches: Sequence[Patch], device: torch.device) -> dict[str, Tensor]:
    """The weight's `data`, in `dtype`, and its new scales."""
    tensors = {role: read_tensor(scale, device) for role, scale in stored.scales.items()}
    tensors["data"], quant = read_tensor(stored.data, device).to(dtype), QuantMethod(stored, dtype, (), device)
    how = merge_of(patches)
    assert how is not None
    values, seed = functools.reduce(apply, patches, quant.unpack(tensors, how.total).contiguous()), how.seed
    if stored.format is None:
        return {"data": rounding.to_fp8(values, dtype, seed)}
    if stored.format in INTEGER_FORMATS:
        return quant.requantise(tensors, values, seed)
    if stored.format.startswith("float8"):
        return rounding.to_scaled_fp8(values, dtype, seed)
    return rounding.to_mxfp8(values, seed) if stored.format == "mxfp8" else rounding.to_nvfp4(values, seed)


class MergedWeight:
    """The sources of one merged weight's tensors. They share one merge, which is cached until `forget`."""

    def __init__(
        self, stored: Weight, dtype: torch.dtype, patches: Sequence[Patch], held: Mapping[str, Tensor]
    ) -> None:
        self.layout, self._dtype, self._version = rounding.requantised_layout(stored), dtype, ("merged", *patches)
        self._merged = functools.cache(functools.partial(merge, stored, dtype, resolved(patches, held)))

    def forget(self) -> None:
        self._merged.cache_clear()

    def items(self) -> dict[str, TensorSource]:
        items = {"data": self._item("data", self.layout.data.shape, self._dtype)}
        for role, scale in self.layout.scales.items():
            items[role] = verbatim(scale) if role in _UNCHANGED else self._item(role, scale.shape, scale.dtype)
        return items

    def _item(self, role: str, shape: tuple[int, ...], dtype: torch.dtype) -> TensorSource:
        def write(target: Tensor, start: int) -> None:
            tensor = self._merged(target.device)[role]
            # Files keep one-byte values under several dtypes, with the same bits.
            tensor = tensor if dtype.itemsize == 1 else tensor.to(dtype)
            target.copy_(as_bytes(tensor)[start : start + len(target)])

        return TensorSource(shape, dtype, write, self._version)
