"""The layers that are fetched together: one block's, or a single layer outside the blocks."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .flat_buffer import FlatBuffer, MakeBuffer, size_of
from .linear import StoredLinear
from .sources import TensorSource

# Fetching a smaller layer on its own would cost more time than its memory is worth.
_SMALLEST_MOVED = 2**20


class FetchUnit:
    def __init__(self, name: str, layers: Sequence[StoredLinear], is_block: bool) -> None:
        self.name, self.layers = name, layers
        self.size = size_of(self._weight_items({}))
        self.is_movable = is_block or self.size >= _SMALLEST_MOVED
        # Read from the file at each use.
        self.streamed = False
        # Fetched for each use, from the file or from other workers.
        self.is_fetched = False
        self._weights: FlatBuffer | None = None
        self._patches: FlatBuffer | None = None

    @property
    def _buffers(self) -> list[FlatBuffer]:
        return [flat for flat in (self._weights, self._patches) if flat]

    @property
    def held_bytes(self) -> int:
        return sum(flat.held_bytes for flat in self._buffers)

    def _weight_items(self, held: Mapping[str, Tensor], streamed: bool = False) -> dict[Any, TensorSource]:
        return {name: item for layer in self.layers for name, item in layer.items(held, streamed).items()}

    def arrange(self, make_buffer: MakeBuffer, held: Mapping[str, Tensor], streamed: bool, sharded: bool) -> None:
        """Decide what is kept, and free what is not. `make_buffer` may change only after `discard`."""
        self._unbind()
        self.streamed, self.is_fetched, self.version = streamed, streamed or sharded, object()
        self._weights = _holding(self._weights, self._weight_items(held, streamed), make_buffer)
        patches = {name: item for layer in self.layers for name, item in layer.patch_items(held, streamed).items()}
        self._patches = _holding(self._patches, patches, make_buffer)
        for flat in self._buffers if streamed else ():
            flat.empty()

    def fill(self) -> None:
        if not self.streamed:
            self._write()
        if not self.is_fetched:
            self.open()

    def release(self) -> None:
        """Free its bytes until the next `fill`. Its buffers are kept, since the workers that share them keep theirs."""
        self._unbind()
        for flat in self._buffers:
            flat.empty()

    def discard(self) -> None:
        self.release()
        self._weights = self._patches = None

    def request(self) -> None:
        if self.streamed:
            self._write()
        for flat in self._buffers:
            flat.buffer.request()

    def open(self) -> None:
        assert self._weights is not None
        layers, patches = {layer.name: layer for layer in self.layers}, self._patches.open() if self._patches else {}
        for (name, role), tensor in self._weights.open().items():
            layers[name].tensors[role] = tensor
        for layer in self.layers:
            layer.patch_tensors = patches

    def close(self) -> None:
        self._unbind()
        for flat in self._buffers:
            flat.buffer.close()
            if self.streamed:
                flat.empty()

    def _write(self) -> None:
        for flat in self._buffers:
            flat.fill()
        for layer in self.layers:
            if layer.merged:
                layer.merged.forget()

    def _unbind(self) -> None:
        for layer in self.layers:
            layer.tensors, layer.patch_tensors = {}, {}


def _holding(flat: FlatBuffer | None, items: Mapping[Any, TensorSource], make_buffer: MakeBuffer) -> FlatBuffer | None:
    """A buffer for `items`. `flat` is reused if they lie in it as before, so that only changed ones are rewritten."""

    def sizes(listed: Mapping[Any, TensorSource]) -> list[tuple[Any, int]]:
        return [(name, item.size) for name, item in listed.items()]

    if flat and sizes(flat.items) == sizes(items):
        flat.items = items
        return flat
    if flat:
        flat.empty()
    return FlatBuffer(items, make_buffer) if items else None
