"""What one forward computed and gathered, in the terms of the planner's cost model."""

import statistics
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..planning.cost import LayerShape, ModelShape, Work
from ..protocol.messages import EngineTrace
from .partition import Level
from .tensor import sharding_of
from .tokens import token_count


class Mark(NamedTuple):
    layers: int
    gathers: int


class Events(NamedTuple):
    """What a part of a forward has added to the trace."""

    layers: list[Any]
    gathers: list[tuple[str, int]]


class Trace:
    def __init__(self, batch: int = 1) -> None:
        self._batch = batch
        # The fields of a `LayerShape`, with each stream as whether it is split, and its tokens.
        self._layers: list[Any] = []
        self._width = self._itemsize = 1
        self._gathered_bytes = 0
        self._reasons: Counter[str] = Counter()
        self._latest: list[tuple[str, int]] = []
        # For each block.
        self._gathers: list[int] = []

    def _stream(self, tensor: Tensor, tokens: int) -> tuple[bool, int]:
        found = sharding_of(tensor)
        return bool(found and found.partition.axis.level > Level.FEATURES), -(-tokens // self._batch)

    def block(self, hidden: Tensor | None) -> None:
        self.count_gathers()
        self._gathers.append(0)
        if hidden is not None:
            self._width, self._itemsize = hidden.shape[-1], hidden.itemsize

    def linear(self, x: Tensor, inputs: int, outputs: int) -> None:
        self._layers.append((self._stream(x, token_count(x)), None, 0, outputs, inputs * outputs, 0, 1))

    def attention(self, q: Tensor, k: Tensor) -> None:
        queries, keys = (self._stream(each, each.shape[0] * each.shape[2]) for each in (q, k))
        self._layers.append(
            (queries, keys, k.shape[1], q.shape[1] * q.shape[3], 0, 0, max(1, q.shape[1] // k.shape[1]))
        )

    def gather(self, reason: str, size: int) -> None:
        self._latest.append((reason, size))

    def mark(self) -> Mark:
        return Mark(len(self._layers), len(self._latest))

    def since(self, mark: Mark) -> Events:
        return Events(self._layers[mark.layers :], self._latest[mark.gathers :])

    def repeat(self, events: Events) -> None:
        self._layers += events.layers
        self._latest += events.gathers

    def count_gathers(self) -> None:
        """Called as a block starts or ends. The few gathers before the first and after the last do not count."""
        for reason, size in self._latest if self._gathers else ():
            self._gathers[-1] += 1
            self._gathered_bytes += size
            self._reasons[reason] += 1
        self._latest = []

    def finish(
        self, is_split: bool, replayed: int, attentions: Mapping[str, Any], left_out: Mapping[str, str]
    ) -> EngineTrace:
        """`attentions` has further fields of the `ModelShape`."""
        lengths: dict[str, int] = {}

        def named(stream: tuple[bool, int] | None) -> tuple[str, ...]:
            if stream is None:
                return ()
            lengths[name := f"{'split' if stream[0] else 'whole'} {stream[1]}"] = stream[1]
            return (name,)

        counts = Counter(self._layers).items()
        terms = [LayerShape(count, named(queries), named(keys), *sizes) for (queries, keys, *sizes), count in counts]
        split = [name for name in lengths if name.startswith("split")]
        shape = ModelShape(terms, split, len(self._gathers), self._width, self._itemsize, **attentions)
        gathers = statistics.median_low(self._gathers or [0])
        reasons = [name for name, _ in self._reasons.most_common(3)]
        work = Work(self._batch, lengths)
        return EngineTrace(shape, work, is_split, gathers, self._gathered_bytes, reasons, replayed, left_out)
