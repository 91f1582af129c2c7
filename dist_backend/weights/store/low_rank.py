"""All of one layer's plain LoRAs as one LoRA of a higher rank, so that a stack of them costs two products in all."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..patches import Patch
from .sources import TensorSource, from_host


class _Rows(NamedTuple):
    """The LoRAs that patch the same rows of the layer."""

    key: tuple[str, str]
    # (first row, count), or empty for all the rows.
    rows: tuple[int, ...]
    # Their rows of the stacked `down`, in the same form.
    ranks: tuple[int, ...]
    # The largest of their factors. Multiplying `up` by it could take small values out of fp16's range.
    alpha: float


class StackedLoras:
    def __init__(
        self, name: str, patches: Sequence[Patch], dtype: torch.dtype, version: Any, is_streamed: bool
    ) -> None:
        """The tensors of `patches` are on the host. `items` are the sources of the `tensors` that the methods take."""
        self._down, self._groups, self.items = (name, "down"), list[_Rows](), dict[Any, TensorSource]()
        by_rows: dict[tuple[int, ...], list[Patch]] = {}
        for patch in patches:
            by_rows.setdefault(tuple(patch.rows or ()), []).append(patch)

        def stack(key: Any, parts: list[Tensor], factors: list[float], dim: int) -> None:
            def make() -> Tensor:
                scaled = zip(parts, factors, strict=True)
                return torch.cat([(each if by == 1 else each.float() * by).to(dtype) for each, by in scaled], dim)

            # A streamed layer is uploaded at every step, so it is stacked once, here. Others keep no copy on the host.
            made = make() if is_streamed else None
            shape = list(parts[0].shape)
            shape[dim] = sum(each.shape[dim] for each in parts)
            self.items[key] = TensorSource(
                tuple(shape), dtype, lambda *where: from_host(make() if made is None else made).write(*where), version
            )

        downs: list[Tensor] = []
        for rows, group in by_rows.items():
            factors, first = [patch.strength * patch.scale for patch in group], sum(map(len, downs))
            alpha, key = max(factors, key=abs) or 1.0, (name, f"up {rows}")
            stack(key, [patch.tensors["up"].flatten(1) for patch in group], [each / alpha for each in factors], 1)
            downs += [patch.tensors["down"].flatten(1) for patch in group]
            ranks = (first, sum(map(len, downs)) - first) if len(by_rows) > 1 else ()
            self._groups.append(_Rows(key, rows, ranks, alpha))
        stack(self._down, downs, [1] * len(downs), 0)

    def add_to_output(self, out: Tensor, x: Tensor, tensors: Mapping[Any, Tensor], only: range | None = None) -> Tensor:
        """`out` has all the layer's rows, or `only` those."""
        thin = F.linear(x.reshape(-1, x.shape[-1]), _like(x, tensors[self._down]))
        flat = out.reshape(-1, out.shape[-1])
        for key, rows, ranks, alpha in self._groups:
            up = tensors[key]
            if only is not None:
                first = rows[0] if rows else 0
                start = max(first, only.start)
                count = min(first + len(up), only.stop) - start
                if count <= 0:
                    continue
                up, rows = up.narrow(0, start - first, count), (start - only.start, count)
            _part(flat, 1, rows).addmm_(_part(thin, 1, ranks), _like(x, up).T, alpha=alpha)
        return flat.view(out.shape)

    def add_to_matrix(self, matrix: Tensor, tensors: Mapping[Any, Tensor]) -> Tensor:
        """Add the LoRAs to `matrix`, in place."""
        down = _like(matrix, tensors[self._down])
        for key, rows, ranks, alpha in self._groups:
            _part(matrix, 0, rows).addmm_(_like(matrix, tensors[key]), _part(down, 0, ranks), alpha=alpha)
        return matrix


def _part(tensor: Tensor, dim: int, span: tuple[int, ...]) -> Tensor:
    return tensor.narrow(dim, *span) if span else tensor


def _like(other: Tensor, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == other.dtype else tensor.to(other.dtype)
