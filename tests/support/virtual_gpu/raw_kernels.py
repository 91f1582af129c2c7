"""comfy-kitchen's CUDA kernels and Triton's. Like the real ones they take raw memory, so a tensor subclass never sees
the call."""

import functools
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def _through_dlpack(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.from_dlpack((value.detach() if value.requires_grad else value).__dlpack__(stream=-1))


def _as_cuda_kernel(eager: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return eager(*map(_through_dlpack, args), **{name: _through_dlpack(each) for name, each in kwargs.items()})

    return kernel


def replace_kitchens() -> None:
    """Its registry still picks the CUDA backend where it would, whose kernels are now its own plain torch code."""
    from comfy_kitchen import registry
    from comfy_kitchen.backends import cuda, eager

    names = registry.list_backends()["cuda"]["capabilities"]
    if names:
        kernels = SimpleNamespace(**{name: _as_cuda_kernel(getattr(eager, name)) for name in names})
        registry.register("cuda", kernels, {name: registry.get_constraints("cuda", name) for name in names})
    # Its attention kernels do not go through the registry, and have no such code.
    cuda._EXT_AVAILABLE = False


def _at_its_address(value: Any) -> Any:
    """A CPU tensor on the memory from this one's address to the end of its storage."""
    if not isinstance(value, Tensor):
        return value
    address = value.data_ptr()
    if not value.is_cuda:
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    size = value.untyped_storage().nbytes() - value.storage_offset() * value.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    return torch.empty(0, dtype=value.dtype).set_(storage)


def interpret_tritons() -> None:
    """A kernel is launched as usual, and run by Triton's own interpreter."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    @functools.wraps(JITFunction.run)
    def run(kernel: Any, *args: Any, **kwargs: Any) -> None:
        torch.cuda.current_stream().synchronize()
        named = {name: _at_its_address(each) for name, each in kwargs.items()}
        # The interpreter adds names of its own to the function's globals, as the compiler does not.
        function = FunctionType(kernel.fn.__code__, dict(kernel.fn.__globals__), argdefs=kernel.fn.__defaults__)
        function.__annotations__ = kernel.fn.__annotations__
        InterpretedFunction(function).run(*map(_at_its_address, args), **named)

    JITFunction.run = run
    # A kernel may call others, as `tl.sum` is.
    JITFunction.__call__ = lambda inner, *args, **kwargs: InterpretedFunction(inner.fn)(*args, **kwargs)
