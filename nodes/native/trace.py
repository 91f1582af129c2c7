"""What one forward computed and gathered, in the terms of the planner's cost model."""

import math
import statistics
from collections import Counter

from torch import Tensor

from ...dist_backend.planning.cost import LayerShape, ModelShape, Work
from ...dist_backend.protocol.messages import EngineTrace
from .sharding.tensor import sharding_of


class Trace:
    def __init__(self, batch: int = 1) -> None:
        self._batch = batch
        # By the fields of a `LayerShape`.
        self._layers: Counter[tuple[tuple[str, ...], tuple[str, ...], int, int, int, int, int]] = Counter()
        self._streams: dict[str, int] = {}
        self._width = self._itemsize = 1
        self._gathered_bytes = 0
        self._reasons: Counter[str] = Counter()
        self._latest: list[tuple[str, int]] = []
        # For each block.
        self._gathers: list[int] = []

    def _stream(self, tensor: Tensor, tokens: int) -> tuple[str]:
        tokens = -(-tokens // self._batch)
        name = f"{'split' if sharding_of(tensor) else 'whole'} {tokens}"
        self._streams[name] = tokens
        return (name,)

    def block(self, hidden: Tensor | None) -> None:
        self.count_gathers()
        self._gathers.append(0)
        if hidden is not None:
            self._width, self._itemsize = hidden.shape[-1], hidden.itemsize

    def linear(self, x: Tensor, inputs: int, outputs: int) -> None:
        self._layers[self._stream(x, math.prod(x.shape[:-1])), (), 0, outputs, inputs * outputs, 0, 1] += 1

    def attention(self, q: Tensor, k: Tensor) -> None:
        queries, keys = (self._stream(each, each.shape[0] * each.shape[2]) for each in (q, k))
        self._layers[queries, keys, k.shape[1], q.shape[1] * q.shape[3], 0, 0, max(1, q.shape[1] // k.shape[1])] += 1

    def gather(self, reason: str, size: int) -> None:
        self._latest.append((reason, size))

    def count_gathers(self) -> None:
        """Called as a block starts or ends. The few gathers before the first and after the last do not count."""
        for reason, size in self._latest if self._gathers else ():
            self._gathers[-1] += 1
            self._gathered_bytes += size
            self._reasons[reason] += 1
        self._latest = []

    def finish(self, is_split: bool) -> EngineTrace:
        terms = [LayerShape(count, *sizes) for sizes, count in self._layers.items()]
        split = [name for name in self._streams if name.startswith("split")]
        shape = ModelShape(terms, split, len(self._gathers), self._width, self._itemsize)
        gathers = statistics.median_low(self._gathers or [0])
        reasons = [name for name, _ in self._reasons.most_common(3)]
        return EngineTrace(shape, Work(self._batch, self._streams), is_split, gathers, self._gathered_bytes, reasons)
