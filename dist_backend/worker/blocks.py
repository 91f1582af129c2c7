"""The way into each of a model's blocks: where a cancel is noticed, and where PipeFusion's stages meet."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..parallel.pipeline import Relay
from .assembly import Assembled, blocks_of


class _Gate(nn.Module):
    def __init__(self, block: nn.Module, number: int, blocks: "Blocks") -> None:
        super().__init__()
        self.block, self.number, self._blocks = block, number, blocks
        self.bind = inspect.signature(block.forward).bind

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._blocks.go_through(self, args, kwargs)


class Blocks:
    """Every stage runs the model's whole forward. Another stage's block returns what it was given."""

    def __init__(self, model: Assembled) -> None:
        self._own, self._carried = model.own_blocks, model.family.carried
        blocks = blocks_of(model.family, model.module)
        self._count = len(blocks)
        for number, (name, block) in enumerate(blocks.items()):
            model.module.set_submodule(name, _Gate(block, number, self))
        # Set for each request. (place, whether the block is this stage's) -> whether its result is still wanted.
        self.checkpoint: Callable[[str, bool], bool] = lambda place, is_own: True
        self.relay: Relay | None = None

    def go_through(self, gate: _Gate, args: Any, kwargs: Any) -> Any:
        number, own = gate.number, self._own
        if self.checkpoint(f"in block {number + 1} of {self._count}", number in own) and number in own:
            out = gate.block(*args, **kwargs)
            results = list(out) if isinstance(out, tuple) else [out]
        else:
            given = gate.bind(*args, **kwargs).arguments
            results = [given[name] for name in self._carried]
        tensors = [each for each in results if isinstance(each, Tensor)]
        # Both ends act between the same two checkpoints, so that a cancel leaves nothing half sent.
        if self.relay and number == own[-1] and not self.relay.stage.is_last:
            self.relay.send(tensors)
        elif self.relay and number == own[0] - 1:
            arrived = iter(self.relay.expect(tensors)())
            results = [None if each is None else next(arrived) for each in results]
        return tuple(results) if len(results) > 1 else results[0]
