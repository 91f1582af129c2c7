"""Some rows or columns of a matrix, in any format: where it may be cut, and which of its bytes that takes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from .formats import FORMATS, round_up
from .header import Weight

# The columns that one scale covers, where scales lie in tiles of 128 rows by 4.
_TILED = {"mxfp8": 32, "nvfp4": 16}


@dataclass(frozen=True)
class TensorShard:
    # 0 for outputs, 1 for inputs.
    dim: int
    spans: tuple[range, ...] = ()
    # Those of `spans` that are another worker's. They are placeholders for an empty share, and are zeroed in sums.
    borrowed: tuple[range, ...] = ()
    # Whether the workers' results are summed. They always are when inputs are cut.
    joins: bool = False

    def shape(self, whole: tuple[int, ...]) -> tuple[int, int]:
        kept = sum(map(len, self.spans))
        return (whole[0], kept) if self.dim else (kept, whole[1])

    def local(self, index: int) -> int:
        """How many of the kept rows or columns come before this one."""
        return sum(min(max(index - span.start, 0), len(span)) for span in self.spans)


def grains(weight: Weight) -> dict[str, tuple[int, int]]:
    """Each tensor is a grid of equal cells. These are the matrix's rows and columns in one cell, or 0 for all."""
    if weight.format == "gguf":
        import gguf

        return {"data": (1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[weight.options["type"]]][0])}
    found = {"data": (1, FORMATS[weight.format].values_per_byte if weight.format else 1)}
    for role, scale in weight.scales.items():
        if role == "weight_scale" and weight.format in _TILED:
            found[role] = 128, 4 * _TILED[weight.format]
        elif role == "weight_s_rel":
            found[role] = 1, weight.options["group_size"]
        elif role == "pre_quant_scale":
            found[role] = 0, 1
        else:
            found[role] = int(role in ("weight_scale", "weight_s_channel") and math.prod(scale.shape) > 1), 0
    return found


def alignment(weight: Weight, dim: int) -> int:
    """A cut must fall on a multiple of this."""
    sizes = [grain[dim] or 1 for grain in grains(weight).values()]
    if dim == 1 and weight.format in FORMATS and (FORMATS[weight.format].always_rotated or weight.options["convrot"]):
        sizes.append(weight.options["convrot_groupsize"])
    return math.lcm(*sizes)


def cells(spans: Sequence[range], grain: int, end: int, count: int) -> list[range]:
    """The cells, of `count`, that hold these spans. A span that reaches the matrix's `end` takes its padding too."""
    return [range(span.start // grain, count if span.stop == end else span.stop // grain) for span in spans]


def rows_of(tensors: Mapping[str, Tensor], weight: Weight, rows: range) -> dict[str, Tensor]:
    """Views of a matrix's data and scales that hold only these rows, whose ends must be aligned."""
    cut = {}
    for role, (grain, _) in grains(weight).items():
        cut[role] = whole = tensors[role]
        if grain:
            count = -(-round_up(weight.shape[0], weight.padding) // grain)
            (kept,) = cells([rows], grain, weight.shape[0], count)
            part = whole.view(count, -1)[kept.start : kept.stop]
            cut[role] = part.view(-1, *whole.shape[1:]) if len(whole) % count == 0 else part.view(-1)
    return cut
