"""Checking an attention kernel against an fp64 reference on this device, before it is first used."""

import torch

from .kernels import Kernel

# Largest error, over the largest value. Rounding stays well below these, and a wrong kernel is far above.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}


def check(
    kernel: Kernel,
    device: torch.device,
    dtype: torch.dtype,
    dim: int,
    needs_lse: bool,
    tolerance: float | None = None,
) -> None:
    """Raise unless `kernel` is right on a small, awkwardly sized input, and leaves that input as it was."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, tokens, 3, dim, generator=generator).to(dtype) for tokens in (37, 53, 53))
    # Ulysses hands over tensors whose tokens come first in memory.
    q, k, v = (tensor.transpose(0, 1).contiguous().transpose(0, 1) for tensor in (q, k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / dim**0.5
    right_out, right_lse = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.double()), scores.logsumexp(-1).mT
    inputs = [each.to(device, copy=True) for each in (q, k, v)]
    out, lse = kernel(*inputs)
    if not all(torch.equal(after.cpu(), before) for after, before in zip(inputs, (q, k, v), strict=True)):
        raise ValueError("it changes its inputs")
    # An error in the log-sum-exp is a relative error in a block's weight, so it is not scaled.
    compared = [("output", out, right_out, float(right_out.abs().max())), ("log-sum-exp", lse, right_lse, 1.0)]
    for what, ours, right, scale in compared[: 1 + needs_lse]:
        if ours is None:
            raise ValueError(f"it gives no {what}, which ring attention needs")
        if ours.shape != right.shape:
            raise ValueError(f"its {what} has shape {list(ours.shape)}, not {list(right.shape)}")
        error = float((ours.cpu().double() - right).abs().max() / scale)
        if not error <= (tolerance or _TOLERANCE[dtype]):
            raise ValueError(f"its {what} is off by {error:.2g}")
