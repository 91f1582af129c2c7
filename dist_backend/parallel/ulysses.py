"""Ulysses: trade "my tokens, every head" for "every token, my heads", attend, and trade back.

Each worker's heads go in several batches. While one is attended to, the later ones arrive and the earlier ones return.
On the wire a rank's part is `[tokens, batch, heads, dim]`, so that what arrives from all the ranks is already in order.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .group import Group, Transfer
from .wire import WireFormat

# Waits for a tensor that is on its way.
PendingTensor = Callable[[], Tensor]
# The queries ("q"), keys ("k") and values ("v") that have begun to leave, a batch of heads at a time.
SentEarly = dict[str, Iterator[PendingTensor]]
LocalAttention = Callable[[Tensor, Tensor, Tensor], Tensor]


class HeadBatch:
    """Consecutive heads, from `first` on, that are exchanged together. Rank i takes the next `counts[i]` of them."""

    def __init__(self, first: int, counts: Sequence[int]) -> None:
        self.counts = counts
        # Neighbouring ranks that take as many heads are served by one copy: (first head, ranks, heads of each).
        self._runs = []
        for heads, ranks in ((heads, len(list(alike))) for heads, alike in itertools.groupby(counts)):
            self._runs.append((first, ranks, heads))
            first += ranks * heads

    def views(self, tensor: Tensor) -> list[Tensor]:
        """These heads of `[batch, tokens, heads, dim]`, in the wire's order: `[ranks, tokens, batch, heads, dim]`."""
        (batch, tokens, _, dim), (row, token, head, column) = tensor.shape, tensor.stride()
        return [
            tensor.as_strided(
                (ranks, tokens, batch, heads, dim),
                (heads * head, token, row, head, column),
                tensor.storage_offset() + first * head,
            )
            for first, ranks, heads in self._runs
        ]


def _like(flat: Tensor, views: list[Tensor]) -> list[Tensor]:
    parts = flat.split_with_sizes([each.numel() for each in views]) if len(views) > 1 else [flat]
    return [part.view(each.shape) for part, each in zip(parts, views, strict=True)]


@dataclass(frozen=True)
class Ulysses:
    """Tensors are `[batch, tokens, heads, dim]`. The counts are each rank's tokens."""

    group: Group
    wire: WireFormat
    batches: Sequence[HeadBatch]
    query_counts: Sequence[int]
    key_counts: Sequence[int]

    def send_early(self, role: str, tensor: Tensor) -> Iterator[PendingTensor]:
        counts = self.query_counts if role == "q" else self.key_counts
        with self.group.counted_once():
            return half_sent(self._send(tensor, counts), len(self.batches))

    def run_at_once(self, q: Tensor, k: Tensor, v: Tensor, local_attention: LocalAttention) -> Tensor:
        """Like `run`, but q, k and v travel in one exchange. The queries and the keys must be of the same tokens."""
        with self.group.counted_once():
            inputs = self._send(torch.cat([q, k, v]), self.key_counts)
            return self._bring_back((local_attention(*arrive().chunk(3)) for arrive in inputs), q)

    def run(self, q: Tensor, k: Tensor, v: Tensor, sent: SentEarly, local_attention: LocalAttention) -> Tensor:
        with self.group.counted_once():
            others = (sent.get(role) or self._send(each, self.key_counts) for role, each in (("k", k), ("v", v)))
            inputs = deque(zip(sent.get("q") or self._send(q, self.query_counts), *others, strict=True))
            results = (local_attention(*[arrive() for arrive in inputs.popleft()]) for _ in self.batches)
            return self._bring_back(results, q)

    def _send(self, tensor: Tensor, counts: Sequence[int]) -> Iterator[PendingTensor]:
        """Lazy: a batch of heads is sent only when the iterator reaches it."""
        packed = self.wire.pack(tensor)
        return (self._send_batch(packed, heads, counts, tensor.dtype) for heads in self.batches)

    def _send_batch(self, packed: Tensor, heads: HeadBatch, counts: Sequence[int], dtype: torch.dtype) -> PendingTensor:
        (batch, tokens, _, dim), own, views = packed.shape, heads.counts[self.group.rank], heads.views(packed)
        send, each_token = [tokens * batch * count * dim for count in heads.counts], batch * own * dim
        if len(views) == 1:
            flat = views[0].reshape(-1)
        else:
            flat = packed.new_empty(sum(send))
            for slot, view in zip(_like(flat, views), views, strict=True):
                slot.copy_(view)
        transfer = self.group.exchange(flat, send, [count * each_token for count in counts])
        layout = (batch, sum(counts), own, dim), (own * dim, each_token, dim, 1)
        return lambda: self.wire.unpack(transfer.wait().as_strided(*layout), dtype)

    def _bring_back(self, results: Iterator[Tensor], like: Tensor) -> Tensor:
        """`results` are computed as they are asked for, so each is on its way back before the next begins."""
        returning = deque(self._send_back(next(results), heads) for heads in self.batches)
        out = self.wire.new_packed(like)
        for heads in self.batches:
            views = heads.views(out)
            for view, part in zip(views, _like(returning.popleft().wait(), views), strict=True):
                view.copy_(part)
        return self.wire.unpack(out, like.dtype)

    def _send_back(self, result: Tensor, heads: HeadBatch) -> Transfer:
        packed = self.wire.pack(result)
        (batch, _, own, dim), tokens = packed.shape, self.query_counts[self.group.rank]
        send = [count * batch * own * dim for count in self.query_counts]
        receive = [tokens * batch * count * dim for count in heads.counts]
        return self.group.exchange(packed.transpose(0, 1).reshape(-1), send, receive)


def half_sent(batches: Iterator[PendingTensor], count: int) -> Iterator[PendingTensor]:
    """Start the first half of the `count` batches now. With all, the first queries would queue behind the last keys."""
    return itertools.chain(drained(deque(itertools.islice(batches, (count + 1) // 2))), batches)


def drained(arrivals: deque[PendingTensor]) -> Iterator[PendingTensor]:
    """Empties `arrivals` as it yields, so that each buffer is freed once it has been attended to."""
    while arrivals:
        yield arrivals.popleft()
