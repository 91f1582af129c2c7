"""Fused attention kernels behind one signature.

A kernel takes q, k and v as `[batch, tokens, heads, dim]`. It returns the output, shaped like q, and the fp32
log-sum-exp of the scores as `[batch, queries, heads]`. With that, results over separate blocks of keys merge exactly.
A kernel that was not asked for the log-sum-exp may return None instead.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

Partial = tuple[Tensor, Any]
# The log-sum-exp over no keys. Finite, so that merging two empty results gives no NaN.
_NO_KEYS = -1e30


class Kernel(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Partial: ...


def merge(first: Partial, second: Partial) -> Partial:
    """Attention over two blocks of keys, in fp32, from the attention over each."""
    share = torch.sigmoid(second[1] - first[1]).unsqueeze(-1)
    return torch.lerp(first[0].float(), second[0].float(), share), torch.logaddexp(first[1], second[1])


def for_any_shape(select: Callable[[Tensor, Tensor, Tensor], Kernel]) -> Kernel:
    """Runs the kernel that `select` picks for each call, and handles the shapes that fused kernels reject."""

    def run_kernel(q: Tensor, k: Tensor, v: Tensor) -> Partial:
        # An uneven split can leave a worker no queries, keys or heads.
        if not (q.numel() and k.numel()):
            return torch.zeros_like(q), q.new_full(q.shape[:3], _NO_KEYS, dtype=torch.float32)
        # In grouped-query attention, each head of the keys and values serves several of the queries'.
        if q.shape[2] != k.shape[2]:
            k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for each in (k, v))
        return select(q, k, v)(q, k, v)

    return run_kernel


def heads_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def torch_cpu(q: Tensor, k: Tensor, v: Tensor, needs_lse: bool = True) -> Partial:
    out, lse = torch._scaled_dot_product_flash_attention_for_cpu(*heads_first(q, k, v))
    return out.transpose(1, 2), lse.transpose(1, 2).float() if needs_lse else None


def torch_flash(q: Tensor, k: Tensor, v: Tensor, needs_lse: bool = True) -> Partial:
    out, lse, *_ = torch._scaled_dot_product_flash_attention(*heads_first(q, k, v))
    return out.transpose(1, 2), lse.transpose(1, 2) if needs_lse else None


def torch_cudnn(q: Tensor, k: Tensor, v: Tensor, needs_lse: bool = True) -> Partial:
    if min(q.shape[1], k.shape[1]) == 1:
        # cuDNN has no plan for a single token.
        return torch_efficient(q, k, v, needs_lse)
    out, lse, *_ = torch._scaled_dot_product_cudnn_attention(*heads_first(q, k, v), None, needs_lse)
    # Some versions of torch give the log-sum-exp a trailing dim of 1.
    return out.transpose(1, 2), lse.flatten(2).transpose(1, 2) if needs_lse else None


def torch_efficient(q: Tensor, k: Tensor, v: Tensor, needs_lse: bool = True) -> Partial:
    out, lse, *_ = torch._scaled_dot_product_efficient_attention(*heads_first(q, k, v), None, needs_lse)
    # Its log-sum-exp is padded to a multiple of 32 queries.
    return out.transpose(1, 2), lse[..., : q.shape[1]].transpose(1, 2) if needs_lse else None
