"""Turning latents into tokens and back, and giving each token its position."""

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .attention import UNSEEN, key_bias
from .record import Tokens

# Frames, rows and columns of a latent in one token.
Cell = Sequence[int]
SQUARE, SINGLE = (1, 2, 2), (1, 1, 1)
# What ScaleROPE sets.
Rope = Mapping[str, float] | None
_ORDERS = {False: "(c t y x)", True: "(t y x c)"}


def grid_of(shape: Sequence[int], cell: Cell = SQUARE) -> list[int]:
    """The frames, rows and columns of tokens in a latent of that shape. A picture is one frame."""
    return [-(-side // size) for side, size in zip((1, *shape[2:])[-3:], cell, strict=True)]


def patchify(latent: Tensor, cell: Cell = SQUARE, channels_last: bool = False) -> Tensor:
    """`[batch, tokens, values]`. A side that does not divide wraps round, as in ComfyUI."""
    latent = latent[:, :, None] if latent.ndim == 4 else latent
    t, y, x = (-side % size for side, size in zip(latent.shape[2:], cell, strict=True))
    if t or y or x:
        latent = F.pad(latent, (0, x, 0, y, 0, t), mode="circular")
    if tuple(cell) == SQUARE and not channels_last:
        # The same as below, and on the CPU five times as fast.
        return rearrange(F.pixel_unshuffle(latent.transpose(1, 2), 2), "b f c h w -> b (f h w) c").contiguous()
    pattern = f"b c (f t) (h y) (w x) -> b (f h w) {_ORDERS[channels_last]}"
    return rearrange(latent, pattern, t=cell[0], y=cell[1], x=cell[2])


def unpatchify(tokens: Tensor, shape: Sequence[int], cell: Cell = SQUARE, channels_last: bool = False) -> Tensor:
    """The inverse of `patchify`, for a latent of that shape. Tokens beyond its own are dropped."""
    f, h, w = grid_of(shape, cell)
    pattern = f"b (f h w) {_ORDERS[channels_last]} -> b c (f t) (h y) (w x)"
    latent = rearrange(tokens[:, : f * h * w], pattern, f=f, h=h, t=cell[0], y=cell[1], x=cell[2])
    latent = latent[:, :, 0] if len(shape) == 4 else latent[:, :, : shape[2]]
    return latent[..., : shape[-2], : shape[-1]]


def token_count(width: int, height: int, side: int) -> int:
    return -(-width // side) * -(-height // side)


def grid_positions(
    grid: Sequence[int],
    device: torch.device,
    origin: Sequence[float] = (0, 0, 0),
    rope: Rope = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`[1, tokens, 3]` in fp32: each token's frame, row and column.

    For some models ComfyUI counts them in the latent's `dtype`, which rounds fractions, and in bf16 numbers past 256.
    """
    rope, axes = rope or {}, []
    for size, start, axis in zip(grid, origin, "tyx", strict=True):
        first = start + rope.get(f"shift_{axis}", 0)
        last = first + (size - 1) * rope.get(f"scale_{axis}", 1)
        axes.append(torch.linspace(first, last, size, dtype=dtype, device=device).float())
    return torch.cartesian_prod(*axes)[None]


def numbered(count: int, stream: str, device: torch.device) -> Tokens:
    """Each token's number. With it a forward can take its own tokens out of something that it computes whole."""
    return Tokens(torch.arange(count, device=device)[None], stream)


def lengthened(tokens: Tensor, length: int) -> Tensor:
    """`tokens`, padded at the end with zeros to `length`."""
    return tokens if tokens.shape[1] == length else F.pad(tokens, (0, 0, 0, length - tokens.shape[1]))


def text_bias(mask: Tensor | None, before: int = 0) -> Tokens | None:
    """A key bias from ComfyUI's mask, of ones and zeros or of scores. `before` unmasked tokens precede the text."""
    if mask is None:
        return None
    scores = mask.float() if mask.is_floating_point() else (1 - mask.float()) * UNSEEN
    return Tokens(key_bias(F.pad(scores.flatten(1), (before, 0))), "text")


def reference_origins(
    references: Sequence[Tensor], method: str, grid: Sequence[int], side: int = 2, step: int = 1
) -> Iterator[tuple[int, int, int]]:
    """Each reference image's index, top and left, beside a picture of that grid. `side` is a token's, in cells."""
    bottom = right = 0
    for number, reference in enumerate(references, 1):
        height, width = reference.shape[-2:]
        if method in ("index", "index_timestep_zero", "negative_index"):
            index, top, left = number * (-step if method == "negative_index" else step), 0, 0
        elif method == "uxo":
            index, top, left = 0, side * grid[1] + bottom, side * grid[2] + right
            bottom, right = bottom + height, right + width
        else:
            # Below or beside the earlier ones, whichever keeps the collage squarer.
            index, top, left = (1, 0, right) if height + bottom > width + right else (1, bottom, 0)
            bottom, right = max(bottom, top + height), max(right, left + width)
        yield index, (top + side // 2) // side, (left + side // 2) // side


def positions_of(
    x: Tensor, references: Sequence[Tensor], method: str, rope: Rope, cell: Cell = SQUARE, step: int = 1
) -> Tensor:
    """`[1, tokens, 3]`: the positions of the latent's tokens, followed by those of its reference images."""
    # Only Qwen-Image knows this method.
    grid, method = grid_of(x.shape, cell), "offset" if method == "negative_index" else method
    origins = zip(references, reference_origins(references, method, grid, cell[1], step), strict=True)
    others = (grid_positions(grid_of(each.shape, cell), x.device, origin, rope) for each, origin in origins)
    return torch.cat([grid_positions(grid, x.device, rope=rope), *others], dim=1)


def with_references(
    x: Tensor, references: Sequence[Tensor], timestep: Tensor, method: str, cell: Cell = SQUARE
) -> dict[str, Tokens | Tensor]:
    """The inputs `latents` (`x`, then its references), `timestep` (`[batch, times]`), and `rows` if times differ."""
    latents = [patchify(each, cell).expand(len(x), -1, -1) for each in (x, *references)]
    image = torch.cat(latents, dim=1) if references else latents[0]
    if not references or method != "index_timestep_zero":
        return {"latents": Tokens(image, "image"), "timestep": timestep[:, None]}
    rows = torch.arange(image.shape[1], device=x.device)[None] >= latents[0].shape[1]
    times = F.pad(timestep[:, None], (0, 1))
    return {"latents": Tokens(image, "image"), "timestep": times, "rows": Tokens(rows.long(), "image")}
