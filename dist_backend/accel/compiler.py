"""Compiling a model's blocks with Inductor.

Linear layers and attention stay outside the graph, as operators that call back. Inductor would only hand them to the
same kernels, and this way no format, LoRA, shard or split can cause another compile. Alike blocks share one graph.
"""

import errno
import functools
import logging
import os
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._dynamo
import torch._inductor
import torch.fx.experimental._config as shapes_config
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ..attention.intercept import Intercept, suspended
from ..errors import InputError
from ..weights.store.linear import LinearSlice, StoredLinear
from .compile_cache import CompileCache

log = logging.getLogger(__name__)

# The callables that the running block's operators look up by slot, attention last. Operators take only plain values.
_CALLEES: list[Any] = []
# Every operator is declared to mutate this, so that Inductor keeps their order. Some are collectives.
_ORDER = torch.zeros(())
_MOST_GRAPHS = 256


@torch.library.custom_op("parallel_dit::layer", mutates_args=("order",))
def _layer(order: Tensor, slot: int, x: Tensor, width: int) -> Tensor:
    return _CALLEES[slot](x).to(x.dtype).contiguous()


@torch.library.custom_op("parallel_dit::enter", mutates_args=("order",))
def _enter(order: Tensor, slot: int) -> None:
    _CALLEES[slot]()


@torch.library.custom_op("parallel_dit::ready", mutates_args=("order",))
def _ready(order: Tensor, slot: int, role: str, tensor: Tensor) -> None:
    _CALLEES[slot](role, tensor)


