"""A worker's models, and the requests that load, patch, place and drop them."""

import os
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import torch

from ..attention.choice import Kernels
from ..config import memory_limit
from ..errors import InputError
from ..families import read_model
from ..parallel import links
from ..parallel.mesh import Mesh
from ..parallel.pipeline import stage_blocks
from ..pools import ADDRESS_VARIABLE, MODELS_VARIABLE
from ..protocol import messages as m
from ..weights import packed
from ..weights.copies import find_copy
from ..weights.files import file_stamp, read_header, read_part, with_addon
from ..weights.header import Header, short_name
from ..weights.reader import read_tensor
from .assembly import Precision, assemble
from .device import Device
from .model import LoadedModel
from .progress import Progress
from .sizes import footprint
from .vae import LoadedVae

if TYPE_CHECKING:
    from ..accel.compiler import Compiler

_PROBE_BYTES = 64 * 2**20


class Library:
    def __init__(self, device: Device, kernels: Kernels, mesh: Mesh, progress: Progress) -> None:
        self._device, self._kernels, self._mesh, self._progress = device, kernels, mesh, progress
        self._models: dict[str, LoadedModel | LoadedVae] = {}
        # On another machine than the client's: for each of its paths, the copy here and that copy's stamp.
        self._copies: dict[str, list[str]] = {}
        self.compiler: Compiler | None = None
        # Its kernels are chosen before the first model uses any.
        packed.kitchen()

    def __getitem__(self, key: str) -> Any:
        return self._models[key]

    def handlers(self) -> dict[type, tuple[Any, str]]:
        return {
            m.Locate: (self._locate, "looking for its copy of a model"),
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

    def rest(self) -> None:
        for model in self._models.values():
            model.rest()

    def _locate(self, message: m.Locate) -> None:
        folders, place = os.environ[MODELS_VARIABLE].split(os.pathsep), f"checking its copy of {message.name}"
        try:
            path = find_copy(
                message.name, message.size, message.digest, folders, lambda: self._progress.checkpoint(place)
            )
        except InputError as error:
            raise InputError(f"The machine {os.environ[ADDRESS_VARIABLE]} {error}") from None
        self._copies[message.path] = [path, file_stamp(path)]

    def _load(self, message: m.Load) -> tuple[str, dict[str, int], dict[str, Any] | None]:
        # First, because these are collectives and the rest may fail.
        tensor, stage = self._mesh.neighbours(message.tensor), self._mesh.stage(message.stages)
        if MODELS_VARIABLE in os.environ:
            (path, stamp), addon_copy = self._copies[message.path], message.addon and self._copies[message.addon[0]]
            message = replace(message, path=path, stamp=stamp, addon=addon_copy)
        if message.vae is None:
            header = read_model(message.path, message.spare)
        else:
            header = read_part(message.path, message.vae).without(message.spare)
        _require_stamp(header, message.stamp)
        if message.addon:
            _require_stamp(addon := read_header(message.addon[0]), message.addon[1])
            header = with_addon(header, addon)
        storage, compute = getattr(torch, message.storage_dtype), getattr(torch, message.compute_dtype)
        if message.vae is not None:
            self._models[message.model] = vae = LoadedVae(header, compute, self._device.torch, self._before_block)
            return vae.name, asdict(footprint(vae.residence, compute)), None
        if message.triton:
            packed.allow_triton()

        def own_blocks(count: int) -> range:
            stages = stage_blocks(count, message.stages, message.stage_blocks, short_name(message.path))
            return stages[stage.number if stage else 0]

        parts = assemble(header, Precision(storage, compute, message.fast), self._device.torch, tensor, own_blocks)
        self._models[message.model] = LoadedModel(
            parts, self._kernels, self._before_block, self._get_compiler, tensor.size, stage
        )
        return parts.family.name, asdict(footprint(parts.residence, compute)), asdict(parts.anatomy)

    def _get_compiler(self) -> "Compiler":
        from ..accel.compiler import Compiler

        self.compiler = self.compiler or Compiler(self._mesh.world.rank, self._device.torch, self._progress.compiling)
        return self.compiler

    def _before_block(self, place: str, peers: slice) -> bool:
        self._device.keep_pace(self._mesh.progress)
        return self._progress.checkpoint(place, peers)

    def _hold(self, message: m.Hold) -> None:
        self[message.model].residence.held.update(message.tensors)

    def _repatch(self, message: m.Repatch) -> None:
        self[message.model].set_patches(message.patches, message.slots, message.merge)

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
        self[message.model].forget_weights()
        residence = self[message.model].residence
        make_shard = self._mesh.sharding(message.shards, self[message.model].tensor) if message.shards > 1 else None
        self._progress.expected = len(residence.units) + 1
        residence.place(message.shards, make_shard, message.kept, self._progress.checkpoint)
        self._device.finish()
        self._device.give_back()
        return residence.held_bytes

    def _evict(self, message: m.Evict) -> None:
        self[message.model].forget_weights()
        self[message.model].residence.discard()
        self._device.give_back()

    def _unload(self, message: m.Unload) -> None:
        if model := self._models.pop(message.model, None):
            model.residence.discard()
            del model
        self._device.give_back(collect=True)


def _require_stamp(header: Header, stamp: str) -> None:
    if header.stamp != stamp:
        raise header.error("changed on disk after the loader read it. Queue the prompt again.")
