"""The places in a worker where tensors go to a kernel without passing through torch's operations."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import comfy.ops
import comfy_kitchen
from comfy_kitchen import registry

from ...dist_backend.sharded_tensor.dispatcher import refuse_recording
from ...dist_backend.sharded_tensor.raw_kernels import Kernel, Launches, on_gathered
from ...dist_backend.sharded_tensor.tensor import ShardedTensor
from ...dist_backend.worker.split_model import SplitModel
from .sparse_attention import by_heads
from .weights import with_fetched_weights


class KernelHooks:
    """There is one in a process. It leaves calls on plain tensors to the code that was called."""

    def __init__(self) -> None:
        # The one that is running.
        self.model: SplitModel
        self._launches, self._has_triton = Launches(), False
        self._wrappers = {"cast_bias_weight": with_fetched_weights, "linear_input_act": self._around_fused_linear}
        for name in self._wrappers.keys() & vars(comfy.ops).keys():
            setattr(comfy.ops, name, self.wrapped(comfy.ops, name, getattr(comfy.ops, name)))
        registry.get_implementation = _around_kitchen(registry.get_implementation)
        if hasattr(comfy_kitchen, "sol_attn_chunked"):
            comfy_kitchen.sol_attn_chunked = by_heads(comfy_kitchen.sol_attn_chunked)

    def wrapped(self, owner: object, name: str, value: Any) -> Any:
        """What to set on `owner` for a pack's replacement of that name, so that our hook stays round it."""
        return self._wrappers[name](value) if owner is comfy.ops and name in self._wrappers else value

    def begin_call(self, model: SplitModel) -> None:
        self.model = model
        # Importing Triton takes time, so that is left to a pack's code, which has arrived by now.
        if not self._has_triton and (jit := sys.modules.get("triton.runtime.jit")):
            jit.KernelInterface.__getitem__, self._has_triton = (
                self._around_triton(jit.KernelInterface.__getitem__),
                True,
            )

    def end_run(self) -> None:
        self._launches.end_run()
        vars(self).pop("model", None)

    def _around_fused_linear(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def fused(linear: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
            return self.model.fused_linear(function, linear, x, *args, **kwargs)

        return fused

    def _around_triton(self, on_grid: Callable[..., Any]) -> Callable[..., Any]:
        """This is outside Triton's tuning, which launches a kernel more often on some workers than on others."""

        def bind(kernel: Any, grid: Any) -> Callable[..., Any]:
            identity = id(kernel), getattr(grid, "__code__", None) or repr(grid)
            name = f"triton::{getattr(kernel, '__name__', 'kernel')}"
            return _if_sharded(on_grid(kernel, grid), functools.partial(self._launches.launch, name, identity))

        return bind


kernel_hooks = functools.cache(KernelHooks)


def _around_kitchen(find: Callable[..., Any]) -> Callable[..., Any]:
    """Most of comfy-kitchen's functions are torch operations, with rules. Some go straight to their kernel."""

    def find_for_sharded(func_name: str, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        run = functools.partial(on_gathered, f"comfy_kitchen::{func_name}")
        return _if_sharded(find(func_name, *args, **kwargs), run)

    return find_for_sharded


def _if_sharded(function: Callable[..., Any], run: Callable[[Kernel, Sequence[Any]], Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        def kernel(given: Sequence[Any]) -> Any:
            return function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))

        refuse_recording("calls a kernel that is no operation of torch's")
        arguments = (*args, *kwargs.values())
        return run(kernel, arguments) if ShardedTensor in map(type, arguments) else function(*args, **kwargs)

    return call
