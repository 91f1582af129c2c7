"""Uneven splits. Nothing is ever padded: some workers simply get one item more, or none."""

from collections.abc import Sequence

from torch import Tensor


def shares(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def take(tensor: Tensor, dim: int, counts: Sequence[int], part: int) -> Tensor:
    return tensor.narrow(dim, sum(counts[:part]), counts[part])
