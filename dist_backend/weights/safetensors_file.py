"""A safetensors file's table of contents, checked so that a bad file is named with its cause.

The safetensors library gives no offsets, and its errors name neither the file nor a remedy.
"""

import json
import os
import re
from typing import IO, Any

from ..utils.limits import MAX_FILE_HEADER_BYTES
from .header import AGAIN, DTYPES, Extent, Header, Stored, Weight, file_error, stamp_of

_IMPOSTORS = (
    (rb"version https://git-lfs", "a Git LFS pointer", "Download the model itself, with git lfs pull or a browser."),
    (rb"(?i)\s*<(!doctype|html|\?xml|head)", "a web page", "Download it again, logged in if the site asks."),
    (rb"PK\x03\x04|\x80[\x02-\x05]", "a pickle, which can run code", "Use a safetensors copy, or the stock loader."),
)


def read_safetensors(path: str) -> Header:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        table, origin = _read_table(path, file, status.st_size), file.tell()
    stamp = stamp_of(status)
    try:
        metadata = {str(key): str(value) for key, value in (table.pop("__metadata__", None) or {}).items()}
        weights = {key: Weight.plain(_stored(path, stamp, origin, key, value)) for key, value in table.items()}
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise file_error(path, f"has a damaged header ({error!r:.100}). {AGAIN}") from None
    # Bytes after the last tensor do no harm. Some download tools leave a mark there.
    missing = origin + max((value["data_offsets"][1] for value in table.values()), default=0) - status.st_size
    if missing > 0:
        raise file_error(path, f"is truncated: its last {missing:,} bytes are missing. {AGAIN}")
    end = origin
    for start, size in sorted((each.start, each.size) for weight in weights.values() for each in weight.data.extents):
        if start != end:
            raise file_error(path, f"has a damaged header (its weights overlap or leave a gap). {AGAIN}")
        end += size
    return Header(path, stamp, weights, metadata)


def _read_table(path: str, file: IO[bytes], size: int) -> dict[str, Any]:
    start = file.read(64)
    if size < 9:
        raise file_error(path, f"is truncated: it has only {size} bytes. {AGAIN}")
    if start[8:9] != b"{":
        for pattern, what, remedy in _IMPOSTORS:
            if re.match(pattern, start.removeprefix(b"\xef\xbb\xbf")):
                raise file_error(path, f"is not a safetensors or GGUF file but {what}. {remedy}")
        raise file_error(path, f"is not a safetensors or GGUF file. {AGAIN}")
    length = int.from_bytes(start[:8], "little")
    if length > MAX_FILE_HEADER_BYTES:
        raise file_error(path, f"claims a header of {length:,} bytes, over the limit of 100 MB. {AGAIN}")
    if 8 + length > size:
        raise file_error(path, f"is truncated: it ends inside its header. {AGAIN}")
    file.seek(8)
    try:
        return json.loads(file.read(length))
    except (ValueError, RecursionError):
        raise file_error(path, f"has a damaged header (it is not JSON). {AGAIN}") from None


def _stored(path: str, stamp: str, origin: int, name: str, value: dict[str, Any]) -> Stored:
    dtype, shape, (start, stop) = value["dtype"], tuple(value["shape"]), value["data_offsets"]
    if not all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, stop)):
        raise ValueError("a size is not a whole number")
    if dtype not in DTYPES:
        raise file_error(path, f"stores {name} as {dtype!r:.20}, which Parallel DiT cannot read. Use another file.")
    stored = Stored(DTYPES[dtype], shape, (Extent(path, stamp, origin + start, stop - start),))
    if stored.size != stop - start:
        raise ValueError(f"{stop - start} bytes are not {dtype} of shape {shape}")
    return stored
