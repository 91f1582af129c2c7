"""Ring attention: queries stay put, keys and values go round, and the partial results are merged."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from ..attention.kernels import Kernel, Partial, merge
from ..shares import shares, take
from .group import Group


def ring_attention(group: Group, q: Tensor, k: Tensor, v: Tensor, key_counts: Sequence[int], kernel: Kernel) -> Tensor:
    """Tensors are `[batch, tokens, heads, dim]`. `key_counts` gives each rank's keys."""
    if group.size == 1:
        return kernel(q, k, v)[0]
    # The caller keeps its own block alive throughout. Beyond two ranks, the block in use and the block on its
    # way would make three, so the keys go round in two halves: a half in use and a half arriving make one.
    laps = 1 if group.size == 2 else 2
    pieces = [shares(count, laps) for count in key_counts]
    total: Partial | None = None
    for lap in range(laps):
        own = [take(tensor, 1, pieces[group.rank], lap) for tensor in (k, v)]
        for block in _circulate(group, own, [counts[lap] for counts in pieces]):
            partial = kernel(q, *block)
            total = partial if total is None else merge(total, partial)
            del block, partial
    assert total is not None
    return total[0].to(q.dtype)


def _circulate(group: Group, block: list[Tensor], counts: Sequence[int]) -> Iterator[list[Tensor]]:
    """Yield each rank's block in turn. While the caller works on one, the next is travelling."""
    batch, _, heads, dim = block[0].shape
    for hop in range(1, group.size):
        tokens = counts[(group.rank - hop) % group.size]
        send = group.only(group.rank + 1, block[0].numel())
        receive = group.only(group.rank - 1, batch * tokens * heads * dim)
        transfers = [group.exchange(tensor.reshape(-1), send, receive) for tensor in block]
        yield block
        block = [transfer.wait().view(batch, tokens, heads, dim) for transfer in transfers]
    yield block
