"""Uneven splits. Nothing is ever padded: some workers simply get one item more, or none."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

# Queries times heads below which an attention kernel leaves some of a device unused.
_KERNEL_ROWS = {True: 32768, False: 1024}
_MOST_BATCHES = 8
_SMALL_BYTES = 2**16
_BISECTIONS = 60


def shares(total: int, parts: int | Sequence[float]) -> list[int]:
    """Divide `total` evenly among a number of parts, or in proportion to a list of speeds."""
    if isinstance(parts, int):
        return [total // parts + (part < total % parts) for part in range(parts)]
    counts = [int(total * speed / sum(parts)) for speed in parts]
    for _ in range(total - sum(counts)):
        counts[min(range(len(parts)), key=lambda part: (counts[part] + 1) / parts[part])] += 1
    return counts


def capped(speeds: Sequence[float], limits: Sequence[float]) -> list[float]:
    """Shares that average 1 and follow the speeds, with none above its limit. If that cannot be, there is no limit."""
    count, found = len(speeds), dict[int, float]()
    is_possible = min(limits) > 0 and sum(limits) >= count
    for at in sorted(range(count), key=lambda at: limits[at] / speeds[at]):
        rest = sum(speed for other, speed in enumerate(speeds) if other not in found)
        fair = (count - sum(found.values())) * speeds[at] / rest
        found[at] = min(fair, limits[at]) if is_possible else fair
    return [found[at] for at in range(count)]


def consecutive(sizes: Sequence[int], speeds: Sequence[float], limits: Sequence[float]) -> list[int]:
    """How many of the items each part takes in turn, at least one, so that the slowest part is the quickest.

    No part's sum is above its limit. The list is empty if that cannot be.
    """

    def within(seconds: float) -> list[int]:
        counts, first = list[int](), 0
        for part, (speed, limit) in enumerate(zip(speeds, limits, strict=True)):
            sums = itertools.accumulate(sizes[first : len(sizes) - (len(speeds) - 1 - part)])
            counts.append(sum(each <= limit and (not at or each <= seconds * speed) for at, each in enumerate(sums)))
            first += counts[-1]
        return counts if first == len(sizes) and all(counts) else []

    low, high = 0.0, 2 * sum(sizes) / min(speeds)
    for _ in range(_BISECTIONS):
        low, high = (low, middle) if within(middle := (low + high) / 2) else (middle, high)
    return within(high)


def balanced(sizes: Sequence[int], parts: int) -> list[int]:
    """For each item, the part that takes it, so that the parts' sums are close."""
    owners, loads = [0] * len(sizes), [0] * parts
    for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
        owners[at] = loads.index(min(loads))
        loads[owners[at]] += sizes[at]
    return owners


def head_batches(queries: int, heads: int, on_gpu: bool) -> int:
    """How many batches to exchange a worker's heads in, so that one is attended to while the others travel."""
    return max(1, min(heads, _MOST_BATCHES, queries * heads // _KERNEL_ROWS[on_gpu]))


def is_small(size: int) -> bool:
    """Whether sending that many bytes takes less time than starting an exchange does."""
    return size < _SMALL_BYTES


def take(tensor: Tensor, dim: int, counts: Sequence[int], part: int) -> Tensor:
    return tensor.narrow(dim, sum(counts[:part]), counts[part])


def end_to_end(counts: Sequence[int], start: int = 0) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(counts, initial=start))))


def spans(whole: range, parts: int | Sequence[float]) -> list[range]:
    return end_to_end(shares(len(whole), parts), whole.start)


def select(tensor: Tensor, dim: int, kept: Sequence[range]) -> Tensor:
    pieces = [tensor.narrow(dim, span.start, len(span)) for span in kept]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def scatter(whole: Tensor, dim: int, kept: Sequence[range], part: Tensor) -> Tensor:
    """The inverse of `select`, in place."""
    for span, piece in zip(kept, part.split([len(span) for span in kept], dim), strict=True):
        whole.narrow(dim, span.start, len(span)).copy_(piece)
    return whole
