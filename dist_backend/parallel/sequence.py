"""Attention between token streams, whichever of them are split."""

import functools

import torch
from torch import Tensor

from ..attention.kernels import Kernel, Partial, merge
from ..families.record import Attention
from .group import Group
from .layout import Layout
from .ring import ring_attention
from .ulysses import ulysses_attention


def attend(
    layout: Layout, site: Attention, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
) -> Tensor:
    """This worker's rows of the attention that one worker would compute."""
    if not layout.is_split(site.keys):
        return kernel(q, k, v, bias)[0]
    if bias is not None:
        raise NotImplementedError("An attention bias over split keys is not supported.")
    if (real := layout.real_tokens(site.keys)) is not None:
        k, v = k[:, real], v[:, real]
    if not layout.is_split(site.queries):
        # Every worker has all the queries, so only their results need to travel, never the keys.
        partial = kernel(q, k, v)
        for group in (layout.axes.ulysses, layout.axes.ring):
            partial = _merge_across(group, partial)
        return partial[0].to(q.dtype)
    if (real := layout.real_tokens(site.queries)) is None:
        return _ulysses_around_ring(layout, site, kernel, q, k, v)
    out = torch.zeros_like(q)
    out[:, real] = _ulysses_around_ring(layout, site, kernel, q[:, real], k, v)
    return out


def _ulysses_around_ring(layout: Layout, site: Attention, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    ring, ulysses = layout.axes.ring, layout.axes.ulysses

    def by_ring_rank(streams: tuple[str, ...]) -> list[list[int]]:
        counts = layout.counts(streams)
        return [counts[at : at + ulysses.size] for at in range(0, len(counts), ulysses.size)]

    queries, keys = by_ring_rank(site.queries), by_ring_rank(site.keys)
    inner = functools.partial(ring_attention, ring, key_counts=[sum(counts) for counts in keys], kernel=kernel)
    return ulysses_attention(ulysses, q, k, v, queries[ring.rank], keys[ring.rank], inner)


def _merge_across(group: Group, partial: Partial) -> Partial:
    """Every rank merges in the same order, so that replicated streams stay identical."""
    if group.size == 1:
        return partial
    out, lse = partial
    gathered = group.all_gather(torch.cat([out.float(), lse.unsqueeze(-1)], dim=-1))
    return functools.reduce(merge, ((each[..., :-1], each[..., -1]) for each in gathered))
