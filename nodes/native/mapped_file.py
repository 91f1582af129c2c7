"""A model's file as tensors that take no memory until they are read. A write to one never reaches the file."""

import mmap
import warnings
import weakref
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ...dist_backend.sharded_tensor.tensor import span_of
from ...dist_backend.utils import pages, system
from ...dist_backend.weights.files import file_stamp
from ...dist_backend.weights.header import Header, Stored, file_error

# Unlike `data_ptr`, it does not count as an access to write.
address_of: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]


class Location(NamedTuple):
    path: str
    stamp: str
    start: int
    # What stock ComfyUI would have converted the tensor to as it loaded it.
    dtype: torch.dtype


class MappedFile(mmap.mmap):
    """It stays mapped for as long as one of its tensors lives."""

    _open: ClassVar["weakref.WeakSet[MappedFile]"] = weakref.WeakSet()
    path: str
    stamp: str
    address: int
    is_read_only: bool
    # By where a tensor starts, if the model keeps it in another dtype than the file does.
    dtypes: dict[int, torch.dtype]

    @classmethod
    def of(cls, path: str, stamp: str, needs_writes: bool) -> "MappedFile":
        """Without `needs_writes` it is read-only on Windows, which would charge all of it to the commit limit."""
        is_read_only = system.IS_WINDOWS and not needs_writes
        try:
            with open(path, "rb") as file:
                self = cls(file.fileno(), 0, access=mmap.ACCESS_READ if is_read_only else mmap.ACCESS_COPY)
        except OSError as error:
            remedy = "If it is larger than the memory, enlarge the swap space or the page file."
            raise file_error(path, f"cannot be mapped: {error.strerror}. {remedy}") from None
        if file_stamp(path) != stamp:
            raise file_error(path, "changed on disk after the loader read it. Queue the prompt again.")
        self.path, self.stamp, self.dtypes, self.is_read_only = path, stamp, {}, is_read_only
        self.address = self.flat(0, 1, torch.uint8).data_ptr()
        cls._open.add(self)
        return self

    @classmethod
    def holding(cls, tensor: Tensor) -> "MappedFile | None":
        if not tensor.is_cpu or type(tensor) not in (Tensor, torch.nn.Parameter):
            return None
        return next((each for each in cls._open if 0 <= address_of(tensor) - each.address < len(each)), None)

    def flat(self, start: int, count: int, dtype: torch.dtype) -> Tensor:
        if not count:
            return torch.empty(0, dtype=dtype)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            return torch.frombuffer(self, dtype=dtype, count=count, offset=start)

    def is_as_stored(self, start: int, size: int) -> bool:
        if self.is_read_only or pages.is_unwritten(self.address + start, size):
            return True
        # The system may be unable to tell, or a page may have been written for the sake of the next tensor.
        with open(self.path, "rb") as file:
            file.seek(start)
            return file.read(size) == self[start : start + size]


def mapped_tensors(header: Header, needs_writes: bool) -> dict[str, Tensor]:
    """Each weight's data. Only one that is made of several pieces of the files is a copy."""
    pieces = [each for weight in header.entries.values() for each in weight.data.extents]
    files = {place: MappedFile.of(*place, needs_writes) for place in {(each.path, each.stamp) for each in pieces}}

    def tensor(stored: Stored) -> Tensor:
        dtype = stored.dtype
        parts = [
            files[each.path, each.stamp].flat(each.start, each.size // dtype.itemsize, dtype) for each in stored.extents
        ]
        return (torch.cat(parts) if parts[1:] else parts[0]).view(stored.shape)

    return {name: tensor(weight.data) for name, weight in header.entries.items()}


def locate(tensor: Tensor) -> Location | None:
    """Where another process finds this tensor's values, if they are those of a mapped file."""
    if (file := MappedFile.holding(tensor)) is None:
        return None
    start = tensor.data_ptr() - file.address
    if not file.is_as_stored(start, span_of(tensor) * tensor.itemsize):
        return None
    return Location(file.path, file.stamp, start, file.dtypes.get(start, tensor.dtype))
