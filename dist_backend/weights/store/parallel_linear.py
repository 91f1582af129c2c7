"""A layer of which this worker has some rows or some columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...utils.shares import scatter, select
from ..formats import round_up
from ..patches import Patch
from ..tensor_shard import TensorShard, cells, grains
from .linear import StoredLinear
from .sources import TensorSource, part_of


class ParallelLinear(StoredLinear):
    def __init__(self, cut: TensorShard, total: Callable[[Tensor], Tensor], *arguments: Any) -> None:
        """`total` sums a tensor over the workers that share the layer."""
        super().__init__(*arguments)
        self._cut, self._total = cut, total
        if cut.dim == 0 and not cut.joins:
            self.width = sum(map(len, cut.spans))
        self._borrowed = [(cut.local(span.start), len(span)) for span in cut.borrowed]

    def items(self, held: Mapping[str, Tensor], streamed: bool) -> dict[Any, TensorSource]:
        items, dim = super().items(held, streamed), self._cut.dim
        padded = [round_up(side, self.stored.padding) for side in self.stored.shape]
        for role, grain in grains(self.merged.layout if self.merged else self.stored).items():
            if grain[dim]:
                rows, columns = (-(-side // size) if size else 1 for side, size in zip(padded, grain, strict=True))
                kept = [[range(rows)], [range(columns)]]
                kept[dim] = cells(self._cut.spans, grain[dim], self.stored.shape[dim], (rows, columns)[dim])
                items[self.name, role] = part_of(items[self.name, role], (rows, columns), *kept)
        return items

    def forward(self, x: Tensor) -> Tensor:
        cut = self._cut
        if cut.dim == 1:
            out = self._total(self._product(self._without_borrowed(x, -1), None))
            return out if self.bias is None else out.add_(self.bias)
        out = self._product(x, None if self.bias is None else select(self.bias, 0, cut.spans))
        if not cut.joins:
            return out
        whole = out.new_zeros(*out.shape[:-1], self.out_features)
        return self._total(scatter(whole, -1, cut.spans, self._without_borrowed(out, -1)))

    def _without_borrowed(self, tensor: Tensor, dim: int) -> Tensor:
        tensor = tensor.clone() if self._borrowed else tensor
        for start, length in self._borrowed:
            tensor.narrow(dim, start, length).zero_()
        return tensor

    def _patched(self, matrix: Tensor, patches: Sequence[Patch]) -> Tensor:
        dim, spans = self._cut.dim, self._cut.spans
        whole = scatter(matrix.new_zeros(self.stored.shape), dim, spans, self._without_borrowed(matrix, dim))
        if any(patch.reads_weight for patch in patches):
            whole = self._total(whole)
        return select(super()._patched(whole, patches), dim, spans)

    def _low_rank(self, patches: Sequence[Patch]) -> Sequence[Patch]:
        cut, own = self._cut, []
        for patch in patches:
            if cut.dim == 1:
                down = select(patch.tensors["down"].flatten(1), 1, cut.spans)
                own.append(replace(patch, tensors={**patch.tensors, "down": down}))
                continue
            for span in cut.spans:
                if (part := patch.within(span)) and part.rows:
                    own.append(replace(part, rows=(cut.local(span.start) + part.rows[0], part.rows[1])))
        return own
