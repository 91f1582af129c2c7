"""Which kernel to use. None is trusted until it has given the right answer on this device."""

import logging
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..errors import ParallelDiTError
from ..protocol.values import dtype_name
from .kernels import LOADERS, Kernel, Partial, allowing_empty

log = logging.getLogger(__name__)

LOSSY = ("sage",)
# The head size of nearly every model. Kernels for it are checked with the load, and others at first use.
USUAL_HEAD_DIM = 128
_TORCH_ON_GPU = ("torch_flash", "torch_cudnn", "torch_efficient")
# Largest error in a check, over the largest value. Rounding stays well below these; a wrong kernel is far above.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_LOSSY_TOLERANCE = 0.15


def candidates(preference: str, device: torch.device, dtype: torch.dtype, biased: bool) -> list[str]:
    """The kernels that could serve, best first."""
    if device.type == "cpu":
        return ["torch_cpu"]
    names = ["flash_attn_3", "flash_attn_2", *_TORCH_ON_GPU] if preference != "torch" else [*_TORCH_ON_GPU]
    if preference in LOADERS:
        names = [preference, *(name for name in names if name != preference)]
    if biased or dtype == torch.float32:
        return ["torch_efficient"]
    major = torch.cuda.get_device_capability(device)[0]
    if torch.version.hip is None and major < 8:
        return [name for name in names if name in ("sage", "torch_efficient")]
    # Builds of flash-attn 3 abort the process on cards that they were not compiled for.
    return [name for name in names if name != "flash_attn_3" or (major == 9 and torch.version.hip is None)]


def check(name: str, kernel: Kernel, device: torch.device, dtype: torch.dtype, dim: int, biased: bool) -> None:
    """Raise unless `kernel` gives the right output and log-sum-exp on a small, awkwardly sized input."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, tokens, 3, dim, generator=generator).to(dtype) for tokens in (37, 53, 53))
    # Ulysses hands over tensors whose tokens come first in memory.
    q, k, v = (tensor.transpose(0, 1).contiguous().transpose(0, 1) for tensor in (q, k, v))
    bias = torch.randn(2, 1, 1, 53, generator=generator).to(dtype) if biased else None
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / dim**0.5 + (0 if bias is None else bias)
    expected = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.double()), scores.logsumexp(-1).transpose(1, 2)
    got = kernel(q.to(device), k.to(device), v.to(device), None if bias is None else bias.to(device))
    tolerance = _LOSSY_TOLERANCE if name in LOSSY else _TOLERANCE[dtype]
    # An error in the log-sum-exp is a relative error in a block's weight, so it is not scaled.
    scales = float(expected[0].abs().max()), 1.0
    for what, ours, right, scale in zip(("output", "log-sum-exp"), got, expected, scales, strict=True):
        if ours.shape != right.shape:
            raise ValueError(f"its {what} has shape {list(ours.shape)}, not {list(right.shape)}")
        error = float((ours.cpu().double() - right).abs().max() / scale)
        if not error <= tolerance:
            raise ValueError(f"its {what} is off by {error:.2g}")


class Kernels:
    """A worker's kernels: chosen and checked once for each kind of call."""

    def __init__(self, device: torch.device, loaders: Mapping[str, Callable[[], Kernel]] = LOADERS) -> None:
        self.device = device
        self._loaders = loaders
        self._chosen: dict[tuple[str, torch.dtype, int, bool], Kernel] = {}

    def preferring(self, preference: str) -> Kernel:
        def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Partial:
            return self.choose(preference, q.dtype, q.shape[-1], bias is not None)(q, k, v, bias)

        return allowing_empty(attend)

    def choose(self, preference: str, dtype: torch.dtype, dim: int, biased: bool = False) -> Kernel:
        key = (preference, dtype, dim, biased)
        if key not in self._chosen:
            names = candidates(preference, self.device, dtype, biased)
            if preference in LOADERS and preference not in names and not biased:
                log.warning("%s cannot run %s on %s. Using another kernel.", preference, dtype_name(dtype), self.device)
            self._chosen[key] = self.first_sound(names, preference, dtype, dim, biased)
        return self._chosen[key]

    def first_sound(self, names: list[str], preference: str, dtype: torch.dtype, dim: int, biased: bool) -> Kernel:
        for name in names:
            problem = self.problem(name, dtype, dim, biased)
            if problem is None:
                log.info("Attention kernel: %s (%s, heads of %d)", name, dtype_name(dtype), dim)
                return self._loaders[name]()
            if problem != "not installed" or name == preference:
                log.warning("Not using the attention kernel %s: %s. Trying the next.", name, problem)
        raise ParallelDiTError(
            f"No fused attention kernel works for {dtype_name(dtype)} on {self.device} (tried {', '.join(names)}). "
            "Update torch and the GPU driver, or start ComfyUI with --fp16-unet or --fp32-unet."
        )

    def problem(self, name: str, dtype: torch.dtype, dim: int, biased: bool = False) -> str | None:
        """Why the kernel cannot be used, or None."""
        try:
            check(name, self._loaders[name](), self.device, dtype, dim, biased)
        except ModuleNotFoundError:
            return "not installed"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return str(error).strip().partition("\n")[0] or type(error).__name__
        return None
