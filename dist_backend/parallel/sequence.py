"""One attention among the workers that share a sequence, whether its queries, its keys or both are split."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..attention.choice import AttentionSize
from ..attention.kernels import Kernel, Partial, merge
from ..utils.shares import end_to_end, head_batches, is_small, shares, spans
from .gathered_keys import GatheredKeys
from .group import Group
from .mesh import ParallelGroups
from .ring import ring_attention, swap_early
from .ulysses import HeadBatch, SentEarly, Ulysses
from .wire import EXACT, WireFormat

_Number = TypeVar("_Number", int, float)


class Tokens(NamedTuple):
    """An attention's queries, or its keys."""

    length: int
    # How many each sequence rank has, which may be none. Empty if every rank has them all.
    counts: Sequence[int] = ()


class SequenceParallelAttention:
    """Tensors are `[batch, tokens, heads, dim]`. What depends only on sizes is worked out once, and kept."""

    def __init__(
        self,
        groups: ParallelGroups,
        queries: Tokens,
        keys: Tokens,
        speeds: Sequence[float] = (),
        wire: WireFormat = EXACT,
        gathers_keys: bool = False,
    ) -> None:
        """With `gathers_keys`, the Ulysses group sends its keys and values to all, and keeps its queries."""
        self._groups, self._wire, self._gathers_keys = groups, wire, gathers_keys
        is_split = groups.sequence.size > 1
        self._queries, self._keys = (each if is_split else Tokens(each.length) for each in (queries, keys))
        self._speeds = list(speeds or [1.0] * groups.sequence.size)
        self._ring_counts = list(map(sum, self._by_ring_rank(self._keys.counts)))
        self._gathers: dict[int, GatheredKeys] = {}
        self._exchanges: dict[int, Ulysses] = {}
        self._sent: SentEarly = {}

    @property
    def size(self) -> AttentionSize:
        groups, queries, keys = self._groups, self._queries.length, self._keys.length
        if not self._keys.counts:
            return AttentionSize(queries // (len(self._queries.counts) or 1) or 1, keys)
        merged = groups.ring.size if self._queries.counts else groups.sequence.size
        if self._gathers_keys:
            # As in a ring, a worker has all the heads of its own queries.
            return AttentionSize(queries, keys, groups.sequence.size, 1, merged > 1)
        return AttentionSize(queries, keys, groups.ring.size, groups.ulysses.size, needs_lse=merged > 1)

    def send_early(self, role: str, tensor: Tensor) -> None:
        """Start the next `attend`'s "q", "k" or "v" on its way, while the other projections are being computed.

        Queries may be given only if they have as many heads as the keys.
        """
        groups = self._groups
        if not (self._queries.counts and self._keys.counts) or self._is_small(tensor):
            return
        if role == "q" and (self._gathers_keys or groups.ulysses.size == 1):
            return
        if self._gathers_keys:
            self._sent[role] = self._gathered_keys(tensor).send_early(tensor)
        elif groups.ulysses.size > 1:
            self._sent[role] = self._ulysses(tensor).send_early(role, tensor)
        elif groups.ring.size == 2:
            self._sent[role] = swap_early(groups.ring, tensor, list(self._keys.counts), self._wire)

    def _is_small(self, like: Tensor) -> bool:
        batch, _, heads, dim = like.shape
        return self._queries == self._keys and is_small(self._keys.length * batch * heads * dim * like.itemsize)

    def attend(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """This worker's rows of the attention that one worker would compute."""
        ring, ulysses, sent, self._sent = self._groups.ring, self._groups.ulysses, self._sent, {}
        if not self._keys.counts:
            return kernel(q, k, v)[0]
        if not self._queries.counts:
            # Every worker has all the queries, so only their results need to travel, never the keys.
            return _merge_across(ring, _merge_across(ulysses, kernel(q, k, v)))[0].to(q.dtype)

        def round_the_ring(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if ring.size == 1:
                return kernel(q, k, v)[0]
            return ring_attention(
                ring, q, k, v, self._ring_counts, kernel, self._wire, sent if ulysses.size == 1 else {}
            )

        # The queries that share a key's head travel as one head.
        group = q.shape[2] // k.shape[2], q.shape[3]

        def by_query_head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return round_the_ring(q.unflatten(3, group).flatten(2, 3), k, v).reshape(q.shape)

        if ulysses.size == 1:
            return round_the_ring(q, k, v)
        if self._gathers_keys:
            return self._gathered_keys(k).run(q, k, v, sent, kernel)
        if q.shape == k.shape and self._is_small(k):
            return self._ulysses(k).run_at_once(q, k, v, round_the_ring)
        if group[0] == 1:
            return self._ulysses(k).run(q, k, v, sent, round_the_ring)
        by_key_head = q.unflatten(2, (k.shape[2], group[0])).flatten(3)
        return self._ulysses(k).run(by_key_head, k, v, sent, by_query_head).view(q.shape)

    def _gathered_keys(self, like: Tensor) -> GatheredKeys:
        if (heads := like.shape[2]) not in self._gathers:
            group = self._groups.ulysses
            count = head_batches(self._queries.length // group.size, heads, like.is_cuda)
            self._gathers[heads] = GatheredKeys(group, spans(range(heads), count), self._keys.counts)
        return self._gathers[heads]

    def _ulysses(self, like: Tensor) -> Ulysses:
        if (heads := like.shape[2]) not in self._exchanges:
            self._exchanges[heads] = self._plan_ulysses(heads, like.is_cuda)
        return self._exchanges[heads]

    def _plan_ulysses(self, heads: int, on_gpu: bool) -> Ulysses:
        ring = self._groups.ring
        # Heads are shared alike all round the ring.
        by_rank = shares(heads, [sum(each) for each in zip(*self._by_ring_rank(self._speeds), strict=True)])
        count = head_batches(self._queries.length // ring.size, max(by_rank), on_gpu)
        by_batch = list(zip(*(shares(each, count) for each in by_rank), strict=True))
        positions = end_to_end(list(map(sum, by_batch)))
        batches = [HeadBatch(span.start, each) for span, each in zip(positions, by_batch, strict=True)]
        queries, keys = (self._by_ring_rank(each.counts)[ring.rank] for each in (self._queries, self._keys))
        return Ulysses(self._groups.ulysses, self._wire, batches, queries, keys)

    def _by_ring_rank(self, values: Sequence[_Number]) -> list[list[_Number]]:
        size = self._groups.ulysses.size
        return [list(values[at : at + size]) for at in range(0, len(values), size)]


def _merge_across(group: Group, partial: Partial) -> Partial:
    """Every rank merges in the same order, so that whole tensors stay identical."""
    if group.size == 1:
        return partial
    out, lse = partial
    gathered = group.all_gather(torch.cat([out.float(), lse.unsqueeze(-1)], dim=-1))
    return functools.reduce(merge, ((each[..., :-1], each[..., -1]) for each in gathered))
