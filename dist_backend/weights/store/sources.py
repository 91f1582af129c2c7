"""The sources of the tensors that a worker keeps. Each can write any range of its tensor's bytes, at any time.

A weight is always made afresh from the file and its patches, never from an earlier result, so it cannot drift.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...utils.shares import end_to_end, select
from ..header import Stored
from ..patches import Patch, apply, summing_dtype
from ..reader import as_bytes, read_into, read_tensor

# How many bytes of fp32 values are converted and patched at a time.
_CHUNK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class TensorSource:
    shape: tuple[int, ...]
    dtype: torch.dtype
    # (flat uint8 target, the first byte wanted)
    write: Callable[[Tensor, int], None]
    # Two items of one name have the same bytes if this is equal.
    version: Any = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def verbatim(stored: Stored) -> TensorSource:
    return TensorSource(stored.shape, stored.dtype, lambda target, start: read_into(target, stored.extents, start))


def from_host(tensor: Tensor) -> TensorSource:
    def write(target: Tensor, start: int) -> None:
        part = as_bytes(tensor)[start : start + len(target)]
        target.copy_(part.pin_memory() if target.is_cuda else part, non_blocking=True)

    return TensorSource(tuple(tensor.shape), tensor.dtype, write)


def resolved(patches: Sequence[Patch], held: Mapping[str, Tensor]) -> list[Patch]:
    return [patch.with_tensors(lambda reference: held[reference.slot]) for patch in patches]


def converted(
    stored: Stored, through: torch.dtype, dtype: torch.dtype, patches: Sequence[Patch], held: Mapping[str, Tensor]
) -> TensorSource:
    """The tensor rounded to `through`, patched, and kept as `dtype`."""
    if stored.dtype == through == dtype and not patches:
        return verbatim(stored)
    count, row_values = stored.shape[0], math.prod(stored.shape[1:])
    row_bytes, by_rows = row_values * dtype.itemsize, all(patch.is_rowwise for patch in patches)

    def write(target: Tensor, start: int) -> None:
        stop, changes = start + len(target), resolved(patches, held)
        wanted = range(start // row_bytes, -(-stop // row_bytes))
        step = max(1, _CHUNK_BYTES // (4 * row_values))
        for rows in [wanted[at : at + step] for at in range(0, len(wanted), step)] if by_rows else [range(count)]:
            values = read_tensor(stored, target.device, rows).to(through)
            values = values.to(summing_dtype(patches)) if patches else values
            for patch in filter(None, [patch.within(rows) for patch in changes] if by_rows else changes):
                values = apply(values, patch)
            first = rows.start * row_bytes
            low, high = max(start, first), min(stop, rows.stop * row_bytes)
            target[low - start : high - start] = as_bytes(values.to(through).to(dtype))[low - first : high - first]

    return TensorSource(stored.shape, dtype, write, tuple(patches))


def part_of(item: TensorSource, grid: tuple[int, int], rows: Sequence[range], columns: Sequence[range]) -> TensorSource:
    """Some rows and columns of an item that is a `grid` of equal cells. Patches are applied before the cut."""
    row_bytes, kept = item.size // grid[0], (sum(map(len, rows)), sum(map(len, columns)))
    cell = row_bytes // grid[1]
    width = kept[1] * cell

    def write(target: Tensor, start: int) -> None:
        for span, local in zip(rows, end_to_end([len(span) * width for span in rows]), strict=True):
            low, high = max(start, local.start), min(start + len(target), local.stop)
            if low >= high:
                continue
            part, (first, skipped) = target[low - start : high - start], divmod(low - local.start, width)
            if width == row_bytes:
                item.write(part, (span.start + first) * row_bytes + skipped)
            else:
                whole = target.new_empty(-(-(skipped + len(part)) // width), grid[1], cell)
                item.write(whole.view(-1), (span.start + first) * row_bytes)
                part.copy_(select(whole, 1, columns).reshape(-1)[skipped : skipped + len(part)])

    shape: tuple[int, ...] = (kept[0] * width // item.dtype.itemsize,)
    if len(item.shape) == 2 and not (item.shape[0] % grid[0] or item.shape[1] % grid[1]):
        shape = item.shape[0] // grid[0] * kept[0], item.shape[1] // grid[1] * kept[1]
    return TensorSource(shape, item.dtype, write, item.version)
