"""torch's process-wide precision switches, copied to the workers so that they round as their parent would."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .messages import Precision

_MATMUL_SWITCHES = (
    "allow_fp16_accumulation",
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
)


def read() -> Precision:
    switches = {name: getattr(torch.backends.cuda.matmul, name) for name in _MATMUL_SWITCHES}
    try:
        switches["matmul_tf32"] = torch.backends.cuda.matmul.allow_tf32
        switches["cudnn_tf32"] = torch.backends.cudnn.allow_tf32
    except RuntimeError:
        # From 2.9, torch refuses to read those once anybody has used the newer switches.
        switches["matmul_tf32"] = torch.backends.cuda.matmul.fp32_precision == "tf32"
        switches["cudnn_tf32"] = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return switches


def apply(switches: Precision) -> None:
    for name in _MATMUL_SWITCHES:
        setattr(torch.backends.cuda.matmul, name, switches[name])
    torch.backends.cuda.matmul.allow_tf32 = switches["matmul_tf32"]
    torch.backends.cudnn.allow_tf32 = switches["cudnn_tf32"]


@contextmanager
def without_tf32() -> Iterator[None]:
    """Within this, a GPU computes fp32 as exactly as a CPU does."""
    before = read()
    apply({**before, "matmul_tf32": False, "cudnn_tf32": False})
    try:
        yield
    finally:
        apply(before)
