"""Choosing an attention kernel: the fastest correct one, timed at the first call of each class of shapes."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import ParallelDiTError
from ..protocol.codec import dtype_name
from .candidates import CANDIDATES, asked_for, suitable
from .check import check
from .kernels import Kernel, for_any_shape

log = logging.getLogger(__name__)

# The head size of nearly every model.
USUAL_HEAD_DIM = 128
NOT_INSTALLED = "not installed"
# This many queries times heads fill any GPU, so kernels are timed on no more.
_TIMED_ROWS = 2**17
_TIMED_ROUNDS = 3
# A later candidate must beat an earlier one by this much, so that noise decides nothing.
_CLEAR_GAIN = 1.03

# Asks the pool: (key, this worker's choice if any, an earlier choice that failed here) -> the pool's choice, if any.
Agree = Callable[[str, str | None, str | None], str | None]
# A call's q, k and v.
_Inputs = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class AttentionSize:
    """The size of an attention before it is split, which is the same on every worker however uneven their shares."""

    queries: int
    keys: int
    ring: int = 1
    ulysses: int = 1
    # Results over separate blocks of keys will be merged.
    needs_lse: bool = False

    def __str__(self) -> str:
        """The class of sizes that share one choice of kernel: both counts are rounded up to a power of two."""
        queries, keys = (1 << (count - 1).bit_length() for count in (self.queries, self.keys))
        split = f", ring {self.ring} x Ulysses {self.ulysses}" * (self.ring * self.ulysses > 1)
        return f"up to {queries:,} queries and {keys:,} keys{split}"


class KernelSelector:
    """Checks, times and remembers a worker's kernels. `watched` tells the watchdog that one may be compiling."""

    def __init__(
        self,
        device: torch.device,
        agree: Agree = lambda key, own, rejected: own,
        watched: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.device, self._agree, self._watched = device, agree, watched
        self._chosen: dict[tuple[object, ...], tuple[str, Kernel]] = {}
        self._problems: dict[tuple[object, ...], str | None] = {}
        self._logged: set[str] = set()
        # The names of the kernels that have been called since this set was cleared.
        self.used: set[str] = set()

    def preferring(self, preference: str, size: AttentionSize | None = None) -> Kernel:
        """A kernel that picks the best for each call. With no `size`, nothing is split and the call's size counts."""
        fixed = size and str(size)

        def select(q: Tensor, k: Tensor, v: Tensor) -> Kernel:
            sizes, needs_lse = fixed or str(AttentionSize(q.shape[1], k.shape[1])), bool(size and size.needs_lse)
            key = preference, sizes, needs_lse, q.dtype, q.shape[-1]
            if key not in self._chosen:
                with self._watched():
                    self._chosen[key] = self._choose(preference, sizes, needs_lse, (q, k, v))
            name, kernel = self._chosen[key]
            self.used.add(name)
            return kernel

        return for_any_shape(select)

    def problem(self, name: str, dtype: torch.dtype, dim: int, needs_lse: bool = False) -> str | None:
        """Why the kernel cannot be used, or None."""
        candidate, key = CANDIDATES[name], (name, dtype, dim, needs_lse)

        def run_check() -> None:
            tolerance = candidate.lossy[1] if candidate.lossy else None
            check(candidate.load(needs_lse), self.device, dtype, dim, needs_lse, tolerance)

        if key not in self._problems:
            self._problems[key] = _failure_of(run_check, candidate.is_installed)
        return self._problems[key]

    def _choose(self, preference: str, sizes: str, needs_lse: bool, inputs: _Inputs) -> tuple[str, Kernel]:
        dtype, dim = inputs[0].dtype, inputs[0].shape[-1]
        kind = f"{dtype_name(dtype)}, heads of {dim}" + ", with log-sum-exp" * needs_lse
        possible = suitable(self.device, dtype)

        def is_sound(name: str) -> bool:
            problem = self.problem(name, dtype, dim, needs_lse)
            if problem:
                # Builds of torch differ in which of its own kernels they have.
                level = logging.INFO if name.startswith("torch_") and name != preference else logging.WARNING
                self._log_once(level, f"Not using the attention kernel {name} for {kind}: {problem}.")
            return problem is None

        for wanted in dict.fromkeys((preference, "auto")):
            asked = [name for name in possible if asked_for(wanted, name)]
            names = [
                name for name in asked if _failure_of(lambda: None, CANDIDATES[name].is_installed) != NOT_INSTALLED
            ]
            if len(names) > 1:
                name, how = self._fastest(names, is_sound, f"{kind}, {sizes}", needs_lse, inputs)
            else:
                name, how = next(filter(is_sound, names), None), kind
            if name:
                self._log_once(logging.INFO, f"Attention kernel: {name} ({how})")
                return name, CANDIDATES[name].load(needs_lse)
            if not names:
                why = "is not installed" if asked else f"cannot run {dtype_name(dtype)} on {self.device}"
                self._log_once(logging.WARNING, f"The attention kernel {wanted} {why}. Using another.")
        raise ParallelDiTError(
            f"No fused attention kernel works for {dtype_name(dtype)} on {self.device} (tried {', '.join(names)}). "
            "Update torch and the GPU driver, or start ComfyUI with --fp16-unet or --fp32-unet."
        )

    def _fastest(
        self, names: list[str], is_sound: Callable[[str], bool], call: str, needs_lse: bool, inputs: _Inputs
    ) -> tuple[str | None, str]:
        """The kernel that the pool's workers agree on, and how it was found."""
        hardware = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        versions = {name: CANDIDATES[name].versions() for name in names}
        key = json.dumps([hardware, torch.__version__, torch.backends.cudnn.version(), versions, call])
        known = self._agree(key, None, None)
        if known in names and is_sound(known):
            return known, f"{call}; timed earlier"
        heads = -(-_TIMED_ROWS // inputs[0].shape[:2].numel())
        sample, seconds = [each[:, :, :heads] for each in inputs[:3]], dict[str, float]()
        for name in filter(is_sound, names):

            def time_it(name: str = name) -> None:
                seconds[name] = self._time(CANDIDATES[name].load(needs_lse), *sample)

            if problem := _failure_of(time_it):
                self._log_once(logging.WARNING, f"Not using the attention kernel {name} for {call}: {problem}.")
        own = next((name for name in seconds if seconds[name] <= _CLEAR_GAIN * min(seconds.values())), None)
        agreed = own and self._agree(key, own, known)
        times = ", ".join(f"{name} {1000 * each:.3g} ms" for name, each in seconds.items())
        return agreed if agreed in seconds else own, f"{call}; {times}"

    def _time(self, kernel: Kernel, *inputs: Tensor) -> float:
        """The shortest time of a few calls. The first is left out, since it may build the kernel for these sizes."""
        times = []
        for _ in range(1 + _TIMED_ROUNDS):
            started = time.perf_counter()
            kernel(*inputs)
            if self.device.type == "cuda":
                # Only this stream: an exchange on another may be waiting for what this worker does next.
                torch.cuda.current_stream().synchronize()
            times.append(time.perf_counter() - started)
        return min(times[1:])

    def _log_once(self, level: int, line: str) -> None:
        if line not in self._logged:
            self._logged.add(line)
            log.log(level, "%s", line)


def _failure_of(action: Callable[[], None], is_installed: Callable[[], bool] = lambda: True) -> str | None:
    """Why `action` failed, or None. A library's kernel can fail in any way, and only running out of memory raises."""
    try:
        if not is_installed():
            return NOT_INSTALLED
        action()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return None
