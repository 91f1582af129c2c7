"""Replaying each block, with its exchanges, as a CUDA graph.

torch's own `cudagraphs` backend would copy a block's weights before each replay, because they are not parameters.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree


class CudaGraphRunner:
    """Records and replays the graphs. Blocks run in turn, so all share their input and output buffers and one pool."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.clear()

    def clear(self) -> None:
        """Drop every graph. Call this when the weights move, because a graph holds their addresses."""
        self._buffers: dict[Hashable, Tensor] = {}
        # For each input buffer, the tensor that it has a copy of.
        self._copied: dict[Hashable, Tensor] = {}
        self._seen: dict[Hashable, Any] = {}
        self._replays: dict[Hashable, Callable[[], None]] = {}
        self._pool: Any = None

    def run(self, forward: Callable[..., Any], layout: Hashable, block: nn.Module, args: Any, kwargs: Any) -> Any:
        leaves, tree = pytree.tree_flatten((args, kwargs))
        key = block, layout, tuple((each.shape, each.dtype) if isinstance(each, Tensor) else each for each in leaves)
        if key not in self._seen:
            # The first call runs eagerly: it chooses kernels and opens links, which a graph cannot record.
            out = forward(block, args, kwargs)
            results, shape = pytree.tree_flatten(out)
            self._seen[key] = [self._buffer(("out", at), each) for at, each in enumerate(results)], shape
            return out
        inputs = [self._copy_in(at, each) for at, each in enumerate(leaves)]
        outputs, shape = self._seen[key]

        def compute() -> None:
            args, kwargs = pytree.tree_unflatten(inputs, tree)
            for kept, each in zip(outputs, pytree.tree_leaves(forward(block, args, kwargs)), strict=True):
                if kept is not None:
                    kept.copy_(each)

        if key not in self._replays:
            self._replays[key] = self._record(compute)
        self._replays[key]()
        return pytree.tree_unflatten([None if each is None else each.clone() for each in outputs], shape)

    def _buffer(self, slot: Hashable, like: Any) -> Any:
        if not isinstance(like, Tensor):
            return like
        if (key := (slot, like.shape, like.dtype)) not in self._buffers:
            self._buffers[key] = like.new_empty(like.shape)
        return self._buffers[key]

    def _copy_in(self, slot: int, value: Any) -> Any:
        buffer = self._buffer(slot, value)
        if isinstance(value, Tensor) and self._copied.get(slot) is not value:
            self._copied[slot] = value
            buffer.copy_(value)
        return buffer

    def _record(self, compute: Callable[[], None]) -> Callable[[], None]:
        if self._stream is None:
            return compute
        graph, self._pool = torch.cuda.CUDAGraph(), self._pool or torch.cuda.graph_pool_handle()
        # Not `torch.cuda.graph`, which would wait for the GPU and empty its cache for every block.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # NCCL's watchdog thread makes CUDA calls of its own meanwhile.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                compute()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph.replay
