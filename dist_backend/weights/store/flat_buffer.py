"""Tensors laid end to end in one buffer of bytes. Sharding and offload see only the buffer, never a format."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..reader import as_bytes

# What CUDA's allocator gives, and more than any kernel asks.
ALIGNMENT = 512
# Equal to no item's version.
_UNWRITTEN = object()


@dataclass(frozen=True)
class TensorSource:
    """It can write any range of its tensor's bytes, at any time."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # (flat uint8 target, the first byte wanted)
    write: Callable[[Tensor, int], None]
    # Two items of one name have the same bytes if this is equal.
    version: Any = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def aligned_size(self) -> int:
        return -(-self.size // ALIGNMENT) * ALIGNMENT


def from_host(tensor: Tensor) -> TensorSource:
    def write(target: Tensor, start: int) -> None:
        part = as_bytes(tensor)[start : start + len(target)]
        target.copy_(part.pin_memory() if target.is_cuda else part, non_blocking=True)

    return TensorSource(tuple(tensor.shape), tensor.dtype, write)


class Buffer(Protocol):
    # The bytes of the whole that this worker stores.
    span: range

    def share(self) -> Tensor:
        """The bytes in `span`. After `free` they are allocated again, uninitialised."""

    def free(self) -> None: ...

    def request(self) -> None:
        """Start gathering the whole buffer."""

    def open(self) -> Tensor:
        """Wait for the whole buffer, which stays valid until `close`."""

    def close(self) -> None: ...


# Makes a buffer of that many bytes.
MakeBuffer = Callable[[int], Buffer]


class LocalBuffer:
    """Holds its `span` in one tensor, allocated at first use. Unless a subclass narrows it, that is every byte."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.span, self._device = range(size), device
        self._bytes: Tensor | None = None

    def share(self) -> Tensor:
        if self._bytes is None:
            self._bytes = torch.empty(len(self.span), dtype=torch.uint8, device=self._device)
        return self._bytes

    def free(self) -> None:
        self._bytes = None

    def request(self) -> None:
        """There is nothing to gather."""

    def open(self) -> Tensor:
        return self.share()

    def close(self) -> None:
        """There is no gathered copy to free."""


def size_of(items: Mapping[Any, TensorSource]) -> int:
    return sum(item.aligned_size for item in items.values())


class FlatBuffer:
    def __init__(self, items: Mapping[Any, TensorSource], make_buffer: MakeBuffer) -> None:
        self.items = items
        self.buffer = make_buffer(size_of(items))
        self._starts, at = {}, 0
        for name, item in items.items():
            self._starts[name], at = at, at + item.aligned_size
        self._written: dict[Any, Any] = {}

    @property
    def held_bytes(self) -> int:
        return len(self.buffer.span) if self._written else 0

    def fill(self) -> None:
        """Write this worker's share of each item that is absent or out of date."""
        share, span = self.buffer.share(), self.buffer.span
        for name, item in self.items.items():
            if self._written.get(name, _UNWRITTEN) != item.version:
                start = self._starts[name]
                low, high = max(start, span.start), min(start + item.size, span.stop)
                self._written[name] = _UNWRITTEN
                if low < high:
                    item.write(share[low - span.start : high - span.start], low - start)
                self._written[name] = item.version

    def empty(self) -> None:
        self._written = {}
        self.buffer.free()

    def open(self) -> dict[Any, Tensor]:
        whole = self.buffer.open()
        return {
            name: whole.narrow(0, self._starts[name], item.size).view(item.dtype).view(item.shape)
            for name, item in self.items.items()
        }
