"""What ComfyUI's process and a worker both know about a model that the worker builds from its file."""

import functools
import uuid
import zlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import comfy.weight_adapter
import torch
from torch import Tensor, nn

from ...dist_backend.protocol import plain
from .stock_layer import CAST_KEYS, model_dtype

_ADAPTERS = {
    each.__name__: plain.exactly(each, lambda adapter: [adapter.weights], functools.partial(each, set()))
    for each in comfy.weight_adapter.adapters
}


def _is_layout(value: Any) -> bool:
    return (type(value).__module__, type(value).__name__) == ("comfy.ldm.minimax.model", "PackedLayout")


KINDS = {
    "uuid": plain.exactly(uuid.UUID, lambda value: [value.hex], uuid.UUID),
    # MiniMax H3's, which has no methods.
    "layout": plain.Kind(_is_layout, lambda value: [vars(value)], lambda fields: SimpleNamespace(**fields)),
    **_ADAPTERS,
}


def vae_recipe(stock: Any, prefixes: Sequence[str]) -> dict[str, Any]:
    """For a VAE whose weights have those prefixes in its file."""
    model = stock.first_stage_model
    dtypes = {
        f"{path}.{key}".lstrip("."): _dtype_in_use(module, key, each, stock.vae_dtype)
        for path, module in model.named_modules()
        for key, each in (module._parameters | module._buffers).items()
        if each is not None
    }
    return {"prefixes": list(prefixes), "dtype": stock.vae_dtype, "dtypes": dtypes, "outline": outline_of(model)}


def _dtype_in_use(module: Any, key: str, tensor: Tensor, computes_in: torch.dtype) -> torch.dtype:
    """Under dynamic VRAM, a layer keeps the file's dtype and casts at each use."""
    is_cast = key in CAST_KEYS and tensor.is_floating_point() and not hasattr(tensor, "__tensor_flatten__")
    return computes_in if is_cast else model_dtype(module, key, tensor)


def outline_of(model: nn.Module) -> int:
    """A checksum of its modules' names, and of the classes of those that are no single layer."""
    classes = (type(each).__qualname__ if each._modules else "" for each in model.modules())
    return zlib.crc32(repr([*dict(model.named_modules()), *classes]).encode())
