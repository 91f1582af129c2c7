"""Triton kernels, launched with sizes from the whole shapes as KJNodes' are. The nodes that use them import this."""

import torch
import triton
import triton.language as tl

ROWS = 64


@triton.jit
def _shift_and_scale(source, target, gains, rows, back, WIDTH: tl.constexpr, ROWS: tl.constexpr = ROWS):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    values = tl.load(source + (row + rows - back) % rows * WIDTH + column, mask=row < rows)
    tl.store(target + row * WIDTH + column, values * tl.load(gains + column) * (1 + row / rows), mask=row < rows)


def shift_and_scale(tokens, back, in_place=False):
    """Each token becomes the one that is `back` places before it, scaled by its own place."""
    flat = tokens.contiguous().reshape(-1, tokens.shape[-1])
    target, gains = flat if in_place else torch.empty_like(flat), torch.linspace(0.5, 1, flat.shape[1]).to(flat)
    _shift_and_scale[(triton.cdiv(len(flat), ROWS),)](flat, target, gains, len(flat), back, WIDTH=flat.shape[1])
    return target.view(tokens.shape)
