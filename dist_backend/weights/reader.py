"""Reading bytes of a model's files straight to where they are needed.

Nothing is mapped. The system's page cache is then the one copy that all workers share, a worker's memory does not
grow with what it has read, and a file that is rewritten gives an error instead of a crash.
"""

import ctypes
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from .header import Extent, Stored, cut, file_error, stamp_of

# One thread copies from the page cache more slowly than PCIe carries, so a GPU is fed by several.
_MOST_THREADS = 8
_PIECE_BYTES = 8 * 2**20
_STAGING_BYTES = 64 * 2**20
_CPU = torch.device("cpu")


def _read_into(target: Tensor, extents: tuple[Extent, ...]) -> None:
    """Fill the flat uint8 `target`. A GPU's copy is queued on the current stream."""
    if target.device.type == "cpu" and len(target):
        _read_pieces(target, extents, 0)
        return
    for at in range(0, len(target), _STAGING_BYTES):
        part = target[at : at + _STAGING_BYTES]
        # torch reuses a pinned buffer only once the copy out of it has ended.
        staging = torch.empty(len(part), dtype=torch.uint8, pin_memory=True)
        _read_pieces(staging, extents, at)
        part.copy_(staging, non_blocking=True)


def read_tensor(stored: Stored, device: torch.device = _CPU) -> Tensor:
    tensor = torch.empty(stored.shape, dtype=stored.dtype, device=device)
    _read_into(as_bytes(tensor), stored.extents)
    return tensor


def as_bytes(tensor: Tensor) -> Tensor:
    # The strides are restated because a tensor of under two elements may have any.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _read_pieces(target: Tensor, extents: tuple[Extent, ...], start: int) -> None:
    # Not `numpy()`, after which torch will not resize the tensor's storage, as freeing a shard does.
    memory = memoryview((ctypes.c_ubyte * len(target)).from_address(target.data_ptr())).cast("B")
    threads = min(torch.get_num_threads(), _MOST_THREADS)

    def read(at: int, size: int = _PIECE_BYTES) -> None:
        piece = memory[at : at + size]
        _read(piece, cut(extents, start + at, start + at + len(piece)))

    if threads == 1 or len(memory) <= _PIECE_BYTES:
        read(0, len(memory))
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, range(0, len(memory), _PIECE_BYTES)))


def _read(memory: memoryview, extents: Iterable[Extent]) -> None:
    for extent in extents:
        try:
            with open(extent.path, "rb") as file:
                file.seek(extent.start)
                count = file.readinto(memory[: extent.size])
                same = count == extent.size and stamp_of(os.fstat(file.fileno())) == extent.stamp
        except OSError as error:
            raise file_error(extent.path, f"cannot be read: {error.strerror}. Check the file and its disk.") from None
        if not same:
            raise file_error(extent.path, "changed on disk after the loader read it. Queue the prompt again.")
        memory = memory[extent.size :]
