"""yunchang's `LongContextAttention`, the attention of xDiT, as a rival and as a second opinion."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def long_context_attention(
    ulysses: int, ring: int, on_gpu: bool, dtype: torch.dtype = torch.float32
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """For `[batch, tokens, heads, dim]`, with even shares. Raises `ModuleNotFoundError` if yunchang is missing."""
    import yunchang
    import yunchang.kernels

    if not on_gpu:
        # It calls torch's flash kernel, whose counterpart for the CPU has another name.
        cpu_kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        yunchang.kernels.attention._scaled_dot_product_flash_attention = cpu_kernel
    yunchang.set_seq_parallel_pg(ulysses, ring, dist.get_rank(), dist.get_world_size())
    # On a GPU the flash kernel takes only half precision.
    kernel = "TORCH_EFFICIENT" if on_gpu and dtype == torch.float32 else "TORCH_FLASH"
    return yunchang.LongContextAttention(attn_type=yunchang.kernels.AttnType[kernel])


def split_with_yunchang(model: Any, is_flux: bool) -> None:
    """Cut the tokens of diffusers' Wan or Flux before its blocks and gather its output, much as xDiT does."""
    rank, size = dist.get_rank(), dist.get_world_size()
    attention = long_context_attention(size, 1, model.device.type == "cuda", model.dtype)
    plain = F.scaled_dot_product_attention

    def own(tensor: Tensor, dim: int = 1) -> Tensor:
        return tensor.chunk(size, dim)[rank]

    def attend(query: Tensor, key: Tensor, value: Tensor, **unused: Any) -> Tensor:
        if query.shape[2] != key.shape[2]:
            return plain(query, key, value)
        with mock.patch.object(F, "scaled_dot_product_attention", plain):
            return attention(*(each.transpose(1, 2) for each in (query, key, value))).transpose(1, 2)

    def gather(module: Any, arguments: Any, out: Tensor) -> Tensor:
        parts = [torch.empty_like(out) for _ in range(size)]
        dist.all_gather(parts, out.contiguous())
        return torch.cat(parts, dim=1)

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_flux:
            image, text, pooled, timestep, image_ids, text_ids = args
            args = own(image), own(text), pooled, timestep, own(image_ids, 0), own(text_ids, 0)
        with mock.patch.object(F, "scaled_dot_product_attention", attend):
            return original(*args, **kwargs)

    if not is_flux:
        model.rope.register_forward_hook(lambda module, arguments, tables: tuple(map(own, tables)))
        model.blocks[0].register_forward_pre_hook(lambda module, arguments: (own(arguments[0]), *arguments[1:]))
    model.proj_out.register_forward_hook(gather)
    model.forward = functools.partial(forward, model.forward)
