"""Sending a model's patches (LoRAs) to the workers. A tensor that they already hold is not sent again."""

import itertools
from collections.abc import Iterator

from torch import Tensor

from ..protocol import messages as m
from ..protocol.codec import TensorRef
from ..weights.patches import Patches

_MESSAGE_BYTES = 128 * 2**20


class SentPatches:
    def __init__(self, model: str) -> None:
        self._model = model
        # The patches that the workers have. None during a change, when they may differ from each other.
        self.current: Patches | None = {}
        # The tensors sent so far, by `id`. Holding a tensor keeps its id from being reused.
        self._held: dict[int, tuple[TensorRef, Tensor]] = {}
        self._slots = itertools.count()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in self._held.values())

    def has(self, patches: Patches) -> bool:
        return patches is self.current or (self.current == {} and not patches)

    def change_to(self, patches: Patches) -> Iterator[m.Request[None]]:
        """The messages to send. The change counts as made only when the last has been answered."""
        earlier, self._held, self.current = self._held, {}, None
        held, batch, size = {}, {}, 0
        for tensor in (each for listed in patches.values() for patch in listed for each in patch.tensors.values()):
            if id(tensor) in earlier:
                held[id(tensor)] = earlier[id(tensor)]
            elif id(tensor) not in held:
                held[id(tensor)] = (slot := TensorRef(str(next(self._slots)))), tensor
                batch[slot.slot], size = tensor, size + tensor.nbytes
                if size > _MESSAGE_BYTES:
                    yield m.StorePatchTensors(self._model, batch)
                    batch, size = {}, 0
        if batch:
            yield m.StorePatchTensors(self._model, batch)
        plain = {
            name: [patch.with_tensors(lambda tensor: held[id(tensor)][0]) for patch in listed]
            for name, listed in patches.items()
        }
        yield m.SetPatches(self._model, plain, [slot.slot for slot, _ in held.values()])
        self._held, self.current = held, patches
