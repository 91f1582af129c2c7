"""A config made concrete for this machine: which devices, and how they share the work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import InputError
from ..utils.devices import gpu_count, other_accelerator, unusable_accelerator
from ..utils.limits import MAX_CPU_WORKERS
from ..utils.requirements import require_all
from .config import COMPILERS, DEFAULT_WATCHDOG_SECONDS, FROM_HIDDEN_STATE, ParallelConfig, memory_limit
from .parsing import parse_block_counts, parse_devices

# The kinds of placement: all the weights on each worker, as far as they fit; in shards; in stages; or on one worker.
WHOLE, SHARDED, STAGED, ALONE = PLACEMENTS = "whole", "sharded", "stages", "alone"


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


@dataclass(frozen=True)
class Machines:
    """A pool that torchrun has formed."""

    pool: str
    # Each device under the name that its own machine gives it.
    devices: tuple[str, ...]
    # The workers on each machine.
    size: int
    # The devices on this process's machine, if that is in the pool.
    here: tuple[str, ...] = ()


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
    data: int = 1
    tensor: int = 1
    stages: int = 1
    # PipeFusion's chunks (0 for one a stage), blocks in each stage (none to balance them), and exact first steps.
    # With one chunk, the stages are exact.
    patches: int = 0
    stage_blocks: tuple[int, ...] = ()
    warmup: int = 1
    # The planner may use the `ulysses` workers in any way, or leave some idle.
    automatic: bool = False
    by_speed: bool = True
    in_8_bits: bool = False
    is_traced: bool = False
    # One of `COMPILERS`.
    compile: str | None = None
    machines: Machines | None = None
    # One of `EXCHANGES`. With "auto" the planner chooses if the plan is `automatic`, and otherwise it is "qkv".
    exchange: str = "auto"
    # The kinds that the planner may choose from.
    placements: tuple[str, ...] = PLACEMENTS
    # The model's tokens cannot be shared out, so the `ulysses` workers take rows and samplings.
    by_rows: bool = False

    def __post_init__(self) -> None:
        workers, parts = len(self.devices), self.tensor * self.stages
        if self.replicas * parts != workers:
            raise InputError(f"{self} does not give each device one worker. Use make_plan to choose degrees that do.")
        if self.compile not in (None, *COMPILERS):
            raise InputError(f"The workers cannot compile with {self.compile!r}. Choose {' or '.join(COMPILERS)}.")
        if self.compile == "cudagraphs" and self.stages > 1:
            raise InputError("CUDA graphs cannot replay PipeFusion's stale keys. Set TorchCompileModel to inductor.")
        if setting := self.rules_out(self.exchange):
            raise InputError(f"exchange is {self.exchange}, which cannot be used with {setting}. Set exchange to auto.")
        if self.replicas % self.fsdp:
            why = f"there are {workers} worker(s), and they must form whole groups of that size"
            if parts > 1:
                why = (
                    f"tensor parallel and PipeFusion already cut the model into {parts} parts, which leaves "
                    f"{self.replicas} worker(s) to share each part's weights"
                )
            choices = " or ".join(map(str, divisors(self.replicas)))
            raise InputError(f"fsdp_degree is {self.fsdp}, but {why}. Set it to {choices}.")

    def rules_out(self, exchange: str) -> str | None:
        """The setting that cannot be used with this exchange, if there is one."""
        if exchange in ("auto", "qkv"):
            return None
        settings = {"ring_degree": self.ring > 1, "PipeFusion": self.stages > 1, "exchange_8bit": self.in_8_bits}
        if exchange in FROM_HIDDEN_STATE:
            settings |= {
                "tensor parallel": self.tensor > 1,
                "TorchCompileModel": bool(self.compile),
                "more than two workers under Ulysses": self.ulysses > 2 and not self.automatic,
            }
        return next((name for name, is_set in settings.items() if is_set), None)

    @property
    def place(self) -> tuple[object, ...]:
        """Where the workers run. Plans with the same `place` can use the same workers."""
        return self.devices, self.machines

    @property
    def local_devices(self) -> tuple[str, ...]:
        return self.machines.here if self.machines else self.devices

    @property
    def machine_size(self) -> int:
        return self.machines.size if self.machines else len(self.devices)

    def undivided(self) -> "Plan":
        """The same workers, each with the whole model."""
        return Plan(self.devices, len(self.devices), patience=self.patience, machines=self.machines)

    def for_rows(self) -> "Plan":
        """The same workers, for a model whose tokens cannot be shared out. Some may idle, so each has all of it."""
        workers, kinds = self.ulysses * self.ring * self.tensor * self.stages, {WHOLE, ALONE} & {*self.placements}
        degrees = replace(self, ulysses=workers, ring=1, tensor=1, stages=1, fsdp=1, exchange="auto")
        return replace(degrees, patches=0, stage_blocks=(), placements=tuple(sorted(kinds)), by_rows=True)

    @property
    def replicas(self) -> int:
        """How many workers compute with the same weights."""
        return self.ulysses * self.ring * self.cfg * self.data

    @property
    def has_stale_keys(self) -> bool:
        return self.stages > 1 and self.patches != 1

    @property
    def most_at_once(self) -> int:
        """How many separate samplings can run side by side."""
        return self.data * (self.ulysses if self.automatic or self.by_rows else 1)

    def __str__(self) -> str:
        way = "batch rows" if self.by_rows else "automatic" if self.automatic and self.ulysses > 1 else "Ulysses"
        first = f"{way} {self.ulysses}"
        more = (("data", self.data), ("tensor", self.tensor), ("PipeFusion", self.stages))
        degrees = "".join(f" x {name} {degree}" for name, degree in more if degree > 1)
        weights = f", FSDP {self.fsdp}" * (self.fsdp > 1) + f", {self.offload} offload" * (self.offload != "none")
        weights += ", 8-bit exchange" * self.in_8_bits + f", {self.compile}" * bool(self.compile)
        weights += f", exchange {self.exchange}" * (self.exchange != "auto")
        where = ", ".join(self.devices)
        if self.machines:
            where = f"the pool {self.machines.pool} ({len(self.devices) // self.machine_size} x {self.machine_size})"
        return f"{first} x ring {self.ring} x CFG {self.cfg}{degrees} on {where}{weights}"


def make_plan(config: ParallelConfig, gpus: int | None = None, machines: Machines | None = None) -> Plan:
    """Fit `config` to a machine with `gpus` visible GPUs (this one's by default), or say what would fit.

    A config that names a pool needs its `machines`. `pool.plan_for` asks for them.
    """
    if config.pool_name and not machines:
        raise InputError(f"This config names the pool {config.pool_name}. Make its plan with plan_for.")
    wanted, others = parse_devices(config.devices), math.prod(_other_degrees(config).values())
    if gpus is None:
        require_all()
        gpus = gpu_count()
        if not (gpus or machines or wanted == "cpu") and (kind := other_accelerator()):
            raise unusable_accelerator(kind)
    if machines:
        devices, ulysses = machines.devices, _fit_to_machines(config, machines)
    elif wanted == "cpu" or (wanted == "auto" and gpus == 0):
        replicas = others // (config.tensor_parallel_degree * config.pipefusion_parallel_degree)
        ulysses = config.ulysses_degree or max(math.lcm(replicas, config.fsdp_degree) // replicas, 2 // others)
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
    for rank, device in enumerate(() if machines else devices):
        memory_limit(device, rank, gpus)
    return Plan(
        devices,
        ulysses,
        ring=config.ring_degree,
        cfg=2 if config.use_cfg_parallel else 1,
        kernel=config.attention_kernel,
        patience=config.patience(),
        fsdp=config.fsdp_degree,
        offload=config.offload,
        data=config.data_parallel_degree,
        tensor=config.tensor_parallel_degree,
        stages=config.pipefusion_parallel_degree,
        patches=config.num_pipeline_patch,
        stage_blocks=parse_block_counts(config.attn_layer_num_for_pp),
        warmup=config.warmup_steps,
        automatic=config.ulysses_degree == 0,
        by_speed=config.share_by_speed,
        in_8_bits=config.exchange_8bit,
        is_traced=config.use_profiler,
        machines=machines,
        exchange=config.exchange,
    )


def _fit_to_machines(config: ParallelConfig, machines: Machines) -> int:
    """The Ulysses degree. Ulysses and tensor parallel talk too much to cross between machines."""
    others, workers = math.prod(_other_degrees(config).values()), len(machines.devices)
    ulysses = config.ulysses_degree or max(1, workers // others)
    inside = (config.ulysses_degree or 1) * config.tensor_parallel_degree
    remedy = (
        f"Set ulysses_degree to {machines.size}, ring_degree to {workers // machines.size} and the other degrees to 1, "
        "or leave all at their defaults."
    )
    if ulysses * others != workers:
        raise InputError(f"{_product(ulysses, config)}, but the pool {machines.pool} has {workers}. {remedy}")
    if machines.size % inside:
        raise InputError(
            f"Ulysses and tensor parallel must stay inside a machine, but together they take {inside} workers, which "
            f"does not divide the {machines.size} that each machine of {machines.pool} has. {remedy}"
        )
    return ulysses


def _check_gpus_exist(numbers: tuple[int, ...], gpus: int) -> None:
    for number in numbers:
        if number >= gpus:
            visible = f"{gpus} GPU(s), numbered from 0" if gpus else "no GPU"
            remedy = f"auto or {_listed(tuple(range(gpus)))}" if gpus else "cpu"
            raise InputError(
                f"GPU {number} does not exist: this process sees {visible}. Set devices to {remedy}. If the machine "
                "has more, CUDA_VISIBLE_DEVICES or ComfyUI's --cuda-device is hiding them."
            )


def _other_degrees(config: ParallelConfig) -> dict[str, int]:
    """The degrees other than Ulysses' that are above 1, by the name of the setting."""
    names = ("ring_degree", "data_parallel_degree", "tensor_parallel_degree", "pipefusion_parallel_degree")
    degrees = {name: getattr(config, name) for name in names} | {"use_cfg_parallel": 1 + config.use_cfg_parallel}
    return {name: degree for name, degree in degrees.items() if degree > 1}


def _product(ulysses: int, config: ParallelConfig) -> str:
    degrees = {"ulysses_degree": ulysses} | _other_degrees(config)
    terms = ("2 for CFG parallel" if "cfg" in name else f"{name} {degree}" for name, degree in degrees.items())
    return f"{' x '.join(terms)} makes {math.prod(degrees.values())} worker(s)"


def _misfit(ulysses: int, config: ParallelConfig, numbers: tuple[int, ...]) -> str:
    degrees = _other_degrees(config)
    others = math.prod(degrees.values())
    if len(numbers) % others == 0:
        remedy = f"Set ulysses_degree to {len(numbers) // others}"
    else:
        resets = (f"{name} to {'false' if 'cfg' in name else 1}" for name in degrees)
        remedy = f"Set ulysses_degree to {len(numbers)} and {' and '.join(resets)}"
    if ulysses * others < len(numbers):
        remedy += f", or devices to {_listed(numbers[: ulysses * others])}"
    return f"{_product(ulysses, config)}, but devices gives {len(numbers)} GPU(s) ({_listed(numbers)}). {remedy}."


def _listed(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))
