"""Telling exactly whether a tensor's memory has changed, without reading it when nothing can have written to it.

A fingerprint is a hash of all the bytes. It is kept for as long as a write barrier stays intact:

| Memory                           | Barrier                                                            |
|----------------------------------|--------------------------------------------------------------------|
| Allocated by torch               | Its copy-on-write mark, which torch removes at any access to write |
| Mapped from a file               | The system's record of which pages are still the file's            |
| Any other, such as numpy's       | Linux's write protection. Without that, it is hashed each time.    |
"""

import contextlib
import ctypes
import dataclasses
import mmap
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_128

from ...dist_backend.utils import pages
from .mapped_file import address_of, locate

# On a storage: its fingerprint, and the test of its barrier. All who ask share it, so none hides a write from another.
_KEPT = "_parallel_dit_fingerprint"
# Less than this is quicker to hash than to ask the system about.
_WORTH_ASKING_BYTES = 2**17
# A GPU's memory is hashed through copies of this size.
_COPY_BYTES = 2**26
is_copy_on_write: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def readable(data: Tensor) -> Tensor:
    """A flat tensor of bytes, on the CPU. Taking its `numpy()` does not count as a write to `data`."""
    if not data.is_cpu or not len(data):
        return data.cpu()
    return bytes_of(storage_at(address_of(data) + int(data.storage_offset()), len(data), data))


def storage_at(address: int, size: int, owner: object) -> torch.UntypedStorage:
    """A storage on memory that belongs to `owner`, which it keeps alive."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    storage.owner = owner
    return storage


def fingerprint(tensor: Tensor, copy: Tensor | None = None) -> Hashable:
    """Of the whole storage that a plain tensor is a view of. A `copy` of its bytes on the CPU saves making one."""
    storage = tensor.untyped_storage()
    if kept := getattr(storage, _KEPT, None):
        value, is_intact = kept
        if is_intact() if is_intact else is_copy_on_write(tensor) and _trusts_the_mark(tensor, storage):
            return value
    value, is_intact = _take(data := bytes_of(storage), data if copy is None else copy)
    setattr(storage, _KEPT, (value, is_intact))
    return value


def _trusts_the_mark(tensor: Tensor, storage: torch.UntypedStorage) -> bool:
    """A numpy view, which makes a storage fixed in size, and a CUDA graph write through pointers that they keep."""
    return storage.resizable() if tensor.is_cpu else torch.cuda.graph.default_capture_stream is None


def _take(data: Tensor, copy: Tensor) -> tuple[Hashable, Callable[[], bool] | None]:
    """A fingerprint and its barrier's test. That is None for the copy-on-write mark, and `bool` for no barrier."""
    address, size, storage = address_of(data), len(data), data.untyped_storage()
    if _trusts_the_mark(data, storage):
        # It is refused for some allocators' memory.
        with contextlib.suppress(RuntimeError):
            data._lazy_clone()  # type: ignore[attr-defined]
            return _hash(copy), None
    if not data.is_cpu or size < _WORTH_ASKING_BYTES:
        return _hash(copy), bool
    if pages.is_unwritten(address, size):
        return address, lambda: pages.is_unwritten(address, size)
    # The first and the last page may hold other things too.
    head, tail = -address % mmap.PAGESIZE, (address + size) % mmap.PAGESIZE
    if (is_intact := pages.write_protect(address + head, size - head - tail)) is None:
        return _hash(copy), bool

    def ends() -> bytes:
        return ctypes.string_at(address, head) + ctypes.string_at(address + size - tail, tail)

    before = ends()
    return _hash(copy), lambda: is_intact() and ends() == before


def _hash(data: Tensor) -> int:
    hashed = xxh3_128()
    for part in data.split(_COPY_BYTES):
        hashed.update(readable(part).numpy().data)
    return hashed.intdigest()


def is_shell(tensor: Tensor) -> bool:
    """Whether it is a subclass that keeps its values in its attributes, as a quantised tensor does."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def may_copy_lazily(tensor: Tensor) -> bool:
    """A lazy copy would set the mark again on memory that has been written since its fingerprint was taken."""
    return is_copy_on_write(tensor) or not hasattr(tensor.untyped_storage(), _KEPT)


def as_plain(tensor: Tensor) -> Tensor:
    """The same memory, without a subclass's own handling of torch's functions."""
    if type(tensor) in (Tensor, torch.nn.Parameter):
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return torch.detach(tensor)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those of a weight or of a list of patches, and those inside quantised tensors."""
    if isinstance(value, Tensor):
        yield value
        value = vars(value) if is_shell(value) else ()
    elif dataclasses.is_dataclass(value):
        value = getattr(value, "__dict__", ())
    else:
        # A LoRA's adapter.
        value = getattr(value, "weights", value)
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from tensors_in(each)


def weight_fingerprint(tensor: Tensor) -> Hashable:
    """Also of its shape. A file's tensor is known by its place there, as long as it has the file's values."""
    if is_shell(tensor):
        return None
    tensor = as_plain(tensor)
    layout = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    return layout if tensor.is_meta else (layout, locate(tensor) or fingerprint(tensor))
