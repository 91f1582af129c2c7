"""What the user asked for, checked as far as it can be without knowing the machine."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..utils.limits import MAX_PATCHES, MAX_STEPS, MAX_WORKERS
from .parsing import normalise, parse_block_counts, parse_devices, split_list

LOSSY_KERNELS = ("sage", "sage_3", "sage_fp16", "sage_fp16_triton", "sage_fp8", "sage_fp8_sm90")
KERNELS = (
    *("auto", "flash_attn_3", "flash_attn_2", "sage", "torch"),
    *("torch_cudnn", "torch_flash", "torch_efficient", "flash_attn_4", "flashinfer", "aiter", *LOSSY_KERNELS[1:]),
)
OFFLOADS = ("none", "model", "sequential")
# What the workers of a Ulysses group send each other, and how the status says so.
EXCHANGES = {
    "qkv": "",
    "keys": " (gathering keys and values)",
    "hidden": " (swapping the hidden state)",
    "recompute": " (recomputing keys and values)",
}
# Those that take two workers.
FROM_HIDDEN_STATE = ("hidden", "recompute")
COMPILERS = ("inductor", "cudagraphs")
CACHE_VARIABLE = "PARALLEL_DIT_CACHE"
MEMORY_VARIABLE = "PARALLEL_DIT_MEMORY_GB"
WATCHDOG_VARIABLE = "PARALLEL_DIT_WATCHDOG_SECONDS"
DEFAULT_WATCHDOG_SECONDS = 120.0
RANGES = {
    "ulysses_degree": (0, MAX_WORKERS),
    "ring_degree": (1, MAX_WORKERS),
    "fsdp_degree": (1, MAX_WORKERS),
    "data_parallel_degree": (1, MAX_WORKERS),
    "tensor_parallel_degree": (1, MAX_WORKERS),
    "pipefusion_parallel_degree": (1, MAX_WORKERS),
    "num_pipeline_patch": (0, MAX_PATCHES),
    "warmup_steps": (1, MAX_STEPS),
}


@dataclass(frozen=True)
class ParallelConfig:
    """The inputs of the `ParallelDiTConfig` node. See docs/reference.md."""

    devices: str = "auto"
    ulysses_degree: int = 0
    ring_degree: int = 1
    use_cfg_parallel: bool = False
    attention_kernel: str = "auto"
    watchdog_seconds: float = 0
    fsdp_degree: int = 1
    offload: str = "none"
    data_parallel_degree: int = 1
    tensor_parallel_degree: int = 1
    pipefusion_parallel_degree: int = 1
    num_pipeline_patch: int = 0
    attn_layer_num_for_pp: str = ""
    warmup_steps: int = 1
    share_by_speed: bool = True
    exchange_8bit: bool = False
    use_profiler: bool = False
    pool: str = ""
    strict: bool = False
    exchange: str = "auto"

    def __post_init__(self) -> None:
        if parse_devices(self.devices) != "auto" and self.pool_name:
            raise InputError(f"devices is {self.devices!r:.80}, but a pool has its own. Set devices to auto.")
        for name, (least, most) in RANGES.items():
            value = getattr(self, name)
            if type(value) is not int or not least <= value <= most:
                raise InputError(f"{name} is {value!r}. Set it to a whole number from {least} to {most}.")
        for name in ("use_cfg_parallel", "share_by_speed", "exchange_8bit", "use_profiler", "strict"):
            if type(value := getattr(self, name)) is not bool:
                raise InputError(f"{name} is {value!r}. Set it to true or false.")
        counts, stages = parse_block_counts(self.attn_layer_num_for_pp), self.pipefusion_parallel_degree
        if counts and len(counts) != stages:
            raise InputError(
                f"attn_layer_num_for_pp lists {len(counts)} stage(s), but pipefusion_parallel_degree is {stages}. "
                f"Set pipefusion_parallel_degree to {len(counts)}, or leave attn_layer_num_for_pp empty."
            )
        if self.attention_kernel not in KERNELS:
            raise InputError(f"attention_kernel is {self.attention_kernel!r}. Choose one of {', '.join(KERNELS)}.")
        if self.offload not in OFFLOADS:
            raise InputError(f"offload is {self.offload!r}. Choose one of {', '.join(OFFLOADS)}.")
        if self.exchange not in ("auto", *EXCHANGES):
            raise InputError(f"exchange is {self.exchange!r}. Choose one of auto, {', '.join(EXCHANGES)}.")
        if not isinstance(seconds := self.watchdog_seconds, int | float) or not 0 <= seconds < math.inf:
            raise InputError(f"watchdog_seconds is {seconds!r}. Set it above 0, or to 0 for the default.")

    @property
    def pool_name(self) -> str:
        return normalise(self.pool)

    def patience(self) -> float:
        """Seconds without progress after which the workers are ended."""
        return self.watchdog_seconds or _number_from(WATCHDOG_VARIABLE, "seconds") or DEFAULT_WATCHDOG_SECONDS


def memory_limit(device: str, rank: int, gpus: int | None = None) -> float:
    """The most bytes that a worker plans to use on its device. A list goes by GPU number, or on the CPU by rank."""
    text = os.environ.get(MEMORY_VARIABLE, "")
    limits = [_positive(each) for each in split_list(text)] or [math.inf]
    at = int(device.partition(":")[2] or rank) if limits[1:] else 0
    if None in limits:
        problem = "Set it to a number of gigabytes above 0, or to one for each device, such as 24,8. Or unset it."
    elif at >= len(limits):
        problem = f"It has no number for {'CPU worker' if device == 'cpu' else 'GPU'} {at}. List one for each, from 0."
    elif device != "cpu" and gpus and len(limits) > gpus:
        problem = f"That is {len(limits)} numbers for {gpus} GPU(s). Write a fraction with a point, such as 7.5."
    else:
        return (limits[at] or 0) * 1e9
    raise InputError(f"{MEMORY_VARIABLE} is {text.strip()!r:.80}. {problem}")


def idle_seconds() -> float | None:
    """The time with no prompt after which ComfyUI's workers exit. None if they stay."""
    return _number_from("PARALLEL_DIT_IDLE_SECONDS", "seconds")


def cache_folder() -> Path:
    """The folder for compiled code, kernel choices and calibrations."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "parallel-dit"
    return Path(os.environ.get(CACHE_VARIABLE, "").strip() or usual).expanduser().absolute()


def _positive(text: str) -> float | None:
    try:
        return number if 0 < (number := float(text)) < math.inf else None
    except ValueError:
        return None


def _number_from(variable: str, unit: str) -> float | None:
    if (text := os.environ.get(variable, "").strip()) and not _positive(text):
        raise InputError(f"{variable} is {text!r}. Set it to a number of {unit} above 0, or unset it.")
    return _positive(text)
