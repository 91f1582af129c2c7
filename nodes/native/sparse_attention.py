"""comfy-kitchen's sparse attention for MiniMax H3, which is given the fused projection a chunk of tokens at a time.

Each worker projects its own tokens. They then trade those for heads, as in Ulysses, and run the kernel on their own.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...dist_backend.sharded_tensor.dispatcher import DISPATCHER, refuse_recording
from ...dist_backend.sharded_tensor.partition import Level, Partition, Sharding, all_gather
from ...dist_backend.sharded_tensor.rules import whole
from ...dist_backend.sharded_tensor.tensor import Memory, ShardedTensor, dense, local_part, sharding_of

_NAME = "comfy_kitchen::sol_attn_chunked"
# The arguments that have heads, and along which dim.
_HEADS_ALONG = {"kmean": 0, "vscale": 0, "coarse_gate": 2, "order": 1}


def by_heads(kernel: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(kernel)

    @functools.wraps(kernel)
    def sol_attn_chunked(*args: Any, **kwargs: Any) -> Any:
        refuse_recording("calls a kernel that is no operation of torch's")
        (_, producer), *others = signature.bind(*args, **kwargs).arguments.items()
        # All at once, since the workers would otherwise take turns with their chunks. That also fills the gate.
        chunks, given = list(producer() if callable(producer) else producer), dict(others)
        found = next(filter(None, map(sharding_of, chunks)), None)
        if not found or found.partition.axis.level is not Level.TOKENS or found.partition.axis.group.size > given["h"]:
            return kernel(list(map(whole, chunks)), **{name: _whole(each) for name, each in given.items()})
        return _on_own_heads(kernel, chunks, given)

    return sol_attn_chunked


def _on_own_heads(kernel: Callable[..., Any], chunks: list[Tensor], given: dict[str, Any]) -> Any:
    sizes, count = list(map(len, chunks)), given["h"]
    qkv = torch.cat(chunks).unflatten(1, (3, count, -1))
    chunks.clear()
    tokens, shape = sharding_of(qkv), (1, len(qkv), count, qkv.shape[3])
    assert tokens is not None
    heads = Partition.shared_out(tokens.partition.axis, count)
    qkv = whole(local_part(qkv, Sharding(2, heads), _NAME)).flatten(1)
    own = {
        name: local_part(each, Sharding(_HEADS_ALONG[name], heads), _NAME) if name in _HEADS_ALONG else _whole(each)
        for name, each in given.items()
        if each is not None
    }
    out, *statistics = kernel(qkv.split(sizes), **own | {"h": heads.count})
    del qkv
    by_token = Sharding(1, tokens.partition)
    out = local_part(ShardedTensor(out, Sharding(2, heads), dense(shape, out.dtype), Memory()), by_token, _NAME)
    # Every worker keeps all the heads' statistics, so the shares may change before the next step.
    kept = (all_gather(each, Sharding(0, heads), each.new_empty(shape[2:]), DISPATCHER.device) for each in statistics)
    return ShardedTensor(out, by_token, dense(shape, out.dtype), Memory()), *kept


def _whole(value: Any) -> Any:
    return whole(value) if isinstance(value, Tensor) else value
