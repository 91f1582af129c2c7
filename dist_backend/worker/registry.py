"""A worker's models, and the requests that load, patch, place and drop them."""

import functools
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ..attention.choice import KernelSelector
from ..errors import InputError
from ..models.families import read_model
from ..parallel import links
from ..parallel.mesh import Mesh
from ..parallel.pipeline import stage_blocks
from ..planning.config import memory_limit
from ..planning.placement import Footprint, TransferSpeeds
from ..protocol import messages as m
from ..utils.envs import ADDRESS_VARIABLE, MODELS_VARIABLE
from ..weights import quantisation
from ..weights.copies import find_copy
from ..weights.files import file_stamp, read_header, with_addon
from ..weights.header import Header, short_name
from ..weights.model_spec import ModelSpec
from ..weights.reader import read_tensor
from .device import Device
from .engines import EngineRegistry, OpenEngine
from .loader import Dtypes, build_model
from .model_runner import ModelRunner
from .progress import Progress
from .sizes import footprint_of
from .upscaler import UpscaleRunner

if TYPE_CHECKING:
    from ..accel.compiler import Compiler

_PROBE_BYTES = 64 * 2**20


class ModelRegistry:
    def __init__(
        self, open_engine: OpenEngine, device: Device, kernels: KernelSelector, mesh: Mesh, progress: Progress
    ) -> None:
        self._device, self._kernels, self._mesh, self._progress = device, kernels, mesh, progress
        self._models: dict[str, ModelRunner | UpscaleRunner] = {}
        # On another machine than the client's: for each of its paths, the copy here and that copy's stamp.
        self._copies: dict[str, tuple[str, str]] = {}
        self.compiler: Compiler | None = None
        self.others = EngineRegistry(open_engine, device, kernels, mesh, progress, self._get_compiler)
        # Its kernels are chosen before the first model uses any.
        quantisation.kitchen()

    def __getitem__(self, key: str) -> Any:
        return self._models[key]

    def handlers(self) -> dict[type, tuple[Any, str]]:
        return self.others.handlers() | {
            m.FindCopy: (self._find_copy, "looking for its copy of a model"),
            m.Load: (self._load, "opening a model"),
            m.OpenEngine: (self._open_engine, "opening a model"),
            m.LoadUpscaler: (self._load_upscaler, "opening a model"),
            m.StorePatchTensors: (self._store_patch_tensors, "loading a LoRA"),
            m.SetPatches: (self._set_patches, "loading a LoRA"),
            m.GetFreeMemory: (self._get_free_memory, "reading its free memory"),
            m.MeasureTransfers: (self._measure_transfers, "measuring the links"),
            m.PlaceWeights: (self._place_weights, "loading weights"),
            m.PlaceEngine: (self.others.place, "loading weights"),
            m.Evict: (self._evict, "offloading a model"),
            m.Unload: (self._unload, "unloading a model"),
        }

    def end_run(self) -> None:
        for model in self._models.values():
            model.end_run()
        self.others.end_run()

    def _find_copy(self, message: m.FindCopy) -> None:
        folders, activity = os.environ[MODELS_VARIABLE].split(os.pathsep), f"checking its copy of {message.name}"
        try:
            path = find_copy(
                message.name, message.size, message.digest, folders, lambda: self._progress.checkpoint(activity)
            )
        except InputError as error:
            raise InputError(f"The machine {os.environ[ADDRESS_VARIABLE]} {error}") from None
        self._copies[message.path] = path, file_stamp(path)

    def _open_engine(self, message: m.OpenEngine) -> None:
        if message.file and MODELS_VARIABLE in os.environ:
            message = replace(message, file=self._copies[message.file[0]])
        self.others.open(message)

    def _load(self, message: m.Load) -> m.ModelInfo:
        # First, because these are collectives and the rest may fail.
        tensor, stage = self._mesh.consecutive(message.tensor), self._mesh.stage(message.stages)
        spec: ModelSpec = message.spec
        if MODELS_VARIABLE in os.environ:
            path, stamp = self._copies[spec.path]
            spec = replace(spec, path=path, stamp=stamp, addon=spec.addon and self._copies[spec.addon[0]])
        header = read_model(spec.path, spec.spare)
        _require_stamp(header, spec.stamp)
        if spec.addon:
            _require_stamp(addon := read_header(spec.addon[0]), spec.addon[1])
            header = with_addon(header, addon)
        compute, device = spec.compute_dtype, self._device.torch
        if spec.triton:
            quantisation.allow_triton()

        def own_blocks(count: int) -> range:
            stages = stage_blocks(count, message.stages, message.stage_blocks, short_name(spec.path))
            return stages[stage.number if stage else 0]

        dtypes = Dtypes(spec.storage_dtype, compute, spec.fast, spec.dtypes, spec.is_dynamic)
        parts = build_model(header, dtypes, device, tensor, own_blocks)
        self._models[message.model] = ModelRunner(
            parts, self._kernels, self._before_block, self._get_compiler, tensor.size, stage
        )
        return m.ModelInfo(parts.family.name, footprint_of(parts.store, compute), parts.shape)

    def _load_upscaler(self, message: m.LoadUpscaler) -> m.ModelInfo:
        with self._progress.compiling("building an upscale model"):
            self._models[message.model] = model = UpscaleRunner(message.weights, self._device.torch, self._before_block)
        return m.ModelInfo(model.name, Footprint(model.store.size, 0, 0, 0, 0), None)

    def _get_compiler(self) -> "Compiler":
        from ..accel.compiler import Compiler

        self.compiler = self.compiler or Compiler(self._mesh.world.rank, self._device.torch, self._progress.compiling)
        return self.compiler

    def _before_block(self, activity: str, peers: slice) -> bool:
        self._device.keep_pace(self._mesh.progress)
        return self._progress.checkpoint(activity, peers)

    def _store_patch_tensors(self, message: m.StorePatchTensors) -> None:
        self[message.model].store.patch_tensors.update(message.tensors)

    def _set_patches(self, message: m.SetPatches) -> None:
        self[message.model].set_patches(message.patches, message.slots)

    def _get_free_memory(self, message: m.GetFreeMemory) -> int:
        for model in (*self._models.values(), *self.others.engines.values()):
            model.reset()
        held = sum(model.store.held_bytes for model in self._models.values())
        held += sum(engine.held_bytes for engine in self.others.engines.values())
        return int(min(self._device.free_bytes(self._mesh.world.size), memory_limit() - held))

    def _measure_transfers(self, message: m.MeasureTransfers) -> TransferSpeeds:
        world, device = self._mesh.world, self._device.torch
        if message.model in self.others.engines:
            # Its weights are pages of a mapped file, or of memory.
            read = functools.partial(torch.ones(size := _PROBE_BYTES, dtype=torch.uint8).to, device, copy=True)
        else:
            layers = self[message.model].store.layers.values()
            largest = max((layer.stored.data for layer in layers), key=lambda data: data.size)
            probe = replace(largest, dtype=torch.uint8, shape=(size := min(largest.size, _PROBE_BYTES),))
            read = functools.partial(read_tensor, probe, device)
        seconds = links.fastest(read, world, device)
        return TransferSpeeds(links.measure_gathering(world, device), size / seconds)

    def _place_weights(self, message: m.PlaceWeights) -> int:
        model, shards = self[message.model], message.placement.shards
        model.forget_weights()
        make_shard = self._mesh.sharding(shards, model.tensor) if shards > 1 else None
        self._progress.expected = len(model.store.units) + 1
        model.store.place(shards, make_shard, message.placement.kept, self._progress.checkpoint)
        self._device.finish()
        self._device.give_back()
        return model.store.held_bytes

    def _evict(self, message: m.Evict) -> int:
        if (weights := self.others.engines.get(message.model)) is None:
            self[message.model].forget_weights()
            weights = self[message.model].store
        if wanted := message.wanted[self._mesh.world.rank]:
            weights.release(wanted)
            self._device.give_back()
        return weights.held_bytes

    def _unload(self, message: m.Unload) -> None:
        if engine := self.others.engines.pop(message.model, None):
            engine.reset()
            del engine
        if model := self._models.pop(message.model, None):
            model.store.discard()
            del model
        self._device.give_back(collect=True)


def _require_stamp(header: Header, stamp: str) -> None:
    if header.stamp != stamp:
        raise header.error("changed on disk after the loader read it. Queue the prompt again.")
