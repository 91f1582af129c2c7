"""An attention module's layers for queries, keys and values, cut to some of its heads for the length of a call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.shares import take


class PartialNorm:
    """An RMS norm over all the heads, as Wan's and LTX's are, on a worker that has only some of them.

    It normalises by those, which keeps the values in range. Rope is linear, so the rest can follow as one factor.
    """

    def __init__(self, norm: nn.RMSNorm, columns: range) -> None:
        self._weight, self._width = norm.weight[columns.start : columns.stop], norm.normalized_shape[0]
        self._eps, self._squares = norm.eps or torch.finfo(torch.float32).eps, list[Tensor]()

    def __call__(self, x: Tensor) -> Tensor:
        self._squares.append(torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_())
        return nn.functional.rms_norm(x, self._weight.shape, self._weight, self._eps)

    def squares(self) -> Tensor:
        """`[batch, tokens, 1]`: the sum of squares of each token so far."""
        return torch.cat(self._squares, dim=1)

    def correction(self, others: Tensor) -> Tensor:
        """The factor for each token, from the sums of squares of its other heads."""
        own = self.squares()[..., 0]
        return ((own / len(self._weight) + self._eps) / ((own + others) / self._width + self._eps)).sqrt_()


class Projections:
    def __init__(self, attention: Any) -> None:
        """Make this before the compiler wraps the module's layers."""
        self._attention, children = attention, dict(attention.named_children())
        self._layers: dict[str, Any] = {
            name: children[name] for part in "qkv" for name in (f"to_{part}", f"add_{part}_proj") if name in children
        }
        self._norms = {part: children.get(f"norm_{part}") for part in "kq"}

    @property
    def heads(self) -> int:
        """Those of the keys, if there are fewer of them."""
        return self._attention.heads

    @contextmanager
    def cut_to(self, heads: range | None, dtype: torch.dtype) -> Iterator[dict[str, PartialNorm]]:
        """Each matrix is unpacked once, however many chunks it is then called on. Yields the norms left unfinished."""
        total, norms = self.heads, dict[str, PartialNorm]()
        heads = range(total) if heads is None else heads

        def columns(width: int) -> range:
            return range(heads.start * width // total, heads.stop * width // total)

        swapped = {name: layer.cut_to(columns(layer.out_features), dtype) for name, layer in self._layers.items()}
        for part, norm in self._norms.items():
            width = self._layers[f"to_{part}"].out_features
            if len(heads) < total and isinstance(norm, nn.RMSNorm) and norm.normalized_shape == (width,):
                swapped[f"norm_{part}"] = norms[part] = PartialNorm(norm, columns(width))
        # An attribute hides the child module of the same name.
        attributes = vars(self._attention)
        attributes.update(swapped, heads=len(heads))
        try:
            yield norms
        finally:
            attributes["heads"] = total
            for name in swapped:
                del attributes[name]


def own_heads_of(rope: Tensor | None, counts: Sequence[int], rank: int) -> Tensor | None:
    """LTX's tables differ from head to head. Other families' have one entry for all."""
    return rope if rope is None or rope.shape[2] == 1 else take(rope, 2, counts, rank)
