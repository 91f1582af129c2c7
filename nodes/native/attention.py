"""Attention on sharded tensors, through the exchanges that the family engine uses."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...dist_backend.models.families.record import AttentionStreams
from ...dist_backend.parallel.layout import Layout
from ...dist_backend.parallel.mesh import ParallelGroups
from ...dist_backend.parallel.sequence import SequenceParallelAttention
from ...dist_backend.utils.shares import end_to_end
from ...dist_backend.worker.engines import EngineContext
from .sharding.partition import Axis, Partition, Sharding
from .sharding.rules import whole
from .sharding.tensor import Memory, ShardedTensor, dense, local_part, sharding_of
from .trace import Trace

# Takes plain q, k and v as `[batch, heads, tokens, dim]`, and a mask of four dims or None.
LocalAttention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
_BATCH, _HEADS, _TOKENS = range(3)
_REASON = "attention"


class _CountedLayout(Layout):
    """A layout whose shares are already made. A worker may have no token."""

    def __init__(self, groups: ParallelGroups, lengths: Mapping[str, int], counts: Mapping[str, Sequence[int]]) -> None:
        super().__init__(groups, 1, lengths, ())
        self._pieces = {name: [end_to_end(list(each))] for name, each in counts.items()}

    def real_tokens(self, streams: tuple[str, ...]) -> None:
        return None


class ShardedAttention:
    def __init__(self, context: EngineContext, axis: Axis) -> None:
        self._context, self._axis = context, axis
        self._exchanges: dict[tuple[object, ...], Callable[[Tensor, Tensor, Tensor], Tensor]] = {}
        self.trace = Trace()

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, local: LocalAttention, is_plain: bool, by_row: bool
    ) -> Tensor:
        """What `local` would give on the whole tensors.

        With `is_plain` it is ordinary attention, so any kernel will do. With `by_row` it takes each query by itself.
        """
        self.trace.attention(q, k)
        return self._attend(q, k, v, None if mask is None else whole(mask), local, is_plain, by_row)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, local: LocalAttention, is_plain: bool, by_row: bool
    ) -> Tensor:
        shape = (*q.shape[:3], v.shape[3])
        outer = next((each for each in map(sharding_of, (q, k, v)) if each and each.partition.axis.is_outer), None)
        if outer and outer.dim == _BATCH and len(q) == len(outer.partition.owners):
            q, k, v, mask = (_cut(each, outer) for each in (q, k, v, mask))
            return _sharded(self._attend(q, k, v, mask, local, is_plain, by_row), outer, shape)
        q, k, v = (each if self._along(each) else whole(each) for each in (q, k, v))
        queries, keys = self._along(q), self._along(k) or self._along(v)
        if not (queries or keys):
            return local(q, k, v, mask)
        if queries and queries.dim == _BATCH:
            return _sharded(_run(local, *(_cut(each, queries) for each in (q, k, v, mask))), queries, shape)
        is_by_token = all(each is None or each.dim == _TOKENS for each in (queries, keys))
        if is_by_token and is_plain and mask is None and q.shape[::3] == k.shape[::3] == v.shape[::3]:
            exchange = self._exchange(q.shape[_TOKENS], queries, k.shape[_TOKENS], keys)
            parts = (local_part(q, queries, _REASON), local_part(k, keys, _REASON), local_part(v, keys, _REASON))
            out = exchange(*(each.transpose(1, 2) for each in parts)).transpose(1, 2)
            return _sharded(out, queries, shape) if queries else out
        if is_by_token and by_row and queries and not keys:
            return _sharded(_run(local, _cut(q, queries), k, v, _cut(mask, queries)), queries, shape)
        return self._by_heads(q, k, v, mask, local, queries)

    def _along(self, tensor: Tensor) -> Sharding | None:
        found = sharding_of(tensor)
        return found if found and found.partition.axis is self._axis else None

    def _by_heads(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, local: LocalAttention, queries: Sharding | None
    ) -> Tensor:
        """Each worker attends with all the tokens of some heads, as in Ulysses. This works with any mask or kernel."""
        shared = max(k.shape[_HEADS], v.shape[_HEADS])
        shared = q.shape[_HEADS] if shared == 1 else shared
        owners, shape = Partition.even(self._axis, shared).owners, (*q.shape[:3], v.shape[3])
        for_keys = Sharding(_HEADS, Partition.of(self._axis, owners))
        for_queries = Sharding(_HEADS, Partition.of(self._axis, np.repeat(owners, q.shape[_HEADS] // shared)))
        out = _run(local, _cut(q, for_queries), _cut(k, for_keys), _cut(v, for_keys), _cut(mask, for_queries))
        out = local_part(_sharded(out, for_queries, shape), queries, _REASON)
        return _sharded(out, queries, shape) if queries else out

    def _exchange(
        self, query_count: int, queries: Sharding | None, key_count: int, keys: Sharding | None
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        if (key := (query_count, queries, key_count, keys)) not in self._exchanges:
            counts = {name: each.partition.counts for name, each in (("q", queries), ("k", keys)) if each}
            streams = AttentionStreams(("q",), ("q" if queries and counts["q"] == counts.get("k") else "k",))
            layout = _CountedLayout(self._context.groups, {"q": query_count, "k": key_count}, counts)
            attention = SequenceParallelAttention(layout, self._context.wire, self._context.exchange)
            kernel = self._context.kernel(attention.size_of(streams))
            self._exchanges[key] = functools.partial(attention.attend, streams, kernel, bias=None)
        return self._exchanges[key]


def _cut(tensor, sharding: Sharding):  # type: ignore[no-untyped-def]
    """This worker's part, or the whole of a tensor that is broadcast along that dim."""
    if tensor is None:
        return None
    is_broadcast = tensor.shape[sharding.dim] != len(sharding.partition.owners)
    return local_part(tensor, None if is_broadcast else sharding, _REASON)


def _run(local: LocalAttention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return local(q, k, v, mask) if q.numel() else q.new_empty((*q.shape[:3], v.shape[3]))


def _sharded(local: Tensor, sharding: Sharding, shape: Sequence[int]) -> Tensor:
    """Laid out with the tokens before the heads, as fused kernels do, so that joining the heads copies nothing."""
    batch, heads, tokens, dim = shape
    _, strides, offset, dtype = dense((batch, tokens, heads, dim), local.dtype)
    if type(local) is not ShardedTensor:
        local = local.transpose(1, 2).contiguous().transpose(1, 2)
    strides = strides[0], strides[2], strides[1], strides[3]
    return ShardedTensor(local, sharding, (torch.Size(shape), strides, offset, dtype), Memory())


def is_usual_scale(scale: float | None, dim: int) -> bool:
    return scale is None or math.isclose(scale, dim**-0.5)
