"""What the parent needs to know of a model to place it and to plan for it."""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from ..models.families.record import Family
from ..parallel.tensor import linears
from ..planning.cost import LayerShape, ModelShape
from ..planning.placement import Footprint
from ..weights.store.weight_store import WeightStore


def shape_of(family: Family, blocks: Mapping[str, nn.Module], itemsize: int) -> ModelShape:
    """The whole model's shape, for the cost model. Call it before any layer is replaced."""
    terms: Counter[tuple[Any, ...]] = Counter()
    widths: Counter[int] = Counter()
    for name, block in blocks.items():
        stack = name.rpartition(".")[0]
        for inner in family.stacks[stack]:
            if not (colwise := list(linears(block, inner.colwise).values())):
                continue
            first = colwise[0]
            size, width = first.in_features * first.out_features, first.out_features // (1 + inner.gated)
            if inner.attention:
                module: Any = block.get_submodule(inner.attention)
                site = family.attention[f"{stack}.*.{inner.attention}"]
                is_kept = any(fnmatchcase(f"{name}.{inner.attention}.to_k", pattern) for pattern in family.run_cache)
                for_key = 0 if is_kept else 2 * module.to_k.in_features * module.to_k.out_features
                group = width // module.to_k.out_features
                terms[site.queries, site.keys, module.heads, width, 2 * size, for_key, group] += 1
                widths[first.in_features] += 1
            elif inner.rowwise:
                terms[inner.streams, (), 0, width, len(colwise) * size + first.in_features * width, 0] += 1
    layers = [LayerShape(count, *term) for term, count in terms.items()]
    return ModelShape(layers, family.split, len(blocks), max(widths), itemsize, can_swap_hidden=True)


def footprint_of(store: WeightStore, compute: torch.dtype) -> Footprint:
    movable = [unit.size for unit in store.units if unit.is_movable]
    fixed = [unit.size for unit in store.units if not unit.is_movable]
    layers = store.layers.values()
    inputs = Counter(layer.in_features for layer in layers) or Counter([0])
    unpacked = max((layer.in_features * layer.out_features for layer in layers if layer.quant), default=0)
    return Footprint(
        fixed=sum(fixed) + sum(each.size for each in store.replicated.values()),
        movable=sum(movable),
        largest_unit=max(movable, default=0),
        unpacking=2 * unpacked * compute.itemsize,
        # A feed-forward's hidden layer, its gate or its rounded copy, and about eight tensors of the model's width.
        token=(2 * max(inputs) + 8 * inputs.most_common(1)[0][0]) * compute.itemsize,
    )
