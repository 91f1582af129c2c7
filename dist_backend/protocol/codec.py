"""Messages as bytes: JSON, followed by the raw bytes of any tensors. Reading one unpickles nothing.

A frame is a 4-byte length, a JSON header of that length, and then the blobs whose sizes the header lists.
"""

import json
import math
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, Union

from typing_extensions import dataclass_transform

from ..errors import InputError, ParallelDiTError
from ..utils.limits import MAX_MESSAGE_BYTES, MAX_MESSAGE_HEADER_BYTES

if TYPE_CHECKING:
    from torch import Tensor

# What can be sent. A tuple arrives as a list.
Value = Union[bool, int, float, str, "Tensor", "Struct", Sequence["Value"], Mapping[str, "Value"], None]
Blob = bytes | bytearray | memoryview
# A worker writes this before its first frame. What comes earlier is whatever Python printed as it started.
GREETING = b"\0parallel-dit\n"
_LENGTH = struct.Struct("<I")
_FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_DTYPES = (*_FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool")
_STRUCTS: dict[str, type] = {}


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Struct:
    """Each subclass is a frozen dataclass that can be sent to a process that has imported it. No other class can."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _STRUCTS[cls.__name__] = dataclass(frozen=True)(cls)


class Message(Struct):
    """What one frame holds, together with the id of the request that it belongs to."""


class TensorRef(Struct):
    """Stands for a tensor that the workers were sent earlier and still hold."""

    slot: str


class Tagged(Struct):
    """Stands for a value whose exact type JSON would lose. `plain.py` makes and reads these."""

    tag: str
    parts: Sequence[Value]


class ProtocolError(ParallelDiTError):
    """Bytes that are not a message. The stream cannot be used again."""


def pack_message(request: int, message: Message) -> list[Blob]:
    blobs: list[Blob] = []
    return pack_frame([request, encode(message, blobs)], blobs)


def read_message(stream: IO[bytes]) -> tuple[int, Message]:
    content, blobs = read_frame(stream)
    try:
        request, message = decode(content, blobs)
        if not isinstance(message, Message):
            raise TypeError(f"{type(message).__name__} is not a message")
        return int(request), message
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ProtocolError(f"A message cannot be read: {error!r}") from error


def check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise InputError(
            f"One call would send {size / 2**30:.1f} GiB to each worker, and the limit is "
            f"{MAX_MESSAGE_BYTES / 2**30:.0f} GiB. Lower the size, the length or the batch."
        )


def pack_frame(content: Any, blobs: Sequence[Blob]) -> list[Blob]:
    """The pieces to write, in order. The blobs are not copied."""
    sizes = [len(blob) for blob in blobs]
    check_size(sum(sizes))
    header = json.dumps({"content": content, "sizes": sizes}).encode()
    if len(header) > MAX_MESSAGE_HEADER_BYTES:
        raise InputError(
            f"One call holds {len(header)} bytes of plain values, and the limit is {MAX_MESSAGE_HEADER_BYTES}. "
            "Send bulk data as tensors."
        )
    return [_LENGTH.pack(len(header)) + header, *blobs]


def write_frame(stream: IO[bytes], pieces: Sequence[Blob]) -> None:
    for piece in pieces:
        stream.write(piece)
    stream.flush()


def read_frame(stream: IO[bytes]) -> tuple[Any, list[bytearray]]:
    """The next frame. Raises `EOFError` when the other side has gone, in mid-frame too."""
    (length,) = _LENGTH.unpack(_read(stream, _LENGTH.size))
    if length > MAX_MESSAGE_HEADER_BYTES:
        raise ProtocolError(f"A message header of {length} bytes is over the limit of {MAX_MESSAGE_HEADER_BYTES}.")
    try:
        header = json.loads(_read(stream, length))
        content, sizes = header["content"], list(header["sizes"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ProtocolError(f"A message header cannot be read: {error!r}") from error
    if not all(type(size) is int and size >= 0 for size in sizes) or sum(sizes) > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"A message's sizes are impossible, or over the limit of {MAX_MESSAGE_BYTES} bytes.")
    return content, [_read(stream, size) for size in sizes]


def _read(stream: Any, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while len(rest):
        count = stream.readinto(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data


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
    if isinstance(value, Struct):
        return {"struct": type(value).__name__, **encode(vars(value), blobs)}
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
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
    if "dict" not in data:
        return _decode_torch(data, blobs)
    items = {key: decode(item, blobs) for key, item in data["dict"].items()}
    return _STRUCTS[data["struct"]](**items) if "struct" in data else items


def _decode_torch(data: dict[str, Any], blobs: Sequence[bytearray]) -> Any:
    import torch

    if (name := data["dtype"]) not in _DTYPES:
        raise ValueError(f"{name!r} is not a tensor type")
    dtype = getattr(torch, name)
    if "tensor" not in data:
        return dtype
    blob, shape = blobs[data["tensor"]], data["shape"]
    if not all(type(size) is int and size >= 0 for size in shape) or math.prod(shape) * dtype.itemsize != len(blob):
        raise ValueError(f"{len(blob)} bytes are not a {name} tensor of shape {shape}")
    return torch.frombuffer(blob, dtype=dtype).view(shape) if blob else torch.empty(shape, dtype=dtype)
