"""Tensor parallel: sharing out a block's heads and hidden layers, as its family declares them.

DTensor sums the results. It does not hold the weights: it cuts evenly, and knows nothing of heads or packed formats.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..models.families.record import ParallelLayers
from ..utils.shares import spans
from ..weights.header import Weight
from ..weights.tensor_shard import TensorShard, alignment
from .group import Group

# Matrix kernels are fastest, and some only work, on multiples of this.
_HIDDEN_STEP = 16
# A layer's name in the block -> the name of its matrix in the file, that matrix, and the layer's first row in it.
Locate = Callable[[str], tuple[str, Weight, int]]


def linears(block: nn.Module, names: Sequence[str]) -> dict[str, nn.Linear]:
    found = dict(block.named_modules())
    return {name: layer for name in names if isinstance(layer := found.get(name), nn.Linear)}


def share_block(
    block: nn.Module, declared: Sequence[ParallelLayers], locate: Locate, group: Group
) -> dict[str, TensorShard]:
    """Fit the block's attentions to this worker's heads, and say how each of the file's matrices is cut."""
    cuts: dict[str, TensorShard] = {}
    taken: dict[str, int] = {}
    for layers in declared:
        colwise, rowwise = linears(block, layers.colwise), linears(block, layers.rowwise)
        if not colwise:
            continue
        attention: Any = block.get_submodule(layers.attention) if layers.attention else None
        width = next(iter(colwise.values())).out_features // (1 + layers.gated)
        # The units that are shared out: heads, or single columns.
        count = attention.heads if attention else width
        # Each matrix that has this dimension: its name, its weight, which dim, the first index, and the size of a unit.
        matrices = [
            (source, weight, 0, first + half * width, layer.out_features // (1 + layers.gated) // count)
            for (source, weight, first), layer in zip(map(locate, colwise), colwise.values(), strict=True)
            for half in range(1 + layers.gated)
        ]
        for source, weight, _ in map(locate, rowwise):
            matrices.append((source, weight, 1, taken.get(source, 0), width // count))
            taken[source] = matrices[-1][3] + width
        steps = (math.lcm(alignment(weight, dim), unit) // unit for _, weight, dim, _, unit in matrices)
        step = math.lcm(1 if attention else _HIDDEN_STEP, *steps)
        own = spans(range(-(-count // step)), group.size)[group.rank]
        mine = range(own.start * step, min(own.stop * step, count)) or range(min(step, count))
        for source, weight, dim, first, unit in matrices:
            if first % alignment(weight, dim):
                raise InputError(
                    f"{source} is {weight.format}, which can be cut only at multiples of {alignment(weight, dim)}, "
                    f"and a part of it starts at {first}. Set tensor_parallel_degree to 1, or use another format."
                )
            cut = cuts.get(source, TensorShard(dim, joins=bool(dim or not rowwise)))
            span = range(first + mine.start * unit, first + mine.stop * unit)
            ordered = tuple(sorted((*cut.spans, span), key=lambda each: each.start))
            cuts[source] = replace(cut, spans=ordered, borrowed=cut.borrowed + (span,) * (not own))
        if attention:
            _share_heads(attention, layers, slice(mine.start, mine.stop), width // count, bool(own), group)
    return cuts


def _share_heads(attention: Any, layers: ParallelLayers, heads: slice, dim: int, counts: bool, group: Group) -> None:
    width, attention.heads = attention.heads * dim, heads.stop - heads.start
    for child in attention.children():
        if isinstance(child, nn.RMSNorm) and child.normalized_shape == (width,) and width > dim:
            columns = slice(heads.start * dim, heads.stop * dim)
            child.forward = functools.partial(_norm_across, child, columns, counts, group)  # type: ignore[method-assign]
    attention.own_heads = heads
    if layers.by_head:
        attention.set_processor(_OwnTables(attention.processor, heads, layers.by_head))


@dataclass(frozen=True)
class _OwnTables:
    processor: Callable[..., Tensor]
    heads: slice
    indices: tuple[int, ...]

    def __call__(self, *args: Any) -> Tensor:
        own = (arg[:, :, self.heads] if at in self.indices and arg is not None else arg for at, arg in enumerate(args))
        return self.processor(*own)


class _OwnGates(nn.Module):
    def __init__(self, layer: nn.Module, heads: slice) -> None:
        super().__init__()
        self.layer, self._heads = layer, heads

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[..., self._heads]


def share_gates(model: nn.Module) -> None:
    """Slice each gate's output, since one row a head is too few to cut in every format. Call after loading layers."""
    attention: Any
    for attention in list(model.modules()):
        if hasattr(attention, "own_heads") and (gates := getattr(attention, "to_gate_logits", None)):
            attention.to_gate_logits = _OwnGates(gates, attention.own_heads)


def _norm_across(norm: nn.RMSNorm, columns: slice, counts: bool, group: Group, x: Tensor) -> Tensor:
    """An RMS norm over all the heads, of which this worker has some."""
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_() * counts
    scale = (group.all_reduce(squares) / norm.normalized_shape[0] + (norm.eps or 0)).rsqrt_()
    return (x * scale).mul_(norm.weight[columns]).to(x.dtype)
