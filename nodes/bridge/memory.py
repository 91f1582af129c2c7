"""Sharing devices with ComfyUI, whose own accounting cannot see the workers."""

import math
from collections.abc import Sequence
from typing import Any

import comfy.model_management as management
import torch
from comfy.model_patcher import ModelPatcher

from ...dist_backend.pool import Pool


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


class WorkersMemory(torch.nn.Module):
    """The empty model inside a patcher that stands for the workers' weights. ComfyUI's log shows this class's name."""


class DeviceMemory(Weightless):
    """Stands in ComfyUI's list of loaded models for all the weights that the workers have on one device.

    When ComfyUI asks it for memory, that device's worker gives up only so much, of its least recently used model first.
    """

    pool: Pool

    def model_size(self) -> int:
        return self.pool.weight_bytes(str(self.load_device))

    def partially_unload(self, device_to: torch.device, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> int:
        return self.pool.vacate(memory_to_free, self.pool.ranks_on(str(self.load_device)))

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            self.partially_unload(self.offload_device, math.inf)


class WorkerDevices:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        # Kept here, because ComfyUI holds them only weakly.
        self._entries: dict[str, DeviceMemory] = {}

    def announce(self, devices: Sequence[str]) -> None:
        """Add each device's `DeviceMemory` to ComfyUI's list. `load_models_gpu` would open a CUDA context on each."""
        for device in devices:
            if device not in self._entries:
                self._entries[device] = DeviceMemory(WorkersMemory(), torch.device(device), torch.device("cpu"))
                self._entries[device].pool = self._pool
            entry = management.LoadedModel(self._entries[device])
            if entry not in management.current_loaded_models:
                entry.model_load()
                entry.currently_used = False
                management.current_loaded_models.append(entry)


def make_room(devices: Sequence[str], wanted: int) -> None:
    """Unload ComfyUI's own models from these devices, until each has `wanted` bytes free."""
    loaded = management.current_loaded_models
    ours = [entry for entry in loaded if getattr(entry.model, "is_weightless", False)]
    # The list is newest first. What was loaded after the model being sampled belongs to the same run.
    models = (at for at, entry in enumerate(loaded) if entry in ours and type(entry.model) is not DeviceMemory)
    running = next(models, 0)
    keep = [*ours, *loaded[:running]]
    for device in {entry.device for entry in loaded if entry not in keep and str(entry.device) in devices}:
        management.free_memory(wanted + management.minimum_inference_memory(), device, keep_loaded=keep)
    # What ComfyUI has freed is of no use to another process until its allocator lets go.
    management.soft_empty_cache()
