"""Sharing devices with ComfyUI, whose own accounting cannot see the workers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import comfy.model_management as management
import torch
from comfy.model_patcher import ModelPatcher

from ...dist_backend.pool import Pool
from ...dist_backend.utils import system
from ...dist_backend.utils.devices import free_gpu_bytes
from .comfy_memory import ComfyMemory

# The bytes that ComfyUI asks for when it unloads all its models.
EVERYTHING = 1e30


class Weightless(ModelPatcher):
    """A model with nothing in this process for ComfyUI to move."""

    is_weightless = True

    def model_size(self) -> int:
        return 0

    def loaded_size(self) -> int:
        return self.model_size()

    def load(self, device_to: torch.device | None = None, *args: Any, **kwargs: Any) -> None:
        """There is nothing to move."""

    def partially_load(self, device_to: torch.device, *args: Any, **kwargs: Any) -> int:
        return 0

    def partially_unload(self, device_to: torch.device, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> int:
        return 0


class ParallelDiTWorkers(torch.nn.Module):
    """The empty model inside a patcher that stands for the workers' weights. ComfyUI's log shows this class's name."""


class DeviceMemory(Weightless):
    """Stands in ComfyUI's list of loaded models for all the weights that the workers have on one device.

    When ComfyUI asks it for memory, that device's worker gives up only so much, of its least recently used model first.
    """

    pool: Pool
    device: str
    memory: ComfyMemory

    def model_size(self) -> int:
        return self.pool.weight_bytes(self.device)

    def partially_unload(self, device_to: torch.device, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> int:
        freed = self.pool.vacate(memory_to_free, self.pool.ranks_on(self.device))
        if freed and memory_to_free < EVERYTHING / 10:
            self.memory.note_ceiling(self.device, self.model_size())
        return freed

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            self.partially_unload(self.offload_device, math.inf)


class _OnHiddenDevice(management.LoadedModel):
    """The entry for a GPU that ComfyUI cannot see. It is listed under ComfyUI's own, to hear of "Unload models"."""

    def model_unload(self, memory_to_free: float | None = None, *args: Any, **kwargs: Any) -> bool:
        # Anything less is a call for room on ComfyUI's own GPU, which this cannot give.
        wants_everything = memory_to_free is None or memory_to_free > EVERYTHING / 10
        return wants_everything and super().model_unload(memory_to_free, *args, **kwargs)


class WorkerDevices:
    def __init__(self, pool: Pool, memory: ComfyMemory) -> None:
        self._pool, self._memory = pool, memory
        # Kept here, because ComfyUI holds them only weakly.
        self._entries: dict[str, DeviceMemory] = {}

    def announce(self, devices: Sequence[str]) -> None:
        """Add each device's `DeviceMemory` to ComfyUI's list. `load_models_gpu` would open a CUDA context on each."""
        if system.IS_WINDOWS and not self._entries:
            management.get_free_memory = self._less_the_workers(management.get_free_memory)
        for name in devices:
            is_hidden = (device := torch.device(name)) not in management.get_all_torch_devices()
            if name not in self._entries:
                listed = management.get_torch_device() if is_hidden else device
                self._entries[name] = made = DeviceMemory(ParallelDiTWorkers(), listed, torch.device("cpu"))
                made.pool, made.device, made.memory = self._pool, name, self._memory
            entry = (_OnHiddenDevice if is_hidden else management.LoadedModel)(self._entries[name])
            if entry not in management.current_loaded_models:
                entry.model_load()
                entry.currently_used = False
                management.current_loaded_models.append(entry)

    def _less_the_workers(self, get_free_memory: Callable[..., Any]) -> Callable[..., Any]:
        """On Windows, CUDA reports other processes' memory as free. ComfyUI would never ask the workers for theirs."""

        @functools.wraps(get_free_memory)
        def corrected(dev: Any = None, torch_free_too: bool = False) -> Any:
            device = dev or management.get_torch_device()
            free, cached = get_free_memory(device, True)
            if device.type == "cuda" and self._pool.ranks_on(str(device)) and self._pool.running_plan():
                free = max(cached, free - _unseen_bytes(device))
            return (free, cached) if torch_free_too else free

        return corrected


def _unseen_bytes(device: torch.device) -> int:
    """What other processes have on that GPU and CUDA reports as free."""
    by_nvml = free_gpu_bytes(str(torch.cuda.get_device_properties(device).uuid))
    return 0 if by_nvml is None else max(0, torch.cuda.mem_get_info(device)[0] - by_nvml)
