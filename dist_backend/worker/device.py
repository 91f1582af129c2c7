"""This worker's GPU or CPU: its memory, and keeping the host in step with it."""

import gc
import platform
from collections import deque
from collections.abc import Callable

import psutil
import torch

from ..protocol.messages import Hardware
from ..utils import system
from ..utils.devices import RESERVED_BYTES, free_gpu_bytes
from ..utils.ram import available_ram

# Blocks that the host may queue ahead of the GPU: enough to keep it fed, few enough for a prompt cancel.
_BLOCKS_AHEAD = 1
_CUDA_OUT_OF_MEMORY = 2


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.AcceleratorError):
        return getattr(error, "error_code", None) == _CUDA_OUT_OF_MEMORY
    # torch gives its CPU allocator's failure neither a class nor a code.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


class Device:
    def __init__(self, name: str) -> None:
        self.torch = torch.device(name)
        self.is_gpu = self.torch.type == "cuda"
        self._queued: deque[torch.cuda.Event] = deque()
        if self.is_gpu:
            torch.cuda.set_device(self.torch)
            torch.cuda.init()

    def keep_pace(self, progress: Callable[[], bool]) -> None:
        """Wait for the GPU before each block, so that a checkpoint reflects work done rather than work queued.

        `progress` moves the exchanges along, and says whether it needs to be called again.
        """
        is_needed = progress()
        if self.is_gpu:
            self._queued.append(torch.cuda.current_stream().record_event())
            while len(self._queued) > _BLOCKS_AHEAD:
                event = self._queued.popleft()
                while is_needed and not event.query():
                    is_needed = progress()
                event.synchronize()

    def finish(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()

    def reset_peak(self) -> int:
        """Start measuring peak memory afresh, and return the bytes in use now."""
        if self.is_gpu:
            torch.cuda.reset_peak_memory_stats()
            return torch.cuda.memory_allocated()
        system.reset_peak_memory()
        return system.resident_memory()[0]

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated() if self.is_gpu else system.resident_memory()[1]

    def give_back(self, collect: bool = False) -> None:
        """Return cached memory to the system, where ComfyUI's VAE and text encoder can have it."""
        if collect:
            gc.collect()
        if self.is_gpu:
            torch.cuda.empty_cache()
        system.return_freed_memory()

    def free_bytes(self, workers: int) -> int:
        if not self.is_gpu:
            return available_ram() // workers
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return self._free_and_total()[0] + cached - RESERVED_BYTES

    def _free_and_total(self) -> tuple[int, int]:
        free, total = torch.cuda.mem_get_info()
        by_nvml = free_gpu_bytes(str(torch.cuda.get_device_properties(self.torch).uuid))
        return free if by_nvml is None else min(free, by_nvml), total

    def describe(self) -> Hardware:
        if not self.is_gpu:
            name = f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"
            return Hardware(name, psutil.virtual_memory().total, None)
        free, total = self._free_and_total()
        return Hardware(torch.cuda.get_device_name(), total, free)
