"""Frames on a byte stream: a length, a JSON header, then the blobs whose sizes the header lists."""

import json
import struct
from collections.abc import Sequence
from typing import IO, Any

from ..errors import InputError, ParallelDiTError
from ..limits import MAX_MESSAGE_BYTES, MAX_MESSAGE_HEADER_BYTES

Blob = bytes | bytearray | memoryview
# A worker writes this before its first frame. What comes earlier is whatever Python printed as it started.
GREETING = b"\0parallel-dit\n"
_LENGTH = struct.Struct("<I")


class ProtocolError(ParallelDiTError):
    """Bytes that are not a message. The stream cannot be used again."""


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
