"""A worker's models, and the requests that load, patch, place and drop them."""

from dataclasses import asdict, replace
from typing import Any

import torch

from ..attention.choice import USUAL_HEAD_DIM, Kernels
from ..config import memory_limit
from ..families import in_original_layout
from ..parallel import links
from ..parallel.mesh import Mesh
from ..protocol import messages as m
from ..weights import packed
from ..weights.files import read_header
from ..weights.reader import read_tensor
from .assembly import Precision, assemble, footprint
from .device import Device
from .model import LoadedModel
from .progress import Progress

_PROBE_BYTES = 64 * 2**20


class Library:
    def __init__(self, device: Device, kernels: Kernels, mesh: Mesh, progress: Progress) -> None:
        self._device, self._kernels, self._mesh, self._progress = device, kernels, mesh, progress
        self._models: dict[str, LoadedModel] = {}

    def __getitem__(self, key: str) -> LoadedModel:
        return self._models[key]

    def handlers(self) -> dict[type, tuple[Any, str]]:
        return {
            m.Load: (self._load, "opening a model"),
            m.Hold: (self._hold, "loading a LoRA"),
            m.Repatch: (self._repatch, "loading a LoRA"),
            m.Survey: (self._survey, "reading its free memory"),
            m.Gauge: (self._gauge, "measuring the links"),
            m.Place: (self._place, "loading weights"),
            m.Evict: (self._evict, "offloading a model"),
            m.Unload: (self._unload, "unloading a model"),
        }

    def settle(self) -> None:
        for model in self._models.values():
            model.settle()

    def _load(self, message: m.Load) -> tuple[str, dict[str, int]]:
        header = in_original_layout(read_header(message.path))
        if header.stamp != message.stamp:
            raise header.error("changed on disk after the loader read it. Queue the prompt again.")
        storage, compute = getattr(torch, message.storage_dtype), getattr(torch, message.compute_dtype)
        self._kernels.choose(message.kernel, compute, USUAL_HEAD_DIM)
        if message.triton:
            packed.allow_triton()
        family, module, residence = assemble(header, Precision(storage, compute, message.fast), self._device.torch)
        self._models[message.model] = LoadedModel(family, module, residence, self._kernels, self._before_block)
        return family.name, asdict(footprint(residence, compute))

    def _before_block(self, place: str) -> None:
        self._device.keep_pace()
        self._progress.checkpoint(place)

    def _hold(self, message: m.Hold) -> None:
        self[message.model].residence.held.update(message.tensors)

    def _repatch(self, message: m.Repatch) -> None:
        self[message.model].set_patches(message.patches, message.slots)

    def _survey(self, message: m.Survey) -> int:
        self.settle()
        held = sum(model.residence.held_bytes for model in self._models.values())
        return int(min(self._device.free_bytes(self._mesh.world.size), memory_limit() - held))

    def _gauge(self, message: m.Gauge) -> tuple[float, float]:
        world, device = self._mesh.world, self._device.torch
        layers = self[message.model].residence.layers.values()
        largest = max((layer.stored.data for layer in layers), key=lambda data: data.size)
        probe = replace(largest, dtype=torch.uint8, shape=(min(largest.size, _PROBE_BYTES),))
        seconds = links.fastest(lambda: read_tensor(probe, device), world, device)
        return links.measure_gathering(world, device), probe.size / seconds

    def _place(self, message: m.Place) -> int:
        residence = self[message.model].residence
        make_shard = self._mesh.sharding(message.shards) if message.shards > 1 else None
        residence.place(message.shards, make_shard, message.kept, self._progress.checkpoint)
        self._device.finish()
        self._device.give_back()
        return residence.held_bytes

    def _evict(self, message: m.Evict) -> None:
        self[message.model].residence.discard()
        self._device.give_back()

    def _unload(self, message: m.Unload) -> None:
        if model := self._models.pop(message.model, None):
            model.residence.discard()
            del model
        self._device.give_back(collect=True)
