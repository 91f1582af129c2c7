"""Trees of plain values and tensors, as JSON plus blobs."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from .frames import Blob, check_size

_FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_DTYPES = (*_FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool")


@dataclass(frozen=True)
class Held:
    """Stands for a tensor that the workers were sent earlier and still hold."""

    slot: str


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_leaves(function, value) for value in tree]
    return function(tree)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def encode(value: Any, blobs: list[Blob]) -> Any:
    """`value` as JSON data. Tensors' bytes are appended to `blobs`, and tuples become lists."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [encode(item, blobs) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: encode(item, blobs) for key, item in value.items()}}
    if isinstance(value, Held):
        return {"held": value.slot}
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor) and dtype_name(value.dtype) in _DTYPES:
        check_size(value.numel() * value.element_size() + sum(map(len, blobs)))
        flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
        blobs.append(memoryview(flat.view(torch.uint8).numpy()) if value.numel() else b"")
        return {"tensor": len(blobs) - 1, "dtype": dtype_name(value.dtype), "shape": list(value.shape)}
    kind = getattr(value, "dtype", None) or type(value).__name__
    raise InputError(f"A value of type {kind} cannot be sent to the workers. Send plain values and tensors.")


def decode(data: Any, blobs: Sequence[bytearray]) -> Any:
    """The inverse of `encode`. Tensors are on the CPU and share the blobs' memory."""
    if isinstance(data, list):
        return [decode(item, blobs) for item in data]
    if not isinstance(data, dict):
        return data
    if "dict" in data:
        return {key: decode(item, blobs) for key, item in data["dict"].items()}
    if "held" in data:
        return Held(data["held"])
    return _decode_tensor(blobs[data["tensor"]], data["dtype"], data["shape"])


def _decode_tensor(blob: bytearray, name: str, shape: list[int]) -> Any:
    import torch

    if name not in _DTYPES:
        raise ValueError(f"{name!r} is not a tensor type")
    dtype = getattr(torch, name)
    if not all(type(size) is int and size >= 0 for size in shape) or math.prod(shape) * dtype.itemsize != len(blob):
        raise ValueError(f"{len(blob)} bytes are not a {name} tensor of shape {shape}")
    return torch.frombuffer(blob, dtype=dtype).view(shape) if blob else torch.empty(shape, dtype=dtype)
