"""Avoiding a fault of some releases of torch, as ComfyUI does: in half precision, `conv3d` passes cuDNN over for a
kernel that takes several times the memory."""

from typing import Any

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor
from torch.overrides import TorchFunctionMode


def wastes_memory() -> bool:
    cudnn = 0 if torch.version.hip else torch.backends.cudnn.version() or 0
    return 91002 <= cudnn < 91500 and Version(torch.__version__).release[:2] in ((2, 9), (2, 10))


class DirectConv3d(TorchFunctionMode):
    """Calls cuDNN directly."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_affected = func is F.conv3d and args[0].dtype in (torch.float16, torch.bfloat16)
        return (_in_cudnn if is_affected else func)(*args, **kwargs or {})


def _in_cudnn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any = (1, 1, 1),
    groups: int = 1,
) -> Tensor:
    out = torch.cudnn_convolution(x, weight, padding, stride, dilation, groups, False, False, True)
    return out if bias is None else out.add_(bias[:, None, None, None])
