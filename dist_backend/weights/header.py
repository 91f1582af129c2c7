"""A safetensors file's table of contents, checked so that a bad file is named with its cause.

The safetensors library reads the weights. Its own errors name neither the file nor a remedy.
"""

import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..limits import MAX_FILE_HEADER_BYTES

PREFIXES = ("model.diffusion_model.", "model.model.", "net.", "model.")
FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
_QUANTISATION_KEYS = (".comfy_quant", ".weight_scale", ".scale_weight", "scaled_fp8")
_AGAIN = "Download the file again."
_IMPOSTORS = (
    (rb"version https://git-lfs", "a Git LFS pointer", "Download the model itself, with git lfs pull or a browser."),
    (rb"(?i)\s*<(!doctype|html|\?xml|head)", "a web page", "Download it again, logged in if the site asks."),
    (rb"PK\x03\x04|\x80[\x02-\x05]", "a pickle, which can run code", "Use a safetensors copy, or the stock loader."),
    (rb"GGUF", "a GGUF file, which is not supported yet", "Use a safetensors copy of the model."),
)


@dataclass(frozen=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    size: int


@dataclass(frozen=True)
class Header:
    """The diffusion model's part of a file. The names in `entries` lack the `prefix`."""

    path: str
    # Changes when the file does.
    stamp: str
    prefix: str
    entries: dict[str, Entry]
    metadata: dict[str, str]

    def error(self, problem: str) -> InputError:
        return InputError(f"{Path(self.path).name} {problem}")

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.entries:
            raise self.error(f"lacks the weight {name}. Use a complete file of a supported model.")
        return self.entries[name].shape

    def count(self, stack: str) -> int:
        """How many numbered blocks there are under `stack`."""
        pattern = re.compile(rf"{re.escape(stack)}\.(\d+)\.")
        return len({match[1] for name in self.entries if (match := pattern.match(name))})

    def settings(self) -> dict[str, Any]:
        """The settings that some files carry, and that ComfyUI lets override what the shapes say."""
        try:
            return dict(json.loads(self.metadata.get("config", "{}")).get("transformer", {}))
        except (ValueError, TypeError, AttributeError) as error:
            raise self.error(f"has a config in its header that cannot be read ({error}). {_AGAIN}") from None

    def require_unquantised(self) -> None:
        for name, entry in self.entries.items():
            if entry.dtype not in FLOAT_BYTES or name.endswith(_QUANTISATION_KEYS):
                raise self.error(
                    f"is quantised ({name} is {entry.dtype}), which Parallel DiT does not support yet. "
                    "Use the fp16, bf16 or fp32 file of this model, or the stock loader."
                )


def file_stamp(path: str) -> str:
    # Not ctime: a new hard link or a chmod changes it, and neither changes the model.
    status = os.stat(path)
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ino}"


def read_header(path: str) -> Header:
    name = Path(path).name
    try:
        stamp = file_stamp(path)
        table, data_bytes = _read_table(path)
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}. Check the file and its permissions.") from None
    try:
        metadata = {str(key): str(value) for key, value in (table.pop("__metadata__", None) or {}).items()}
        entries = {key: _entry(value) for key, value in table.items()}
        needed = max((value["data_offsets"][1] for value in table.values()), default=0)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"{name} has a damaged header ({error!r:.100}). {_AGAIN}") from None
    if needed > data_bytes:
        raise InputError(f"{name} is truncated: its last {needed - data_bytes:,} bytes are missing. {_AGAIN}")
    if needed < data_bytes:
        raise InputError(f"{name} is damaged: {data_bytes - needed:,} bytes follow its last weight. {_AGAIN}")
    prefix = next((p for p in PREFIXES if sum(key.startswith(p) for key in entries) > 5), "")
    inside = {key.removeprefix(prefix): entry for key, entry in entries.items() if key.startswith(prefix)}
    return Header(path, stamp, prefix, inside, metadata)


def _read_table(path: str) -> tuple[dict[str, Any], int]:
    """The header's JSON, and how many bytes follow it."""
    name, size = Path(path).name, os.path.getsize(path)
    with open(path, "rb") as file:
        start = file.read(64)
        if size < 9:
            raise InputError(f"{name} is truncated: it has only {size} bytes. {_AGAIN}")
        if start[8:9] != b"{":
            for pattern, what, remedy in _IMPOSTORS:
                if re.match(pattern, start.removeprefix(b"\xef\xbb\xbf")):
                    raise InputError(f"{name} is not a safetensors file but {what}. {remedy}")
            raise InputError(f"{name} is not a safetensors file. {_AGAIN}")
        length = int.from_bytes(start[:8], "little")
        if length > MAX_FILE_HEADER_BYTES:
            raise InputError(f"{name} claims a header of {length:,} bytes, over the limit of 100 MB. {_AGAIN}")
        if 8 + length > size:
            raise InputError(f"{name} is truncated: it ends inside its header. {_AGAIN}")
        file.seek(8)
        try:
            return json.loads(file.read(length)), size - 8 - length
        except (ValueError, RecursionError):
            raise InputError(f"{name} has a damaged header (it is not JSON). {_AGAIN}") from None


def _entry(value: dict[str, Any]) -> Entry:
    dtype, shape, (start, stop) = str(value["dtype"]), tuple(value["shape"]), value["data_offsets"]
    if not all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, stop)) or stop < start:
        raise ValueError("a size is not a whole number")
    if dtype in FLOAT_BYTES and math.prod(shape) * FLOAT_BYTES[dtype] != stop - start:
        raise ValueError(f"{stop - start} bytes are not {dtype} of shape {shape}")
    return Entry(dtype, shape, stop - start)
