"""What the user asked for, checked as far as it can be without knowing the machine."""

import math
import os
import re
import unicodedata
from dataclasses import dataclass

from .errors import InputError
from .limits import MAX_WORKERS

KERNELS = ("auto", "flash_attn_3", "flash_attn_2", "sage", "torch")
OFFLOADS = ("none", "model", "sequential")
MEMORY_VARIABLE = "PARALLEL_DIT_MEMORY_GB"
WATCHDOG_VARIABLE = "PARALLEL_DIT_WATCHDOG_SECONDS"
DEFAULT_WATCHDOG_SECONDS = 120.0


@dataclass(frozen=True)
class ParallelConfig:
    """The inputs of the `ParallelDiTConfig` node. See docs/nodes.md."""

    devices: str = "auto"
    ulysses_degree: int = 0
    ring_degree: int = 1
    use_cfg_parallel: bool = False
    attention_kernel: str = "auto"
    watchdog_seconds: float = 0
    fsdp_degree: int = 1
    offload: str = "none"

    def __post_init__(self) -> None:
        parse_devices(self.devices)
        for name, least in (("ulysses_degree", 0), ("ring_degree", 1), ("fsdp_degree", 1)):
            value = getattr(self, name)
            if type(value) is not int or not least <= value <= MAX_WORKERS:
                raise InputError(f"{name} is {value!r}. Set it to a whole number from {least} to {MAX_WORKERS}.")
        if self.attention_kernel not in KERNELS:
            raise InputError(f"attention_kernel is {self.attention_kernel!r}. Choose one of {', '.join(KERNELS)}.")
        if self.offload not in OFFLOADS:
            raise InputError(f"offload is {self.offload!r}. Choose one of {', '.join(OFFLOADS)}.")
        if not 0 <= self.watchdog_seconds < math.inf:
            raise InputError(f"watchdog_seconds is {self.watchdog_seconds}. Set it above 0, or to 0 for the default.")

    def patience(self) -> float:
        """Seconds without progress after which the workers are ended."""
        return self.watchdog_seconds or _number_from(WATCHDOG_VARIABLE, "seconds") or DEFAULT_WATCHDOG_SECONDS


def memory_limit() -> float:
    """The most bytes that a worker plans to use on its device."""
    return (_number_from(MEMORY_VARIABLE, "gigabytes") or math.inf) * 1e9


def _number_from(variable: str, unit: str) -> float | None:
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise InputError(f"{variable} is {text!r}. Set it to a number of {unit} above 0, or unset it.")
    return number


def parse_devices(text: str) -> str | tuple[int, ...]:
    """`"auto"`, `"cpu"`, or the GPU numbers, from any usual way of typing them."""
    plain = "".join(c for c in unicodedata.normalize("NFKC", str(text)) if unicodedata.category(c) != "Cf")
    plain = re.sub("[\"'\u2018\u2019\u201c\u201d()\\[\\]]", " ", plain).strip().lower()
    if plain in ("", "auto", "all"):
        return "auto"
    if plain == "cpu":
        return "cpu"

    def refuse(why: str) -> InputError:
        return InputError(f"devices is {text!r:.80}: {why}. Write auto, cpu, or GPU numbers such as 0,1 or 0-3.")

    plain = re.sub(r"(?:cuda|gpu) ?:? ?(?=[0-9])", " ", " ".join(plain.split()))
    plain = re.sub(" *[-\u2013\u2014\u2212] *", "-", plain)
    numbers: list[int] = []
    for item in filter(None, re.split("[ ,;\u3001]+", plain)):
        match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", item)
        if not match:
            raise refuse(f"{item!r:.30} is not a GPU number")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise refuse(f"the range {item} runs backwards")
        numbers += range(first, last + 1)
        if len(numbers) > MAX_WORKERS:
            raise refuse(f"that is more than the limit of {MAX_WORKERS} workers")
    if not numbers:
        raise refuse("it names no GPU")
    for number in numbers:
        if numbers.count(number) > 1:
            raise refuse(f"GPU {number} is listed twice")
    return tuple(numbers)
