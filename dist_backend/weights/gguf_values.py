"""Unpacking a GGUF tensor, with diffusers' functions."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def unpack_gguf(data: Tensor, kind: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    unpack, values, size = _gguf_type(kind)
    # fp16 is the dtype of the scales. In bf16 they would lose three bits.
    exact = dtype if dtype == torch.float32 else torch.float16
    with _KeptConstants() if data.is_cuda and not torch.compiler.is_compiling() else contextlib.nullcontext():
        return unpack(data.view(-1, size), values, size, exact).view(shape).to(dtype)


class _KeptConstants(TorchFunctionMode):
    """Caches diffusers' tables of shifts. It copies them to the GPU at every call, which makes the host wait."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _constant(tuple(args[0]), **kwargs) if func is torch.tensor else func(*args, **kwargs or {})


@functools.cache
def _constant(values: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


@functools.cache
def _gguf_type(name: str) -> tuple[Callable[..., Tensor], int, int]:
    """The function that unpacks blocks of this type, and the values and the bytes in a block."""
    import gguf
    from diffusers.quantizers.gguf.utils import dequantize_functions

    kind = gguf.GGMLQuantizationType[name]
    return dequantize_functions[kind], *gguf.GGML_QUANT_SIZES[kind]
