"""Ring attention: queries stay put, keys and values go round, and the partial results are merged."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

from torch import Tensor

from ..attention.kernels import Kernel, Partial, merge
from ..utils.shares import head_batches, shares, spans, take
from .group import Group
from .ulysses import PendingTensor, SentEarly, drained
from .wire import EXACT, WireFormat


def ring_attention(
    group: Group,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_counts: Sequence[int],
    kernel: Kernel,
    wire: WireFormat = EXACT,
    sent: SentEarly | None = None,
) -> Tensor:
    """Tensors are `[batch, tokens, heads, dim]`. `key_counts` gives each rank's keys. `sent` is from `swap_early`."""
    if group.size == 2:
        return _swap(group, q, k, v, key_counts, kernel, wire, sent or {})
    # The caller keeps its own block alive throughout. With the block in use and the block on its way that
    # would make three, so the keys go round in two halves: a half in use and a half arriving make one.
    halves = [shares(count, 2) for count in key_counts]
    total: Partial | None = None
    for lap in range(2):
        own = [wire.pack(take(tensor, 1, halves[group.rank], lap)) for tensor in (k, v)]
        for block in _circulate(group, own, [counts[lap] for counts in halves]):
            partial = kernel(q, *(wire.unpack(each, q.dtype) for each in block))
            total = partial if total is None else merge(total, partial)
            del block, partial
    assert total is not None
    return total[0].to(q.dtype)


def swap_early(group: Group, tensor: Tensor, counts: Sequence[int], wire: WireFormat) -> Iterator[PendingTensor]:
    """In a ring of two, start sending all of `tensor` to the other rank, a batch of heads at a time."""
    with group.counted_once():
        parts = (wire.pack(tensor[:, :, heads]) for heads in _batches(tensor, counts))
        return drained(deque(pass_on(group, part, counts[1 - group.rank]) for part in parts))


def _batches(like: Tensor, counts: Sequence[int]) -> list[slice]:
    count = head_batches(sum(counts) // 2, like.shape[2], like.is_cuda)
    return [slice(span.start, span.stop) for span in spans(range(like.shape[2]), count)]


def _swap(
    group: Group,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    counts: Sequence[int],
    kernel: Kernel,
    wire: WireFormat,
    sent: SentEarly,
) -> Tensor:
    """A ring of two. Nothing is forwarded, so each rank starts on the other's first heads while the rest travel."""
    batches, group_size = _batches(k, counts), q.shape[2] // max(1, k.shape[2])

    def send(role: str, tensor: Tensor) -> PendingTensor:
        return next(sent[role]) if role in sent else pass_on(group, wire.pack(tensor), counts[1 - group.rank])

    with group.counted_once():
        theirs = deque((send("k", k[:, :, heads]), send("v", v[:, :, heads])) for heads in batches)
        out, lse = kernel(q, k, v)
        for heads in (slice(each.start * group_size, each.stop * group_size) for each in batches):
            partial = kernel(q[:, :, heads], *[wire.unpack(arrive(), q.dtype) for arrive in theirs.popleft()])
            out[:, :, heads] = merge((out[:, :, heads], lse[:, :, heads]), partial)[0]
    return out


def _circulate(group: Group, block: list[Tensor], counts: Sequence[int]) -> Iterator[list[Tensor]]:
    """Yield each rank's block in turn. While the caller works on one, the next is travelling."""
    for hop in range(1, group.size):
        arrivals = [pass_on(group, tensor, counts[(group.rank - hop) % group.size]) for tensor in block]
        yield block
        block = [arrive() for arrive in arrivals]
    yield block


def pass_on(group: Group, tensor: Tensor, tokens: int, heads: int | None = None) -> PendingTensor:
    """Send `tensor` to the next rank, and receive one like it from the rank before, of these sizes at dims 1 and 2."""
    shape = len(tensor), tokens, tensor.shape[2] if heads is None else heads, *tensor.shape[3:]
    send, receive = group.only(group.rank + 1, tensor.numel()), group.only(group.rank - 1, math.prod(shape))
    transfer = group.exchange(tensor.reshape(-1), send, receive)
    return lambda: transfer.wait().view(shape)
