"""Pieces that several families need."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ..errors import InputError


class Supplied(nn.Module):
    """Takes the place of a submodule whose result the family works out itself, before diffusers' forward."""

    value: Any = None

    @contextmanager
    def giving(self, value: Any) -> Iterator[None]:
        self.value = value
        try:
            yield
        finally:
            self.value = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.value


class Rotations(nn.Module):
    """The cosines and sines of diffusers' `tables`, as the 2x2 matrices that comfy-kitchen's rope kernels take."""

    def __init__(self, tables: nn.Module, by_pair: Callable[[Tensor], Tensor]) -> None:
        """`by_pair` lays one table out as `[batch, tokens, heads, pairs]`."""
        super().__init__()
        self.tables, self._by_pair = tables, by_pair

    def forward(self, positions: Tensor) -> Tensor:
        cos, sin = map(self._by_pair, self.tables(positions))
        return torch.stack([cos, -sin, sin, cos], dim=-1).unflatten(-1, (2, 2))


def neighbours_paired(table: Tensor) -> Tensor:
    return table[None, :, None, ::2]


def by_head(attn: Any, tokens: Tensor) -> Tensor:
    return tokens.unflatten(2, (attn.heads, -1))


def ready(attn: Any, role: str, tensor: Tensor) -> Tensor:
    """Say that these are the next attention's keys ("k") or values ("v"), so that work on them can begin."""
    if hasattr(attn, "on_ready"):
        attn.on_ready(role, tensor)
    return tensor


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """From `[batch, tokens, heads, dim]` to `[batch, tokens, width]`."""
    out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias)
    return out.transpose(1, 2).flatten(2)


def to_patches(latent: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    """`[batch, channels, frames, height, width]` to tokens of 2x2 cells, and the grid that they form.

    An odd side wraps round, as in ComfyUI.
    """
    height, width = latent.shape[-2:]
    if height % 2 or width % 2:
        latent = F.pad(latent, (0, width % 2, 0, height % 2, 0, 0), mode="circular")
    grid = (latent.shape[2], latent.shape[3] // 2, latent.shape[4] // 2)
    return rearrange(latent, "b c f (h y) (w x) -> b (f h w) (c y x)", y=2, x=2), grid


def from_patches(tokens: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `to_patches`, for a latent whose shape ends in `frames, height, width`."""
    frames, height, width = shape[-3:]
    latent = rearrange(tokens, "b (f h w) (c y x) -> b c f (h y) (w x)", f=frames, h=(height + 1) // 2, y=2, x=2)
    return latent[..., :height, :width]


def patch_count(width: int, height: int, side: int) -> int:
    return -(-width // side) * -(-height // side)


def grid_positions(grid: Sequence[int], device: torch.device) -> Tensor:
    """`[1, tokens, 3]`: each token's frame, row and column."""
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.float32, device=device) for size in grid))[None]


def require_text(text: Tensor | None, width: int, family: str) -> Tensor:
    if text is None or text.ndim != 3 or text.shape[-1] != width:
        found = "missing" if text is None else f"of shape {list(text.shape)}"
        raise InputError(
            f"The prompt is {found}, but this {family} model reads tokens {width} wide. "
            f"Encode the prompt with {family}'s own text encoder."
        )
    return text


def require_latent(latent: Tensor, dims: int, channels: int, family: str) -> None:
    if latent.ndim != dims or latent.shape[1] != channels or latent.numel() == 0:
        raise InputError(
            f"The latent has shape {list(latent.shape)}, but this {family} model reads {dims} dims with {channels} "
            f"channels. Make the latent with {family}'s own VAE or empty-latent node."
        )
