"""Ulysses: trade "my tokens, every head" for "every token, my heads", attend, and trade back.

Each worker's heads go in several batches. While one is attended to, the later ones arrive and the earlier ones return.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .group import Group
from .wire import Wire

# Waits for a tensor that is on its way.
Arrival = Callable[[], Tensor]
# The keys ("k") and the values ("v") that left early, a batch of heads at a time.
Sent = dict[str, deque[Arrival]]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Ulysses:
    """Tensors are `[batch, tokens, heads, dim]`."""

    group: Group
    wire: Wire
    # For each batch of heads, those of each rank.
    batches: Sequence[Sequence[range]]
    # Each rank's tokens.
    query_counts: Sequence[int]
    key_counts: Sequence[int]

    def send_early(self, tensor: Tensor) -> deque[Arrival]:
        with self.group.counted_once():
            return deque(self._send(tensor, heads, self.key_counts) for heads in self.batches)

    def attend_at_once(self, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        """With one exchange each way for a batch of heads. The queries and the keys must be of the same tokens."""
        together, out = torch.cat([q, k, v]), q.new_empty(q.shape)
        with self.group.counted_once():
            for heads in self.batches:
                arrived = self._send(together, heads, self.key_counts)()
                self._send_back(attend(*arrived.unflatten(0, (3, len(q)))), heads)(out)
        return out

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sent: Sent, attend: Attend) -> Tensor:
        def send(role: str, tensor: Tensor, heads: Sequence[range]) -> Arrival:
            return sent[role].popleft() if role in sent else self._send(tensor, heads, self.key_counts)

        with self.group.counted_once():
            inputs = deque(
                (self._send(q, heads, self.query_counts), send("k", k, heads), send("v", v, heads))
                for heads in self.batches
            )
            returning = deque(
                self._send_back(attend(*[arrive() for arrive in inputs.popleft()]), heads) for heads in self.batches
            )
            out = q.new_empty(q.shape)
            while returning:
                returning.popleft()(out)
        return out

    def _send(self, tensor: Tensor, heads: Sequence[range], counts: Sequence[int]) -> Arrival:
        # On the wire the tokens come first, so that what arrives from each rank is already in place.
        parts = [self.wire.pack(tensor[:, :, span.start : span.stop]).transpose(0, 1) for span in heads]
        send, each_token, dtype = [part.numel() for part in parts], parts[self.group.rank].shape[1:], tensor.dtype
        flat = parts[0].new_empty(sum(send))
        for slot, part in zip(flat.split(send), parts, strict=True):
            slot.view(part.shape).copy_(part)
        transfer = self.group.exchange(flat, send, [count * each_token.numel() for count in counts])
        return lambda: self.wire.unpack(transfer.wait().view(sum(counts), *each_token), dtype).transpose(0, 1)

    def _send_back(self, result: Tensor, heads: Sequence[range]) -> Callable[[Tensor], None]:
        packed = self.wire.pack(result).transpose(0, 1)
        _, batch, _, width = packed.shape
        shapes = [torch.Size((self.query_counts[self.group.rank], batch, len(span), width)) for span in heads]
        send, receive = [count * packed.shape[1:].numel() for count in self.query_counts], [s.numel() for s in shapes]
        transfer = self.group.exchange(packed.reshape(-1), send, receive)

        def write(out: Tensor) -> None:
            for part, shape, span in zip(transfer.wait().split(receive), shapes, heads, strict=True):
                out[:, :, span.start : span.stop] = self.wire.unpack(part.view(shape), out.dtype).transpose(0, 1)

        return write
