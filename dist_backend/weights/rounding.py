"""Quantising a patched weight again, with the new scales and the seeded random rounding that ComfyUI would give it."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import round_up
from .header import Stored, Weight
from .quantisation import kitchen

_FP8_MOST, _FP4_MOST = 448.0, 6.0
# ComfyUI draws nvfp4's random numbers for about this many values at a time.
_NVFP4_VALUES = 2**24


def requantised_layout(weight: Weight) -> Weight:
    """`weight` with the scales that it will have once it is quantised again. The new ones are in no file."""
    scales = dict(weight.scales)
    for role in ("weight_scale", "weight_scale_2", "weight_s_channel"):
        if role in scales and not (role == "weight_scale" and weight.format in ("mxfp8", "nvfp4")):
            shape = () if str(weight.format).startswith("float8") else scales[role].shape
            if weight.format == "int8_tensorwise" and (shape or weight.options["convrot"]):
                shape = weight.shape[0], 1
            scales[role] = Stored(torch.float32, shape)
    return replace(weight, scales=scales)


def to_fp8(values: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    noise = torch.randint(256, values.shape, dtype=torch.uint8, device=values.device, generator=_seeded(values, seed))
    return kitchen().stochastic_rounding_fp8(values, noise, dtype)


def to_scaled_fp8(values: Tensor, dtype: torch.dtype, seed: int) -> dict[str, Tensor]:
    scale = values.abs().amax().float() / torch.finfo(dtype).max
    if values.dtype == torch.float16:
        # Its inverse must fit in fp16.
        scale = scale.reciprocal().clamp(max=torch.finfo(torch.float16).max).reciprocal()
    return {"data": to_fp8(values * scale.reciprocal().to(values.dtype), dtype, seed), "weight_scale": scale}


def to_mxfp8(values: Tensor, seed: int) -> dict[str, Tensor]:
    """Each 32 columns share a scale: the least power of two that brings them within range."""
    groups = _in_groups(values, 32).float()
    largest = groups.abs().amax(-1, keepdim=True)
    powers = (largest / _FP8_MOST).log2().ceil().clamp(-127, 127)
    data = to_fp8((groups / torch.where(largest > 0, powers, 0).exp2()).flatten(1), torch.float8_e4m3fn, seed)
    return {"data": data, "weight_scale": _tiled((powers[..., 0] + 127).byte())}


def to_nvfp4(values: Tensor, seed: int) -> dict[str, Tensor]:
    """One scale for the matrix, and one in fp8 for each 16 columns."""
    outer, groups = values.abs().amax() / (_FP8_MOST * _FP4_MOST), _in_groups(values, 16)
    inner = (groups.abs().amax(-1) / _FP4_MOST / outer).clamp(max=_FP8_MOST).to(torch.float8_e4m3fn)
    scaled = (groups / (outer * inner.to(values.dtype))[..., None]).nan_to_num().flatten(1)
    generator, rows = _seeded(values, seed), max(1, round(len(scaled) / max(1, scaled.numel() / _NVFP4_VALUES)))
    codes = torch.cat([_fp4_codes(each, generator) for each in scaled.split(rows)])
    data = kitchen().float_utils.pack_uint4(codes)
    return {"data": data, "weight_scale": _tiled(inner.view(torch.uint8)), "weight_scale_2": outer}


def _fp4_codes(values: Tensor, generator: torch.Generator) -> Tensor:
    """Noise of 1.25 steps is added, and the sum goes to the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""

    def exponent(sizes: Tensor, lift: float) -> Tensor:
        return (sizes.log2() + lift).floor().clamp(0, 3)

    noise = torch.rand(values.shape, dtype=values.dtype, device=values.device, generator=generator) - 0.5
    sizes = (values + noise * (exponent(values.abs(), 1) - 2).exp2() * 1.25).abs()
    # From seven eighths of a power of two on, a size takes that power's exponent.
    power = exponent(sizes, 1.1925)
    halves = (2 * torch.where(power > 0, sizes / (power - 1).exp2() - 1, sizes)).round()
    return values.signbit().byte() * 8 | power.byte() * 2 | halves.byte()


def _in_groups(values: Tensor, size: int) -> Tensor:
    """`[rows, groups, size]`, with both sides of the matrix filled up to a multiple of `size`."""
    rows, columns = (round_up(side, size) - side for side in values.shape)
    return F.pad(values, (0, columns, 0, rows)).unflatten(1, (-1, size))


def _tiled(scales: Tensor) -> Tensor:
    return kitchen().float_utils.to_blocked(scales, flatten=False)


def _seeded(like: Tensor, seed: int) -> torch.Generator:
    return torch.Generator(like.device).manual_seed(seed)