@torch.library.custom_op("parallel_dit::attend", mutates_args=("order",))
def _attend(order: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    return _CALLEES[-1](q, k, v, bias).contiguous()


_layer.register_fake(lambda order, slot, x, width: x.new_empty(*x.shape[:-1], width))
_enter.register_fake(lambda order, slot: None)
_ready.register_fake(lambda order, slot, role, tensor: None)
_attend.register_fake(lambda order, q, k, v, bias: q.new_empty(q.shape))


def _attend_outside(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    return _attend(_ORDER, q, k, v, bias)


_OUTSIDE = Intercept(_attend_outside)


class _AttendOutside(TorchFunctionMode):
    """Catches attention while compiling. Dynamo can trace a mode, but not a replacement of torch's function."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_OUTSIDE if func is F.scaled_dot_product_attention else func)(*args, **(kwargs or {}))


class _OpaqueLayer(nn.Module):
    def __init__(self, layer: Any, slot: int) -> None:
        super().__init__()
        self.layer, self.slot, self.weight, self.width = layer, slot, layer.weight, getattr(layer, "width", None)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return self.layer(x)
        return _layer(_ORDER, self.slot, x, self.width or x.shape[-1])


class _OpaqueHook(nn.Module):
    def __init__(self, hook: Any, slot: int, ready_slot: int) -> None:
        super().__init__()
        self.hook, self.slot, self.ready_slot = hook, slot, ready_slot
        vars(hook.attention)["on_ready"] = self.on_ready

    def on_ready(self, role: str, tensor: Tensor) -> None:
        if torch.compiler.is_compiling():
            _ready(_ORDER, self.ready_slot, role, tensor)
        else:
            self.hook.on_ready(role, tensor)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return self.hook(*args, **kwargs)
        _enter(_ORDER, self.slot)
        return self.hook.attention(*args, **kwargs)


def _plain(tensor: Tensor) -> Tensor:
    """`tensor` with standard strides and no base. Dynamo would recompile for other strides, or for a view."""
    flat = tensor.clone(memory_format=torch.contiguous_format) if tensor.storage_offset() else tensor.contiguous()
    return flat.view(-1).view(tensor.shape).detach()


class Compiler:
    """Compiles and runs one worker's blocks. `watched` tells the watchdog that a compile is under way."""

    def __init__(self, rank: int, device: torch.device, watched: Callable[[], AbstractContextManager[None]]) -> None:
        self._cache, self._watched = CompileCache(rank), watched
        self.graphs = self._sealed = 0
        self._is_out_of_space = False
        self._segments: dict[Hashable, tuple[torch.fx.GraphModule, Callable[..., Any]]] = {}
        self.failure: str | None = None
        # A graph with any tensor on the CPU would need a C++ compiler.
        _ORDER.data = _ORDER.to(device)
        dynamo: Any = torch._dynamo.config
        dynamo.recompile_limit = dynamo.accumulated_recompile_limit = _MOST_GRAPHS
        # Otherwise two lengths that happen to be equal are taken to be so always.
        shapes_config.use_duck_shape = False
        self._compiled = functools.cache(
            functools.partial(torch.compile, backend=self._inductor, dynamic=True, fullgraph=True)
        )

    def run(self, intercept: Intercept, hooks: Sequence[Any], block: Any, args: Any, kwargs: Any) -> Any:
        """Run `block` compiled. `hooks` are the `AttentionHook`s round the model's attention modules."""
        if self._is_out_of_space:
            return type(block).forward(block, *args, **kwargs)
        if not hasattr(block, "callees"):
            block.callees = _wrap_opaque_modules(block, hooks)
        _CALLEES[:] = [*block.callees, intercept.handler]
        args, kwargs = pytree.tree_map_only(Tensor, _plain, (args, kwargs))
        try:
            with suspended(), _AttendOutside():
                return self._compiled(type(block).forward)(block, *args, **kwargs)
        except (torch._dynamo.exc.TorchDynamoException, OSError) as error:
            if not any(os.strerror(each) in str(error) for each in (errno.ENOSPC, errno.EDQUOT)):
                cause = str(error).strip().partition("\n\n")[0]
                raise InputError(
                    f"TorchCompileModel failed: {cause}\nInductor needs Triton on a GPU, and a C++ compiler on the "
                    "CPU. Install that, or remove the node."
                ) from error
        finally:
            _CALLEES.clear()
        log.warning("The disk filled up during a compile, so the blocks run uncompiled until the workers restart.")
        self._is_out_of_space = True
        return type(block).forward(block, *args, **kwargs)

    def compile(self, key: Hashable, module: torch.fx.GraphModule) -> Callable[..., Any]:
        """For a segment of a recorded block. One that cannot be compiled runs as it is, and `failure` says why."""
        if key not in self._segments:
            self._segments[key] = module, torch.compile(module.forward, backend=self._inductor, fullgraph=True)
        return functools.partial(self._run_segment, *self._segments[key])

    def _run_segment(self, module: torch.fx.GraphModule, compiled: Callable[..., Any], *inputs: Any) -> Any:
        try:
            return (module.forward if self.failure else compiled)(*inputs)
        except (torch._dynamo.exc.TorchDynamoException, OSError) as error:
            self.failure = str(error).strip().partition("\n")[0]
        return module.forward(*inputs)

    def finish(self) -> None:
        """Record the cache's checksums after a request, not a compile: a kernel's first run adds its tuning."""
        if self._sealed != self.graphs:
            self._cache.seal()
            self._sealed = self.graphs

    def _inductor(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        from torch._inductor.compile_fx import compile_fx

        started = time.monotonic()
        # In this process: a pool of compilers would outlive a worker that is killed.
        # The casts are kept, so that half precision rounds where it does uncompiled.
        options = {"compile_threads": 1, "emulate_precision_casts": True, "cpp_cache_precompile_headers": False}
        with self._watched():
            compiled = compile_fx(graph, inputs, config_patches=options)
        self.graphs += 1
        log.info("Compiled one kind of block in %.0f s", time.monotonic() - started)
        return compiled


def _wrap_opaque_modules(block: nn.Module, hooks: Sequence[Any]) -> list[Any]:
    callees: list[Any] = []

    def slot(callee: Any) -> int:
        callees.append(callee)
        return len(callees) - 1

    for name, module in reversed(list(block.named_modules())[1:]):
        # Tensor parallel gives a norm that sums across workers a `forward` of its own.
        if isinstance(module, StoredLinear) or "forward" in vars(module):
            block.set_submodule(name, _OpaqueLayer(module, slot(module)))
        elif isinstance(module, LinearSlice) and isinstance(layer := module.fused.layer, StoredLinear):
            module.fused.layer = _OpaqueLayer(layer, slot(layer))
        elif module in hooks:
            block.set_submodule(name, _OpaqueHook(module, slot(module.enter), slot(module.on_ready)))
    return callees
