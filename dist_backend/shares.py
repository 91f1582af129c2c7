"""Uneven splits. Nothing is ever padded: some workers simply get one item more, or none."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def shares(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def take(tensor: Tensor, dim: int, counts: Sequence[int], part: int) -> Tensor:
    return tensor.narrow(dim, sum(counts[:part]), counts[part])


def end_to_end(counts: Sequence[int], start: int = 0) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(counts, initial=start))))


def spans(whole: range, parts: int) -> list[range]:
    return end_to_end(shares(len(whole), parts), whole.start)


def select(tensor: Tensor, dim: int, kept: Sequence[range]) -> Tensor:
    pieces = [tensor.narrow(dim, span.start, len(span)) for span in kept]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def scatter(whole: Tensor, dim: int, kept: Sequence[range], part: Tensor) -> Tensor:
    """The inverse of `select`, in place."""
    for span, piece in zip(kept, part.split([len(span) for span in kept], dim), strict=True):
        whole.narrow(dim, span.start, len(span)).copy_(piece)
    return whole
