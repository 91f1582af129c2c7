"""What a model's files hold, and where: the same description for every container."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import InputError

AGAIN = "Download the file again."
# By safetensors' names.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def stamp_of(status: os.stat_result) -> str:
    """A string that changes when the file does. It omits ctime, which a new hard link or a chmod would change."""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ino}"


@dataclass(frozen=True)
class Extent:
    """A run of bytes in one version of a file."""

    path: str
    stamp: str
    start: int
    size: int


def cut(extents: tuple[Extent, ...], start: int, stop: int) -> Iterator[Extent]:
    """Bytes `start` to `stop` of `extents` laid end to end."""
    for extent in extents:
        first, last = max(start, 0), min(stop, extent.size)
        if first < last:
            yield Extent(extent.path, extent.stamp, extent.start + first, last - first)
        start, stop = start - extent.size, stop - extent.size


@dataclass(frozen=True)
class Stored:
    """A tensor as a file has it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    extents: tuple[Extent, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Weight:
    """One of the file's tensors."""

    # The shape once unpacked.
    shape: tuple[int, ...]
    data: Stored
    # GGUF's name for how it is packed, if it is.
    packing: str | None = None

    @classmethod
    def plain(cls, data: Stored) -> "Weight":
        return cls(data.shape, data)


@dataclass(frozen=True)
class Header:
    """The tensors of a file or folder, or of one model in it. A model's `entries` are named without its prefix."""

    path: str
    stamp: str
    entries: dict[str, Weight]
    metadata: dict[str, str]

    def error(self, problem: str) -> InputError:
        return file_error(self.path, problem)

    @property
    def is_packed(self) -> bool:
        return any(weight.packing for weight in self.entries.values())

    def settings(self, section: str = "transformer") -> dict[str, Any]:
        """The settings that some files carry, and that ComfyUI lets override what the shapes say."""
        try:
            return dict(json.loads(self.metadata.get("config", "{}")).get(section, {}))
        except (ValueError, TypeError, AttributeError) as error:
            raise self.error(f"has a config in its header that cannot be read ({error}). {AGAIN}") from None


def file_error(path: str, problem: str) -> InputError:
    return InputError(f"{short_name(path)} {problem}")


def short_name(path: str) -> str:
    """Every diffusers model's folder is called `transformer`, so that name comes with its parent's."""
    parts = Path(path).parts
    return "/".join(parts[-2:]) if parts and parts[-1].startswith("transformer") else Path(path).name
