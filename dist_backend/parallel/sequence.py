"""Attention between token streams, whichever of them are split."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..attention.choice import AttentionSize
from ..attention.kernels import Kernel, Partial, merge
from ..models.families.record import AttentionStreams, Project
from ..planning.config import FROM_HIDDEN_STATE
from ..utils.shares import end_to_end, head_batches, is_small, scatter, shares, spans
from .gathered_keys import GatheredKeys
from .group import Group
from .hidden_state import HiddenStateExchange, RopeTables
from .layout import Layout
from .pipeline import StaleKeys
from .projections import Projections
from .ring import ring_attention, swap_early
from .ulysses import HeadBatch, SentEarly, Ulysses
from .wire import EXACT, WireFormat

_Number = TypeVar("_Number", int, float)


class SequenceParallelAttention:
    """The attentions of a model under one layout. What depends only on sizes is worked out once, and kept."""

    def __init__(self, layout: Layout, wire: WireFormat = EXACT, exchange: str = "qkv") -> None:
        """`exchange` is what the Ulysses group sends. An attention that it does not suit sends q, k and v."""
        self._layout, self._wire, self._exchange = layout, wire, exchange
        self._ropes = RopeTables(layout.groups.ulysses)
        self._gathers: dict[tuple[AttentionStreams, int], GatheredKeys] = {}
        self._exchanges: dict[tuple[AttentionStreams, int], Ulysses] = {}
        self._ring_counts: dict[AttentionStreams, list[int]] = {}
        self.begin(None)

    def begin(self, stale: StaleKeys | None, conditioning: str | None = None) -> None:
        """Start a pass through the model. `stale` has the keys and values of PipeFusion's other chunks."""
        self._stale = stale
        if stale:
            stale.rewind()
        self._sent: SentEarly = {}
        self._ropes.begin(conditioning)

    def size_of(self, streams: AttentionStreams) -> AttentionSize:
        layout, groups = self._layout, self._layout.groups
        queries, keys = (sum(layout.lengths.get(name, 1) for name in each) for each in (streams.queries, streams.keys))
        if not layout.is_split(streams.keys):
            sharers = groups.sequence_size if layout.is_split(streams.queries) else 1
            return AttentionSize(queries // sharers or 1, keys)
        merged = groups.ring.size if layout.is_split(streams.queries) else groups.sequence_size
        if self._exchange in ("keys", "recompute"):
            # As in a ring, a worker has all the heads of its own queries.
            return AttentionSize(queries, keys, groups.sequence_size, 1, merged > 1 or self._exchange == "recompute")
        return AttentionSize(queries, keys, groups.ring.size, groups.ulysses.size, needs_lse=merged > 1)

    def from_hidden_state(
        self,
        streams: AttentionStreams,
        kernel: Kernel,
        projections: Projections,
        project: Project,
        tokens: Sequence[Tensor],
        rope: Tensor | None,
    ) -> Tensor | None:
        """As `attend`, from the attention's input. None if its queries, keys and values should travel instead."""
        layout, group = self._layout, self._layout.groups.ulysses
        if self._exchange not in FROM_HIDDEN_STATE or not layout.is_split(streams.keys):
            return None
        by_stream, heads = [layout.counts((name,)) for name in streams.keys], shares(projections.heads, layout.speeds)
        if not all(map(all, by_stream)) or (self._exchange == "hidden" and not all(heads)):
            return None
        theirs = [counts[1 - group.rank] for counts in by_stream]
        theirs = theirs if len(tokens) == len(theirs) else [sum(theirs)]
        with group.counted_once():
            their_rope = self._ropes.fetch(rope, sum(theirs))
            exchange = HiddenStateExchange(group, kernel, projections, project, tokens, rope, theirs, their_rope)
            return exchange.by_heads(heads) if self._exchange == "hidden" else exchange.by_tokens()

    def send_early(self, streams: AttentionStreams, role: str, tensor: Tensor) -> None:
        """Start the next `attend`'s "q", "k" or "v" on its way, while the other projections are being computed.

        Queries may be given only if they have as many heads as the keys.
        """
        layout = self._layout
        if not (layout.is_split(streams.queries) and layout.is_split(streams.keys)) or self._is_small(streams, tensor):
            return
        tensor = layout.without_placeholders(tensor, streams.queries if role == "q" else streams.keys)
        if role == "q" and (self._exchange == "keys" or layout.groups.ulysses.size == 1):
            return
        if self._exchange == "keys":
            self._sent[role] = self._gathered_keys(streams, tensor).send_early(tensor)
        elif layout.groups.ulysses.size > 1:
            self._sent[role] = self._ulysses(streams, tensor).send_early(role, tensor)
        elif layout.groups.ring.size == 2 and self._stale is None:
            self._sent[role] = swap_early(layout.groups.ring, tensor, layout.counts(streams.keys), self._wire)

    def _is_small(self, streams: AttentionStreams, like: Tensor) -> bool:
        (batch, _, heads, dim), tokens = like.shape, sum(map(self._layout.lengths.__getitem__, streams.keys))
        return streams.queries == streams.keys and is_small(tokens * batch * heads * dim * like.itemsize)

    def attend(
        self, streams: AttentionStreams, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
    ) -> Tensor:
        """This worker's rows of the attention that one worker would compute."""
        layout, sent, self._sent = self._layout, self._sent, {}
        if not layout.is_split(streams.keys):
            return kernel(q, k, v, bias)[0]
        if bias is not None:
            raise NotImplementedError("An attention bias over split keys is not supported.")
        k, v = layout.without_placeholders(k, streams.keys), layout.without_placeholders(v, streams.keys)
        ring, ulysses = layout.groups.ring, layout.groups.ulysses
        if not layout.is_split(streams.queries):
            # Every worker has all the queries, so only their results need to travel, never the keys.
            partial = kernel(q, *self._with_stale(streams, k, v, layout.groups.sequence_rank, 1))
            return _merge_across(ring, _merge_across(ulysses, partial))[0].to(q.dtype)
        if streams not in self._ring_counts:
            by_rank = self._by_ring_rank(layout.counts(streams.keys, all_chunks=True))
            self._ring_counts[streams] = list(map(sum, by_rank))
        counts = self._ring_counts[streams]

        def round_the_ring(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            # Stale keys are cached after Ulysses' all-to-all, so that they are never sent again.
            k, v = self._with_stale(streams, k, v, ring.rank * ulysses.size, ulysses.size)
            if ring.size == 1:
                return kernel(q, k, v)[0]
            return ring_attention(ring, q, k, v, counts, kernel, self._wire, sent if ulysses.size == 1 else {})

        # The queries that share a key's head travel as one head.
        group = q.shape[2] // k.shape[2], q.shape[3]

        def by_query_head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return round_the_ring(q.unflatten(3, group).flatten(2, 3), k, v).reshape(q.shape)

        real = layout.without_placeholders(q, streams.queries)
        if ulysses.size == 1:
            out = round_the_ring(real, k, v)
        elif self._exchange == "keys":
            out = self._gathered_keys(streams, k).run(real, k, v, sent, kernel)
        elif real.shape == k.shape and self._is_small(streams, k):
            out = self._ulysses(streams, k).run_at_once(real, k, v, round_the_ring)
        elif group[0] == 1:
            out = self._ulysses(streams, k).run(real, k, v, sent, round_the_ring)
        else:
            by_key_head = real.unflatten(2, (k.shape[2], group[0])).flatten(3)
            out = self._ulysses(streams, k).run(by_key_head, k, v, sent, by_query_head).view(real.shape)
        positions = layout.real_tokens(streams.queries)
        return out if positions is None else scatter(torch.zeros_like(q), 1, positions, out)

    def _gathered_keys(self, streams: AttentionStreams, like: Tensor) -> GatheredKeys:
        if (key := (streams, like.shape[2])) not in self._gathers:
            layout, group, heads = self._layout, self._layout.groups.ulysses, like.shape[2]
            count = head_batches(sum(layout.counts(streams.queries)) // group.size, heads, like.is_cuda)
            self._gathers[key] = GatheredKeys(group, spans(range(heads), count), layout.counts(streams.keys))
        return self._gathers[key]

    def _ulysses(self, streams: AttentionStreams, like: Tensor) -> Ulysses:
        if (key := (streams, like.shape[2])) not in self._exchanges:
            self._exchanges[key] = self._plan_ulysses(*key, like.is_cuda)
        return self._exchanges[key]

    def _plan_ulysses(self, streams: AttentionStreams, heads: int, on_gpu: bool) -> Ulysses:
        layout, groups = self._layout, self._layout.groups
        # Heads are shared alike all round the ring, and batched alike in every chunk.
        by_rank = shares(heads, [sum(each) for each in zip(*self._by_ring_rank(layout.speeds), strict=True)])
        queries = sum(layout.lengths[stream] for stream in streams.queries) // (groups.ring.size * layout.chunks)
        count = head_batches(queries, max(by_rank), on_gpu)
        by_batch = list(zip(*(shares(each, count) for each in by_rank), strict=True))
        positions = end_to_end(list(map(sum, by_batch)))
        batches = [HeadBatch(span.start, each) for span, each in zip(positions, by_batch, strict=True)]
        query_counts = self._by_ring_rank(layout.counts(streams.queries))[groups.ring.rank]
        key_counts = self._by_ring_rank(layout.counts(streams.keys))[groups.ring.rank]
        return Ulysses(groups.ulysses, self._wire, batches, query_counts, key_counts)

    def _by_ring_rank(self, values: list[_Number]) -> list[list[_Number]]:
        size = self._layout.groups.ulysses.size
        return [values[at : at + size] for at in range(0, len(values), size)]

    def _with_stale(
        self, streams: AttentionStreams, k: Tensor, v: Tensor, first: int, ranks: int
    ) -> tuple[Tensor, Tensor]:
        if self._stale is None:
            return k, v
        if self._layout.chunk is None:
            return self._stale.refresh(k, v, None)
        return self._stale.refresh(k, v, self._layout.positions(streams.keys, range(first, first + ranks)))


def _merge_across(group: Group, partial: Partial) -> Partial:
    """Every rank merges in the same order, so that replicated streams stay identical."""
    if group.size == 1:
        return partial
    out, lse = partial
    gathered = group.all_gather(torch.cat([out.float(), lse.unsqueeze(-1)], dim=-1))
    return functools.reduce(merge, ((each[..., :-1], each[..., -1]) for each in gathered))
