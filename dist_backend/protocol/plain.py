"""A model's arguments and results as plain data, with their exact types. Reading them runs no code of the sender's."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import name_object
from .codec import Tagged, Value, dtype_name

_SCALARS = (type(None), bool, int, float, str)


class NotPlainError(Exception):
    """Its text names the kind of value."""


class Kind(NamedTuple):
    """How values of one class cross."""

    holds: Callable[[Any], bool]
    parts: Callable[[Any], Sequence[Any]]
    make: Callable[..., Any]


# By their tags.
Kinds = Mapping[str, Kind]


def exactly(kind: type, parts: Callable[[Any], Sequence[Any]], make: Callable[..., Any]) -> Kind:
    return Kind(lambda value: type(value) is kind, parts, make)


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is not a tensor type")
    return dtype


_KINDS = {
    "tuple": exactly(tuple, list, lambda *parts: parts),
    "set": exactly(set, list, lambda *parts: set(parts)),
    "size": exactly(torch.Size, list, lambda *parts: torch.Size(parts)),
    "dict": exactly(dict, lambda value: list(value.items()), lambda *pairs: dict(pairs)),
    "slice": exactly(slice, lambda value: (value.start, value.stop, value.step), slice),
    "dtype": exactly(torch.dtype, lambda value: [dtype_name(value)], _dtype),
    "number": Kind(
        lambda value: isinstance(value, np.integer | np.floating | np.bool_),
        lambda value: (value.dtype.name, value.item()),
        lambda name, value: np.dtype(name).type(value),
    ),
}


def pack(value: Any, home: torch.device, kinds: Kinds) -> tuple[Value, list[Tensor]]:
    """The data, and the tensors that it refers to. Those on the device `home` arrive on the reader's own."""
    numbers: dict[int, int] = {}
    tensors: list[Tensor] = []

    def packed(value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if type(value) is list:
            return list(map(packed, value))
        if type(value) is torch.device:
            return Tagged("device", [value.type == home.type])
        if type(value) in (Tensor, nn.Parameter) and not value.is_meta and value.layout is torch.strided:
            if numbers.setdefault(id(value), len(tensors)) == len(tensors):
                tensors.append(value)
            form = dtype_name(value.dtype), list(value.shape), _order(value), value.device.type == home.type
            return Tagged("tensor", [numbers[id(value)], *form])
        for tag, kind in (*_KINDS.items(), *kinds.items()):
            if kind.holds(value):
                return Tagged(tag, list(map(packed, kind.parts(value))))
        raise NotPlainError("a function" if callable(value) else name_object(value))

    return packed(value), tensors


def _order(tensor: Tensor) -> list[int]:
    """Its dims as they lie in memory, since kernels are chosen by that."""
    dims, strides = list(range(tensor.ndim)), tensor.stride()
    return dims if tensor.is_contiguous() or 0 in strides else sorted(dims, key=lambda dim: -strides[dim])


def bytes_of(tensor: Tensor) -> Tensor:
    """What `unpack` takes for one of `pack`'s tensors."""
    dense = tensor.detach().resolve_conj().permute(_order(tensor)).contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def unpack(data: Value, blobs: Sequence[Tensor], home: torch.device, kinds: Kinds) -> Any:
    """Tensors on the CPU share the memory of the `blobs`."""
    tensors: dict[int, Tensor] = {}

    def device(is_home: bool) -> torch.device:
        return home if is_home else torch.device("cpu")

    def tensor(number: int, dtype: str, shape: list[int], order: list[int], is_home: bool) -> Tensor:
        if number not in tensors:
            flat = blobs[number].view(_dtype(dtype)) if math.prod(shape) else torch.empty(0, dtype=_dtype(dtype))
            dense = flat.to(device(is_home)).view([shape[dim] for dim in order])
            tensors[number] = dense.permute(sorted(range(len(order)), key=order.__getitem__))
        return tensors[number]

    makers: dict[str, Any] = {tag: kind.make for tag, kind in (*_KINDS.items(), *kinds.items())}
    makers |= {"device": device, "tensor": tensor}

    def unpacked(data: Any) -> Any:
        if isinstance(data, Tagged):
            return makers[data.tag](*map(unpacked, data.parts))
        return list(map(unpacked, data)) if isinstance(data, list) else data

    return unpacked(data)
