"""Ulysses: trade "my tokens, every head" for "every token, my heads", attend, and trade back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..shares import shares
from .group import Group, Transfer


def ulysses_attention(
    group: Group,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_counts: Sequence[int],
    key_counts: Sequence[int],
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Tensors are `[batch, tokens, heads, dim]`. The counts give each rank's tokens."""
    if group.size == 1:
        return attend(q, k, v)
    batch, tokens, all_heads, dim = q.shape
    heads = shares(all_heads, group.size)
    mine = heads[group.rank]
    inputs = ((q, query_counts), (k, key_counts), (v, key_counts))
    transfers = [_send_heads(group, tensor, heads, counts) for tensor, counts in inputs]
    # On the wire the tokens come first, so that what arrives from each rank is already in place.
    out = attend(*(transfers.pop(0).wait().view(sum(counts), batch, mine, dim).transpose(0, 1) for _, counts in inputs))
    receive = [tokens * batch * count * dim for count in heads]
    flat = group.exchange(
        out.transpose(0, 1).reshape(-1), [count * batch * mine * dim for count in query_counts], receive
    ).wait()
    del out
    parts = zip(flat.split(receive), heads, strict=True)
    return torch.cat([part.view(tokens, batch, count, dim).transpose(0, 1) for part, count in parts], dim=2)


def _send_heads(group: Group, tensor: Tensor, heads: list[int], token_counts: Sequence[int]) -> Transfer:
    batch, tokens, _, dim = tensor.shape
    send = [tokens * batch * count * dim for count in heads]
    flat = tensor.new_empty(sum(send))
    for slot, part in zip(flat.split(send), tensor.transpose(0, 1).split(heads, dim=2), strict=True):
        slot.view(part.shape).copy_(part)
    return group.exchange(flat, send, [count * batch * heads[group.rank] * dim for count in token_counts])
