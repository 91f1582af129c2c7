"""The tensors that stay the same over a run, which the parent sends only once."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from ..protocol.codec import TensorRef


class ConstantCache:
    def __init__(self) -> None:
        self._by_slot: dict[str, Tensor] = {}

    def update(self, keep: Iterable[str], new: Mapping[str, Tensor]) -> None:
        self._by_slot = {slot: self._by_slot[slot] for slot in keep} | dict(new)

    def fetch(self, value: Tensor | TensorRef) -> Tensor:
        return self._by_slot[value.slot] if isinstance(value, TensorRef) else value
