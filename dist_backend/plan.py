"""A config made concrete for this machine: which devices, and how they share the work."""

import math
from dataclasses import dataclass

from .config import DEFAULT_WATCHDOG_SECONDS, ParallelConfig, memory_limit, parse_devices
from .errors import InputError
from .limits import MAX_CPU_WORKERS


@dataclass(frozen=True)
class Plan:
    devices: tuple[str, ...]
    ulysses: int = 1
    ring: int = 1
    cfg: int = 1
    kernel: str = "auto"
    patience: float = DEFAULT_WATCHDOG_SECONDS
    fsdp: int = 1
    offload: str = "none"

    def __post_init__(self) -> None:
        if self.ulysses * self.ring * self.cfg != len(self.devices):
            raise InputError(f"{self} does not give each device one worker. Use make_plan to choose degrees that do.")
        workers = len(self.devices)
        if workers % self.fsdp:
            divisors = tuple(each for each in range(1, workers + 1) if workers % each == 0)
            raise InputError(
                f"fsdp_degree is {self.fsdp}, which does not divide the {workers} worker(s) that the other settings "
                f"make. Set it to one of {_listed(divisors)}."
            )

    def __str__(self) -> str:
        weights = f", FSDP {self.fsdp}" * (self.fsdp > 1) + f", {self.offload} offload" * (self.offload != "none")
        return f"Ulysses {self.ulysses} x ring {self.ring} x CFG {self.cfg} on {', '.join(self.devices)}{weights}"


def make_plan(config: ParallelConfig, gpus: int | None = None) -> Plan:
    """Fit `config` to a machine with `gpus` visible GPUs (this one's by default), or say what would fit."""
    if gpus is None:
        import torch

        gpus = torch.cuda.device_count()
    wanted = parse_devices(config.devices)
    cfg = 2 if config.use_cfg_parallel else 1
    others = config.ring_degree * cfg
    if wanted == "cpu" or (wanted == "auto" and gpus == 0):
        ulysses = config.ulysses_degree or max(2, math.lcm(others, config.fsdp_degree)) // others
        if ulysses * others > MAX_CPU_WORKERS:
            raise InputError(
                f"{_product(ulysses, config)}, but the limit on the CPU is {MAX_CPU_WORKERS}. Lower the degrees."
            )
        devices = ("cpu",) * (ulysses * others)
    else:
        numbers = tuple(range(gpus)) if isinstance(wanted, str) else wanted
        _check_gpus_exist(numbers, gpus)
        ulysses = config.ulysses_degree or max(1, len(numbers) // others)
        if ulysses * others != len(numbers):
            raise InputError(_misfit(ulysses, config, numbers))
        devices = tuple(f"cuda:{number}" for number in numbers)
    # So that a bad value is reported with the other settings.
    memory_limit()
    others_asked = config.attention_kernel, config.patience(), config.fsdp_degree, config.offload
    return Plan(devices, ulysses, config.ring_degree, cfg, *others_asked)


def _check_gpus_exist(numbers: tuple[int, ...], gpus: int) -> None:
    for number in numbers:
        if number >= gpus:
            visible = f"{gpus} GPU(s), numbered from 0" if gpus else "no GPU"
            remedy = f"auto or {_listed(tuple(range(gpus)))}" if gpus else "cpu"
            raise InputError(
                f"GPU {number} does not exist: this process sees {visible}. Set devices to {remedy}. If the machine "
                "has more, CUDA_VISIBLE_DEVICES or ComfyUI's --cuda-device is hiding them."
            )


def _product(ulysses: int, config: ParallelConfig) -> str:
    cfg = " x 2 for CFG parallel" if config.use_cfg_parallel else ""
    workers = ulysses * config.ring_degree * (2 if cfg else 1)
    return f"ulysses_degree {ulysses} x ring_degree {config.ring_degree}{cfg} makes {workers} worker(s)"


def _misfit(ulysses: int, config: ParallelConfig, numbers: tuple[int, ...]) -> str:
    others = config.ring_degree * (2 if config.use_cfg_parallel else 1)
    if len(numbers) % others == 0:
        remedy = f"Set ulysses_degree to {len(numbers) // others}"
    else:
        remedy = f"Set ulysses_degree to {len(numbers)}, ring_degree to 1 and use_cfg_parallel to false"
    if ulysses * others < len(numbers):
        remedy += f", or devices to {_listed(numbers[: ulysses * others])}"
    return f"{_product(ulysses, config)}, but devices gives {len(numbers)} GPU(s) ({_listed(numbers)}). {remedy}."


def _listed(numbers: tuple[int, ...]) -> str:
    return ",".join(map(str, numbers))
