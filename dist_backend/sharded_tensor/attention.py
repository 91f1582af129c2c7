"""Attention on sharded tensors."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..attention.choice import AttentionSize
from ..attention.kernels import Kernel, Partial, heads_first, merge
from ..parallel.mesh import ParallelGroups
from ..parallel.sequence import SequenceParallelAttention, Tokens
from ..parallel.wire import WireFormat
from ..utils.shares import scatter, select
from .chunks import StaleKeys
from .dispatcher import DISPATCHER, Role, one_step
from .features import feature_sharding, own_features
from .own_heads import attend_and_return
from .partition import Axis, Level, Partition, Sharding
from .rules import whole
from .tape import Tape
from .tensor import Memory, ShardedTensor, dense, local_part, sharding_of

# Takes plain q, k and v as `[batch, heads, tokens, dim]`, and a mask of four dims or None.
LocalAttention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
# Gives a kernel that stands in for this one. The spans put all the workers' tokens back in their order.
AroundKernel = Callable[[Kernel, Sequence[range]], Kernel]
_BATCH, _HEADS, _TOKENS = range(3)
_REASON = "attention"


class Method(NamedTuple):
    """How the model asked for an attention."""

    local: LocalAttention
    # Whether it is ordinary attention, so that any kernel will do.
    is_plain: bool
    # Whether `local` takes each query by itself.
    by_row: bool
    around: AroundKernel | None = None
    # Whether `local` keeps no state, so that it can be given a few heads at a time while the others travel.
    is_stateless: bool = False
    # Under the exchange `hidden`: how the result's tokens are to be shared out, if that is known.
    tokens: Partition | None = None


@dataclass(frozen=True, eq=False)
class Exchange:
    """An attention among the workers, on each one's own `[batch, tokens, heads, dim]`."""

    attention: SequenceParallelAttention
    kernel: Kernel
    # The indices of the arguments that may be sent ahead of the call.
    early: Sequence[int]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attention.attend(self.kernel, q, k, v)

    def send_early(self, index: int, tensor: Tensor) -> None:
        self.attention.send_early("qkv"[index], tensor)


