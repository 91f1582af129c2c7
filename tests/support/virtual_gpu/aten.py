"""aten's kernels that only CUDA has. They are registered for the CPU, to which `csrc/kernels.cpp` sends every call.

Each refuses the dtypes that the real one does, and returns its results in the real one's shapes.
"""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LIBRARY = torch.library.Library("aten", "IMPL")
_FP4 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
# How many values of a row share a scale.
_BLOCKS = {F.ScalingType.BlockWise1x16.value: 16, F.ScalingType.BlockWise1x32.value: 32}


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The output, laid out with the tokens before the heads, and the log-sum-exp."""
    if not q.dtype == k.dtype == v.dtype or (bias is not None and bias.dtype != q.dtype):
        raise RuntimeError("The queries, keys, values and bias must have one dtype")
    if any(each.stride(-1) != 1 for each in (q, k, v)):
        raise RuntimeError("The last dimension must be contiguous")
    dtype, dim, scale = q.dtype, v.shape[-1], scale or q.shape[-1] ** -0.5
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    # The CPU's kernel takes only heads of one size.
    q, k, v = (F.pad(each.float(), (0, max(dim, q.shape[-1]) - each.shape[-1])) for each in (q, k, v))
    mask = None if bias is None else bias.float()
    out, lse = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)
    return out[..., :dim].transpose(1, 2).to(dtype).contiguous().transpose(1, 2), lse.contiguous()


def _require_half(q: Tensor, kernel: str) -> None:
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError(f"{kernel} supports only fp16 and bf16")


def _unused(count: int) -> list[Tensor]:
    """In place of the results that only dropout and the backward pass need."""
    return [torch.zeros((), dtype=torch.int64) for _ in range(count)]


@torch.library.impl(_LIBRARY, "_scaled_dot_product_efficient_attention", "CPU")
def _efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    needs_lse: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    out, lse = _attend(q, k, v, bias, is_causal, scale)
    return out, F.pad(lse, (0, -lse.shape[-1] % 32)) if needs_lse else lse[..., :0], *_unused(2)


@torch.library.impl(_LIBRARY, "_scaled_dot_product_flash_attention", "CPU")
def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    _require_half(q, "FlashAttention")
    return *_attend(q, k, v, None, is_causal, scale), *_unused(2), q.shape[2], k.shape[2], *_unused(3)


@torch.library.impl(_LIBRARY, "_scaled_dot_product_cudnn_attention", "CPU")
def _cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    needs_lse: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    _require_half(q, "cuDNN's attention")
    out, lse = _attend(q, k, v, bias, is_causal, scale)
    return out, lse[..., None], *_unused(2), q.shape[2], k.shape[2], *_unused(3)


@torch.library.impl(_LIBRARY, "cudnn_batch_norm", "CPU")
def _cudnn_batch_norm(x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    return *torch.native_batch_norm(x, weight, bias, *others), torch.empty(0, dtype=torch.uint8)


def _int_mm(a: Tensor, b: Tensor) -> Tensor:
    """The CPU has one, which is very slow without special instructions. fp64 holds these sums exactly."""
    return (a.double() @ b.double()).int()


def _unscaled(rows: Tensor, scales: Sequence[Tensor], recipes: Sequence[int], swizzles: Sequence[int]) -> Tensor:
    if rows.dtype == torch.float4_e2m1fn_x2:
        packed = rows.view(torch.uint8).long()
        rows = torch.tensor(_FP4)[torch.stack([packed & 15, packed >> 4], -1).flatten(1)]
    rows = rows.float()
    for scale, recipe, is_tiled in itertools.zip_longest(scales, recipes, swizzles):
        if not (block := _BLOCKS.get(recipe)):
            rows = rows * scale.float().reshape(-1, 1)
            continue
        if not is_tiled:
            raise RuntimeError("cuBLAS takes block scales only in tiles")
        # A tile has the scales of 128 rows and 4 blocks. Within it, rows that are 32 apart are next to each other.
        tiles = scale.float().view(-(-len(rows) // 128), -1, 32, 4, 4).permute(0, 3, 2, 1, 4)
        by_value = tiles.flatten(0, 2).flatten(1).repeat_interleave(block, 1)
        rows = rows * by_value[: len(rows), : rows.shape[1]]
    return rows


def _scaled_mm(a: Tensor, b: Tensor, *arguments: Any) -> Tensor:
    """The CPU has one, which takes no block scales."""
    bias, dtype = arguments[6:8]
    if not (a.stride(1) == b.stride(0) == 1) or a.shape[1] % 16 or b.shape[1] % 16:
        raise RuntimeError("cuBLAS needs a row-major and a column-major matrix, whose sides are multiples of 16")
    weight = _unscaled(b.t(), *arguments[3:6])
    return F.linear(_unscaled(a, *arguments[:3]), weight, None if bias is None else bias.float()).to(dtype)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    _LIBRARY.impl("_int_mm", _int_mm, "CPU", allow_override=True)
    _LIBRARY.impl("_scaled_mm_v2", _scaled_mm, "CPU", allow_override=True)


@torch.library.impl(_LIBRARY, "cudnn_convolution", "CPU")
def _cudnn_convolution(
    x: Tensor,
    weight: Tensor,
    padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    *switches: bool,
) -> Tensor:
    no_padding = [0] * len(padding)
    out = torch.convolution(x.float(), weight.float(), None, stride, padding, dilation, False, no_padding, groups)
    return out.to(x.dtype)
