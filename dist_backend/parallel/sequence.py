"""Attention between token streams, whichever of them are split."""

import functools

import torch
from torch import Tensor

from ..attention.kernels import Kernel, Partial, merge
from ..families.record import Attention
from .group import Group
from .layout import Layout
from .pipeline import StaleKeys
from .ring import ring_attention
from .ulysses import ulysses_attention


def attend(
    layout: Layout,
    site: Attention,
    kernel: Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    stale: StaleKeys | None = None,
) -> Tensor:
    """This worker's rows of the attention that one worker would compute. `stale` has the other patches' keys."""
    if not layout.is_split(site.keys):
        return kernel(q, k, v, bias)[0]
    if bias is not None:
        raise NotImplementedError("An attention bias over split keys is not supported.")
    if (real := layout.real_tokens(site.keys)) is not None:
        k, v = k[:, real], v[:, real]
    ring, ulysses = layout.axes.ring, layout.axes.ulysses

    def with_stale(k: Tensor, v: Tensor, first: int, ranks: int) -> tuple[Tensor, Tensor]:
        if stale is None:
            return k, v
        return stale.refresh(
            k, v, None if layout.patch is None else layout.places(site.keys, range(first, first + ranks))
        )

    if not layout.is_split(site.queries):
        # Every worker has all the queries, so only their results need to travel, never the keys.
        partial = kernel(q, *with_stale(k, v, layout.axes.sequence_rank, 1))
        return _merge_across(ring, _merge_across(ulysses, partial))[0].to(q.dtype)

    def by_ring_rank(counts: list[int]) -> list[list[int]]:
        return [counts[at : at + ulysses.size] for at in range(0, len(counts), ulysses.size)]

    def round_the_ring(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Stale keys are kept on this side of Ulysses, so that they are never sent again.
        counts = [sum(each) for each in by_ring_rank(layout.counts(site.keys, all_patches=True))]
        return ring_attention(ring, q, *with_stale(k, v, ring.rank * ulysses.size, ulysses.size), counts, kernel)

    queries, keys = (by_ring_rank(layout.counts(streams))[ring.rank] for streams in (site.queries, site.keys))
    if (real := layout.real_tokens(site.queries)) is None:
        return ulysses_attention(ulysses, q, k, v, queries, keys, round_the_ring)
    out = torch.zeros_like(q)
    out[:, real] = ulysses_attention(ulysses, q[:, real], k, v, queries, keys, round_the_ring)
    return out


def _merge_across(group: Group, partial: Partial) -> Partial:
    """Every rank merges in the same order, so that replicated streams stay identical."""
    if group.size == 1:
        return partial
    out, lse = partial
    gathered = group.all_gather(torch.cat([out.float(), lse.unsqueeze(-1)], dim=-1))
    return functools.reduce(merge, ((each[..., :-1], each[..., -1]) for each in gathered))
