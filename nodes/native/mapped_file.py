"""A model's file as tensors that take no memory until they are read. A write to one never reaches the file."""

import mmap
import sys
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ...dist_backend.errors import InputError
from ...dist_backend.sharded_tensor.tensor import span_of
from ...dist_backend.utils import pages, system
from ...dist_backend.weights.files import file_stamp
from ...dist_backend.weights.header import Header, Stored, file_error

# Unlike `data_ptr`, it does not count as an access to write.
address_of: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
# How the stamp of shared memory begins. It ends with the size.
_IN_MEMORY = "in memory"
_MORE_MEMORY = "If it is larger than the memory, enlarge the swap space or the page file."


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
    # Likewise, the tensors' shared copies in those dtypes.
    converted: dict[int, Tensor]
    # If the file is shared memory that this process has made: the mapping that filled it.
    _source: mmap.mmap | None = None

    @classmethod
    def of(cls, path: str, stamp: str, needs_writes: bool) -> "MappedFile":
        """Without `needs_writes` it is read-only on Windows, which would charge all of it to the commit limit."""
        is_read_only = system.IS_WINDOWS and not needs_writes
        access = mmap.ACCESS_READ if is_read_only else mmap.ACCESS_COPY
        try:
            if stamp.startswith(_IN_MEMORY):
                self = system.open_shared_memory(path, int(stamp.rpartition(" ")[2]), access, cls)
            else:
                with open(path, "rb") as file:
                    self = cls(file.fileno(), 0, access=access)
        except OSError as error:
            raise file_error(path, f"cannot be mapped: {error.strerror}. {_MORE_MEMORY}") from None
        if not stamp.startswith(_IN_MEMORY) and file_stamp(path) != stamp:
            raise file_error(path, "changed on disk after the loader read it. Queue the prompt again.")
        self.path, self.stamp, self.dtypes, self.converted, self.is_read_only = path, stamp, {}, {}, is_read_only
        self.address = self.flat(0, 1, torch.uint8).data_ptr()
        cls._open.add(self)
        return self

    @classmethod
    @contextmanager
    def in_memory(cls, size: int) -> Iterator[tuple["MappedFile", Tensor]]:
        """One that has no place on any disk, and the bytes through which it is to be filled."""
        try:
            source, path = system.create_shared_memory(size)
        except OSError as error:
            raise InputError(
                f"The weights cannot be shared with the workers: {error.strerror}. {_MORE_MEMORY}"
            ) from None
        self = cls.of(path, f"{_IN_MEMORY} {uuid.uuid4().hex} {size}", needs_writes=True)
        self._source = source
        yield self, torch.frombuffer(source, dtype=torch.uint8)
        if sys.platform == "linux":
            # The pages stay, and no longer count as this process's.
            source.madvise(mmap.MADV_DONTNEED)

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
        if self._source:
            return self._source[start : start + size] == self[start : start + size]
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
        return _in_stocks_mapping(tensor)
    start = tensor.data_ptr() - file.address
    if not file.is_as_stored(start, span_of(tensor) * tensor.itemsize):
        return None
    return Location(file.path, file.stamp, start, file.dtypes.get(start, tensor.dtype))


def _in_stocks_mapping(tensor: Tensor) -> Location | None:
    """Under dynamic VRAM, stock's loaders map a file read-only, and note on each storage where in it that lies."""
    place = getattr(tensor.untyped_storage(), "_comfy_tensor_file_slice", None) if tensor.is_cpu else None
    if place is not None and type(place.file_ref) is int:
        start, path = place.offset + tensor.storage_offset() * tensor.itemsize, system.path_of_open_file(place.file_ref)
        with suppress(OSError):
            return Location(path, file_stamp(path), start, tensor.dtype)
    return None
