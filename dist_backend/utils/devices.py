"""This machine's GPUs: how many the workers may use, their free memory, and kinds that they cannot use."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import InputError
from . import system

# At 1, the workers see every GPU, whatever CUDA_VISIBLE_DEVICES hides from the process that starts them.
ALL_GPUS_VARIABLE = "PARALLEL_DIT_ALL_GPUS"
# What a worker leaves free on its GPU for NCCL, cuBLAS and the gaps between allocations.
RESERVED_BYTES = 800 * 2**20
_MAKERS = {"xpu": "an Intel GPU", "mps": "an Apple GPU", "privateuseone": "a DirectML device"}


def sees_all_gpus() -> bool:
    return os.environ.get(ALL_GPUS_VARIABLE, "").strip() == "1"


def gpu_count() -> int:
    import torch

    if sees_all_gpus():
        with _nvml() as nvml:
            return int(nvml.nvmlDeviceGetCount())
    return torch.cuda.device_count()


def as_seen_by(devices: Sequence[str], rank: int) -> list[str]:
    """The devices under the numbers that a worker has for them: its own GPU and GPU 0 change places.

    So code that names ComfyUI's GPU, in any way and in any language, computes on the worker's own.
    """
    own = devices[rank]
    return list(devices) if own == "cpu" else [{own: "cuda:0", "cuda:0": own}.get(each, each) for each in devices]


def visible_to(devices: Sequence[str], rank: int) -> dict[str, str]:
    """The variable that gives a GPU's worker those numbers."""
    import torch

    name = (
        "HIP_VISIBLE_DEVICES" if torch.version.hip and "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    )
    numbers = [int(each.removeprefix("cuda:")) for each in devices]
    if os.environ.get(name) and not sees_all_gpus():
        gpus = [each.strip() for each in os.environ[name].split(",")]
    else:
        gpus = [str(each) for each in range(max(gpu_count(), max(numbers) + 1))]
    gpus[0], gpus[numbers[rank]] = gpus[numbers[rank]], gpus[0]
    # On Windows, a process pays for its pinned memory on every GPU that it sees.
    return {name: ",".join(gpus[:1] if system.IS_WINDOWS else gpus)}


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
