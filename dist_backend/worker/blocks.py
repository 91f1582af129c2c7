"""The way into each of a model's blocks: where a cancel is noticed, stages meet and the step cache decides."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..accel.step_cache import Carried, FirstBlockCache
from ..errors import InputError
from ..parallel.layout import Layout
from ..parallel.pipeline import Relay
from ..storage.layer import fused_in
from .assembly import Assembled, blocks_of

# (block, args, kwargs) -> its output
Compute = Callable[[nn.Module, Any, Any], Any]


def plainly(block: nn.Module, args: Any, kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


@dataclass
class Skipping:
    """The first-block cache in one pass."""

    cache: FirstBlockCache
    threshold: float
    layout: Layout
    # Another team may need this worker's shards of the blocks that it skips.
    still_fetches: bool
    skips: bool = False


@dataclass
class Passage:
    """How one pass goes through the blocks."""

    # (place, whether the block is this stage's) -> whether its result is still wanted.
    checkpoint: Callable[[str, bool], bool] = lambda place, is_own: True
    relay: Relay | None = None
    compute: Compute = plainly
    skipping: Skipping | None = None
    is_traced: bool = False
    # The stream whose change decides for the cache, and that gets the `residuals`. Blocks are given by name.
    stream: str = ""
    skipped: Collection[str] = ()
    residuals: Mapping[str, Tensor] = field(default_factory=dict)


class _Gate(nn.Module):
    def __init__(self, name: str, block: nn.Module, number: int, blocks: "Blocks") -> None:
        super().__init__()
        self.name, self.block, self.number, self._blocks = name, block, number, blocks
        self.bind = inspect.signature(block.forward).bind
        self.fused = fused_in(block)
        # Inside the hooks that fetch the block's weights.
        block.forward = functools.partial(blocks.compute, name, block)  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._blocks.go_through(self, args, kwargs)

    # It has no hooks to look for.
    __call__ = forward


class Blocks:
    """Every stage runs the model's whole forward. Another stage's block returns what it was given."""

    def __init__(self, model: Assembled) -> None:
        self._own, self._carried = model.own_blocks, model.family.carried
        blocks = blocks_of(model.family, model.module)
        self._count = len(blocks)
        for number, (name, block) in enumerate(blocks.items()):
            model.module.set_submodule(name, _Gate(name, block, number, self))
        self.passage = Passage()

    def compute(self, name: str, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        passage = self.passage
        if passage.skipping and passage.skipping.skips:
            return None
        if name in passage.skipped:
            rest = getattr(block, "without_own_layers", None)
            return rest and rest(*args, **kwargs)
        return passage.compute(block, args, kwargs)

    def go_through(self, gate: _Gate, args: Any, kwargs: Any) -> Any:
        number, own, passage = gate.number, self._own, self.passage
        relay, skipping, out = passage.relay, passage.skipping, None
        wanted = passage.checkpoint(f"in block {number + 1} of {self._count}", number in own) and number in own
        if wanted and not (skipping and skipping.skips and not skipping.still_fetches):
            with torch.profiler.record_function(f"block {number + 1}") if passage.is_traced else nullcontext():
                out = gate.block(*args, **kwargs)
            # An attention that was not computed leaves its rows of a fused layer untaken.
            for fused in gate.fused:
                fused.forget()
        results = self._given(gate, args, kwargs) if out is None else list(out) if isinstance(out, tuple) else [out]
        if wanted and gate.name in passage.residuals and not (skipping and skipping.skips):
            results = self._with_residual(results, passage.residuals[gate.name])
        if skipping and number == 0:
            skipping.skips = self._may_skip(skipping, self._given(gate, args, kwargs), results)
        if skipping and number == self._count - 1:
            results = skipping.cache.after_last(results)
        tensors = [each for each in results if isinstance(each, Tensor)]
        # Both ends act between the same two checkpoints, so that a cancel leaves nothing half sent.
        if relay and number == own[-1] and not relay.stage.is_last:
            relay.send(tensors)
        elif relay and number == own[0] - 1:
            arrived = iter(relay.expect(tensors)())
            results = [None if each is None else next(arrived) for each in results]
        return tuple(results) if len(results) > 1 else results[0]

    def _given(self, gate: _Gate, args: Any, kwargs: Any) -> Carried:
        given = gate.bind(*args, **kwargs).arguments
        return [given[name] for name in self._carried]

    def _main(self) -> tuple[int, tuple[str, ...]]:
        return next(each for each in enumerate(self._carried.values()) if self.passage.stream in each[1])

    def _with_residual(self, results: Any, residual: Tensor) -> Carried:
        at = self._main()[0]
        if residual.shape[-1] != results[at].shape[-1]:
            raise InputError(
                f"This ControlNet's output is {residual.shape[-1]} wide, and the model is {results[at].shape[-1]}. "
                "Use a ControlNet made for this model."
            )
        return [*results[:at], results[at] + residual.to(results[at].dtype), *results[at + 1 :]]

    def _may_skip(self, skipping: Skipping, before: Any, after: Any) -> bool:
        at, streams = self._main()
        added = skipping.layout.without_stand_ins(after[at] - before[at], streams)
        # Every worker adds the same numbers in the same order, so all come to the same decision.
        gather = skipping.layout.axes.deciders.all_gather
        return skipping.cache.may_skip(added, after, skipping.threshold, lambda sums: gather(sums).sum(0))
