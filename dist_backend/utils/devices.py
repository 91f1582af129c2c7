"""This machine's GPUs: how many the workers may use, their free memory, and kinds that they cannot use."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from ..errors import InputError

# At 1, the workers see every GPU, whatever CUDA_VISIBLE_DEVICES hides from the process that starts them.
ALL_GPUS_VARIABLE = "PARALLEL_DIT_ALL_GPUS"
_MAKERS = {"xpu": "an Intel GPU", "mps": "an Apple GPU", "privateuseone": "a DirectML device"}


def sees_all_gpus() -> bool:
    return os.environ.get(ALL_GPUS_VARIABLE, "").strip() == "1"


def gpu_count() -> int:
    import torch

    if sees_all_gpus():
        with _nvml() as nvml:
            return int(nvml.nvmlDeviceGetCount())
    return torch.cuda.device_count()


def free_gpu_bytes(uuid: str) -> int | None:
    """Free memory by NVML, which unlike CUDA on Windows counts other processes. None where NVML cannot say."""
    with _nvml() as nvml:
        return int(nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")).free)
    return None


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    """Yields pynvml and suppresses its errors: on AMD's GPUs, on a GPU that shares system memory, or with no driver."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
    with contextlib.suppress(pynvml.NVMLError):
        yield pynvml


def other_accelerator() -> str | None:
    """torch's name for this machine's kind of GPU, if it has one that is not CUDA's or ROCm's."""
    import torch

    device = torch.accelerator.current_accelerator(check_available=True)
    return device.type if device and device.type != "cuda" else None


def unusable_accelerator(kind: str) -> InputError:
    return InputError(
        f"This machine computes on {_MAKERS.get(kind, f'a device of the kind {kind}')}, and Parallel DiT's workers run "
        "only on NVIDIA and AMD GPUs. Use the stock loader, or set devices to cpu for a trial that will be very slow."
    )
