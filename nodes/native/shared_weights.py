"""Holding in RAM once the weights that are no file's own pages: those that were converted, merged or made by a node.

They are copied into memory that the workers map as they would a file. Where nothing else has a view of a weight, it is
moved there too, and its own memory is freed.
"""

import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import comfy.model_management as management
import torch
from torch import Tensor

from ...dist_backend.utils import system
from ...dist_backend.utils.ram import require_ram
from .fingerprints import as_plain, bytes_of, fingerprint, is_shell
from .mapped_file import MappedFile, address_of, locate

# A smaller weight is sent as bytes.
_SMALLEST_BYTES = 2**14
# Each piece of shared memory takes a few file descriptors, and is freed only with the last of its weights.
_PIECE_BYTES = 2**30
# On a storage that had to stay where it is: its fingerprint, and the shared copy of its bytes.
_COPY = "_parallel_dit_shared_copy"


class _Wanted(NamedTuple):
    # Flat, and to be converted to `dtype`.
    values: Tensor
    dtype: torch.dtype
    # Is given the shared copy.
    use: Callable[[Tensor], None]
    frees_memory: bool

    @property
    def size(self) -> int:
        return -(-len(self.values) * self.dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE


def share(weights: Iterable[Tensor], model: str) -> None:
    by_storage = defaultdict[int, dict[int, Tensor]](dict)
    for each in filter(_is_worth_sharing, weights if system.HAS_SHARED_MEMORY else ()):
        by_storage[as_plain(each).untyped_storage()._cdata][id(each)] = each
    wanted = [found for tensors in by_storage.values() for found in _wanted([*tensors.values()])]
    remedy = "Close other programs, or use our loader on a file that already has the wanted dtype, which needs no copy."
    require_ram(sum(one.size for one in wanted if not one.frees_memory), f"The workers' shared copy of {model}", remedy)
    while wanted:
        piece = [wanted.pop()]
        while wanted and sum(one.size for one in (*piece, wanted[-1])) <= _PIECE_BYTES:
            piece.append(wanted.pop())
        _copy(piece)
        system.return_freed_memory()


def _is_worth_sharing(tensor: Tensor) -> bool:
    return not is_shell(tensor) and (plain := as_plain(tensor)).is_cpu and plain.nbytes >= _SMALLEST_BYTES


def _copy(piece: list[_Wanted]) -> None:
    start = 0
    with MappedFile.in_memory(sum(each.size for each in piece)) as (file, writable):
        while piece:
            each = piece.pop()
            writable[start:][: len(each.values) * each.dtype.itemsize].view(each.dtype).copy_(each.values)
            each.use(file.flat(start, len(each.values), each.dtype))
            start += each.size


def _wanted(tensors: Sequence[Tensor]) -> Iterator[_Wanted]:
    """For weights that have one storage."""
    storage = as_plain(tensors[0]).untyped_storage()
    # The storage's own object is a user too.
    is_alone = torch._C._storage_Use_Count(storage._cdata) == len(tensors) + 1
    first, data = as_plain(tensors[0]), bytes_of(storage)
    if file := MappedFile.holding(first):
        start = address_of(data) - file.address
        if (
            (dtype := file.dtypes.get(start, first.dtype)) != first.dtype
            and start not in file.converted
            and locate(first)
        ):
            yield _Wanted(data.view(first.dtype), dtype, lambda copy: file.converted.update({start: copy}), False)
    elif locate(first) or shared_copy(first) is not None:
        return
    elif is_alone and address_of(data) not in management.PINNED_MEMORY:
        yield _Wanted(data, torch.uint8, lambda copy: _move(tensors, copy), True)
    else:
        yield _Wanted(data, torch.uint8, lambda copy: setattr(storage, _COPY, (fingerprint(data), copy)), False)


def _move(tensors: Sequence[Tensor], copy: Tensor) -> None:
    for each in tensors:
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(each.is_inference()):
            each.data = _laid_out_as(each, copy, each.dtype)


def _laid_out_as(tensor: Tensor, copy: Tensor, dtype: torch.dtype) -> Tensor:
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=dtype).set_(copy.untyped_storage(), *layout)


def shared_copy(tensor: Tensor) -> Tensor | None:
    """This plain tensor as the workers should have it, if `share` has made a copy that still holds."""
    if not tensor.is_cpu:
        return None
    if file := MappedFile.holding(tensor):
        copy = file.converted.get(address_of(tensor) - file.address)
        return None if copy is None or not locate(tensor) else _laid_out_as(tensor, copy, copy.dtype)
    before, copy = getattr(tensor.untyped_storage(), _COPY, (None, None))
    return None if copy is None or before != fingerprint(tensor) else _laid_out_as(tensor, copy, tensor.dtype)
