"""The layers that are fetched together: one block's, or a single layer outside the blocks."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .items import Item, from_host
from .layer import Layer
from .shelf import MakeBuffer, Shelf, size_of

# Fetching a smaller layer on its own would cost more time than its memory is worth.
_SMALLEST_MOVED = 2**20


class Unit:
    def __init__(self, name: str, layers: Sequence[Layer], is_block: bool) -> None:
        self.name, self.layers = name, layers
        self.size = size_of(self._weight_items({}))
        self.is_movable = is_block or self.size >= _SMALLEST_MOVED
        # Read from the file at each use.
        self.streamed = False
        # Fetched for each use, from the file or from other workers.
        self.is_fetched = False
        self._weights: Shelf | None = None
        self._patches: Shelf | None = None

    @property
    def _shelves(self) -> list[Shelf]:
        return [shelf for shelf in (self._weights, self._patches) if shelf]

    @property
    def held_bytes(self) -> int:
        return sum(shelf.held_bytes for shelf in self._shelves)

    def _weight_items(self, held: Mapping[str, Tensor], streamed: bool = False) -> dict[Any, Item]:
        return {name: item for layer in self.layers for name, item in layer.items(held, streamed).items()}

    def arrange(self, make_buffer: MakeBuffer, held: Mapping[str, Tensor], streamed: bool, sharded: bool) -> None:
        """Decide what is kept, and free what is not. `make_buffer` may change only after `discard`."""
        self._take_back()
        self.streamed, self.is_fetched = streamed, streamed or sharded
        items = self._weight_items(held, streamed)
        self._weights = self._weights or Shelf(items, make_buffer)
        self._weights.items = items
        slots = [each.slot for layer in self.layers for patch in layer.live for each in patch.tensors.values()]
        if self._patches and set(self._patches.items) != set(slots):
            self._patches.empty()
            self._patches = None
        if slots and not self._patches:
            self._patches = Shelf({slot: from_host(held[slot]) for slot in slots}, make_buffer)
        for shelf in self._shelves if streamed else ():
            shelf.empty()

    def fill(self) -> None:
        for shelf in () if self.streamed else self._shelves:
            shelf.fill()
        if not self.is_fetched:
            self.open()

    def discard(self) -> None:
        self._take_back()
        for shelf in self._shelves:
            shelf.empty()
        self._weights = self._patches = None

    def request(self) -> None:
        for shelf in self._shelves:
            if self.streamed:
                shelf.fill()
            shelf.buffer.request()

    def open(self) -> None:
        assert self._weights is not None
        layers, patches = {layer.name: layer for layer in self.layers}, self._patches.open() if self._patches else {}
        for (name, role), tensor in self._weights.open().items():
            layers[name].tensors[role] = tensor
        for layer in self.layers:
            layer.patch_tensors = patches

    def close(self) -> None:
        self._take_back()
        for shelf in self._shelves:
            shelf.buffer.close()
            if self.streamed:
                shelf.empty()

    def _take_back(self) -> None:
        for layer in self.layers:
            layer.tensors, layer.patch_tensors = {}, {}