class ShardedAttention:
    def __init__(
        self,
        groups: ParallelGroups,
        axis: Axis,
        wire: WireFormat,
        exchange: str,
        kernel: Callable[[AttentionSize], Kernel],
        stale: StaleKeys | None = None,
    ) -> None:
        self.stale = stale
        self._groups, self._axis, self._wire, self._sends, self._kernel = groups, axis, wire, exchange, kernel
        self._exchanges: dict[tuple[object, ...], Exchange] = {}

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, method: Method, by_head: Axis | None = None
    ) -> Tensor:
        """What `method.local` would give on the whole tensors. The workers of `by_head` take the heads in turn."""
        mask, shape = None if mask is None else whole(mask), (*q.shape[:3], v.shape[3])
        if not (by_feature := list(filter(None, map(feature_sharding, (k, v, q))))) and not by_head:
            return self._attend(q, k, v, mask, method)
        sharded = (each for each in by_feature if each.dim == _HEADS and len(each.partition.owners) == k.shape[_HEADS])
        heads = next(sharded, None)
        if by_head:
            heads = Sharding(_HEADS, Partition.of(by_head, np.arange(k.shape[_HEADS]) % by_head.group.size))
        is_by_head = heads and all(heads.partition.counts) and k.shape[_HEADS] == v.shape[_HEADS]
        if not (heads and is_by_head) or any(map(_is_split_by_head, (q, k, v))):
            return self._attend(own_features(q, None), own_features(k, None), own_features(v, None), mask, method)
        owners = np.repeat(heads.partition.owners, q.shape[_HEADS] // k.shape[_HEADS])
        queries = Sharding(_HEADS, Partition.of(heads.partition.axis, owners))
        q, k, v = own_features(q, queries), own_features(k, heads), own_features(v, heads)
        return _with_heads(self._attend(q, k, v, _cut(mask, queries), method), queries, shape)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, method: Method) -> Tensor:
        shape, local = (*q.shape[:3], v.shape[3]), method.local
        shardings = filter(None, map(sharding_of, (q, k, v)))
        rows = next((each for each in shardings if each.partition.axis.level is Level.ROWS), None)
        if rows and rows.dim == _BATCH and len(q) == len(rows.partition.owners):
            q, k, v, mask = (_cut(each, rows) for each in (q, k, v, mask))
            return _sharded(self._attend(q, k, v, mask, method), rows, shape)
        q, k, v = (each if self._along(each) else whole(each) for each in (q, k, v))
        queries, keys = self._along(q), self._along(k) or self._along(v)
        if not (queries or keys):
            return _run(local, q, k, v, mask)
        if queries and queries.dim == _BATCH:
            return _sharded(_run(local, *(_cut(each, queries) for each in (q, k, v, mask))), queries, shape)
        is_by_token = all(each is None or each.dim == _TOKENS for each in (queries, keys))
        if self.stale and keys and is_by_token and method.by_row:
            k, v, keys = self.stale.refreshed(k, keys), self.stale.refreshed(v, keys), None
            if not queries:
                return _run(local, q, k, v, mask)
        is_ordinary = method.is_plain and mask is None and not self.stale
        if is_by_token and is_ordinary and q.shape[::3] == k.shape[::3] == v.shape[::3]:
            tape = DISPATCHER.tape if queries and not method.around else None
            if queries and isinstance(tape, Tape) and (theirs := tape.for_the_other_worker((k, v))):
                return self._with_recomputed(q, k, v, queries, theirs)
            # Queries that are the keys' own tokens go where those are.
            queries = keys if method.around and keys else queries
            exchange = self._exchange(q.shape, queries, k.shape, keys, self._sends == "keys")
            if method.around and keys:
                kernel = method.around(exchange.kernel, keys.partition.in_order())
                exchange = Exchange(exchange.attention, kernel, ())
            return _exchanged(exchange, q, k, v, queries, keys)
        is_ulysses = self._groups.ring.size == 1 and mask is None and not self.stale and q.shape[::3] == v.shape[::3]
        if method.is_stateless and is_ulysses and is_by_token and queries and keys:
            exchange = self._exchange(q.shape, queries, k.shape, keys, gathers_keys=False)
            kernel = functools.partial(_in_order, local, queries.partition.in_order(), keys.partition.in_order())
            return _exchanged(Exchange(exchange.attention, kernel, exchange.early), q, k, v, queries, keys)
        if is_by_token and method.by_row and queries and not keys:
            return _sharded(_run(local, _cut(q, queries), k, v, _cut(mask, queries)), queries, shape)
        if is_ordinary and queries and queries.dim == _HEADS and q.shape[::3] == k.shape[::3] == v.shape[::3]:
            size = AttentionSize(q.shape[_TOKENS], k.shape[_TOKENS], 1, self._axis.group.size)
            local = functools.partial(_in_kernel, self._kernel(size))
        if queries and queries.dim == _HEADS and mask is None and (method.is_plain or method.is_stateless):
            return self._by_heads(q, k, v, mask, local, queries, method.tokens)
        return self._by_heads(q, k, v, mask, local, queries)

    def _with_recomputed(
        self, q: Tensor, k: Tensor, v: Tensor, queries: Sharding, theirs: Iterable[Sequence[Tensor]]
    ) -> Tensor:
        """A worker attends to its own keys first, while the other's tokens arrive."""
        kernel = self._kernel(AttentionSize(q.shape[_TOKENS], k.shape[_TOKENS], ring=2, needs_lse=True))
        own = [local_part(each, sharding_of(each), _REASON).transpose(1, 2) for each in (q, k, v)]
        total = one_step(Role.KERNEL, kernel, *own)
        for piece in theirs:
            total = merge(total, one_step(Role.KERNEL, kernel, own[0], *(each.transpose(1, 2) for each in piece)))
        return _sharded(total[0].to(q.dtype).transpose(1, 2), queries, (*q.shape[:3], v.shape[3]))

    def _along(self, tensor: Tensor) -> Sharding | None:
        found = sharding_of(tensor)
        return found if found and found.partition.axis is self._axis else None

    def _by_heads(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        local: LocalAttention,
        queries: Sharding | None,
        tokens: Partition | None = None,
    ) -> Tensor:
        """Each worker attends with all the tokens of some heads, as in Ulysses. This works with any mask or kernel.

        The result is shared out as those `tokens` are, or else as the queries are.
        """
        shared = max(k.shape[_HEADS], v.shape[_HEADS])
        shared = q.shape[_HEADS] if shared == 1 else shared
        owners, shape = Partition.shared_out(self._axis, shared).owners, (*q.shape[:3], v.shape[3])
        for_keys = Sharding(_HEADS, Partition.of(self._axis, owners))
        for_queries = Sharding(_HEADS, Partition.of(self._axis, np.repeat(owners, q.shape[_HEADS] // shared)))
        parts = _cut(q, for_queries), _cut(k, for_keys), _cut(v, for_keys)
        if tokens and k.shape[_HEADS] == v.shape[_HEADS] == shared and all(for_keys.partition.counts):
            attend = functools.partial(attend_and_return, local, for_keys.partition, tokens)
            return _sharded(one_step(Role.EXCHANGE, attend, *parts), Sharding(_TOKENS, tokens), shape)
        out = _run(local, *parts, _cut(mask, for_queries))
        out = local_part(_sharded(out, for_queries, shape), queries, _REASON)
        return _sharded(out, queries, shape) if queries else out

    def _exchange(
        self, q: torch.Size, queries: Sharding | None, k: torch.Size, keys: Sharding | None, gathers_keys: bool
    ) -> Exchange:
        if (key := (q[_HEADS:], queries, k[_HEADS:], keys, self._axis.speeds, gathers_keys)) not in self._exchanges:
            tokens = (
                Tokens(shape[_TOKENS], tuple(each.partition.counts) if each else ())
                for shape, each in ((q, queries), (k, keys))
            )
            settings = self._axis.speeds, self._wire, gathers_keys
            attention = SequenceParallelAttention(self._groups, next(tokens), next(tokens), *settings)
            early = range(q[_HEADS] != k[_HEADS], 3) if queries and keys and self._axis.group.size > 1 else ()
            self._exchanges[key] = Exchange(attention, self._kernel(attention.size), early)
        return self._exchanges[key]


def _exchanged(
    exchange: Exchange, q: Tensor, k: Tensor, v: Tensor, queries: Sharding | None, keys: Sharding | None
) -> Tensor:
    parts = (local_part(q, queries, _REASON), local_part(k, keys, _REASON), local_part(v, keys, _REASON))
    out = one_step(Role.EXCHANGE if keys else Role.KERNEL, exchange, *(each.transpose(1, 2) for each in parts))
    return _sharded(out.transpose(1, 2), queries, (*q.shape[:3], v.shape[3])) if queries else out.transpose(1, 2)


def _in_order(
    local: LocalAttention, queries: Sequence[range], keys: Sequence[range], q: Tensor, k: Tensor, v: Tensor
) -> Partial:
    """The model's own attention as a kernel. One that scales runs of tokens needs them in their usual order."""
    if not q.numel():
        return q, None
    queries, keys = ([range(each[-1].stop)] if each == sorted(each, key=_start) else each for each in (queries, keys))
    out = local(*heads_first(select(q, 1, queries), select(k, 1, keys), select(v, 1, keys)), None).transpose(1, 2)
    return (scatter(torch.empty_like(q), 1, queries, out) if queries[1:] else out), None


def _start(span: range) -> tuple[int, int]:
    return span.start, span.stop


def _cut(tensor, sharding: Sharding):  # type: ignore[no-untyped-def]
    """This worker's part, or the whole of a tensor that is broadcast along that dim."""
    if tensor is None:
        return None
    is_broadcast = tensor.shape[sharding.dim] != len(sharding.partition.owners)
    return local_part(tensor, None if is_broadcast else sharding, _REASON)


def _run(local: LocalAttention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return one_step(Role.KERNEL, local, q, k, v, mask) if q.numel() else q.new_empty((*q.shape[:3], v.shape[3]))


def _in_kernel(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return kernel(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))[0].transpose(1, 2)


def _sharded(local: Tensor, sharding: Sharding, shape: Sequence[int]) -> Tensor:
    """Laid out with the tokens before the heads, as fused kernels do, so that joining the heads copies nothing."""
    batch, heads, tokens, dim = shape
    _, strides, offset, dtype = dense((batch, tokens, heads, dim), local.dtype)
    if type(local) is not ShardedTensor:
        local = local.transpose(1, 2).contiguous().transpose(1, 2)
    strides = strides[0], strides[2], strides[1], strides[3]
    return ShardedTensor(local, sharding, (torch.Size(shape), strides, offset, dtype), Memory())


def _is_split_by_head(tensor: Tensor) -> bool:
    """Whether another axis than tensor parallel's shares out its heads."""
    found = sharding_of(tensor)
    if found is None or found.partition.axis.level is Level.FEATURES:
        return False
    return found.dim == _HEADS or _is_split_by_head(tensor.local)  # type: ignore[attr-defined]


def _with_heads(tensor: Tensor, heads: Sharding, shape: Sequence[int]) -> Tensor:
    """The inverse of `own_features`."""
    if (outer := sharding_of(tensor)) is None:
        return _sharded(whole(tensor), heads, shape)
    return _sharded(_with_heads(local_part(tensor, outer, _REASON), heads, outer.local_shape(shape)), outer, shape)


def is_usual_scale(scale: float | None, dim: int) -> bool:
    return scale is None or math.isclose(scale, dim**-0.5)
