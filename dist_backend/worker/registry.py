"""A worker's models, and the requests that open, place and drop them."""

import functools
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ..attention.choice import KernelSelector
from ..errors import InputError
from ..parallel import links
from ..parallel.mesh import Mesh
from ..planning.config import memory_limit
from ..planning.placement import Footprint
from ..planning.traffic import TransferSpeeds
from ..protocol import messages as m
from ..utils.envs import ADDRESS_VARIABLE, MODELS_VARIABLE
from ..weights.copies import find_copy
from ..weights.files import file_stamp
from .device import Device
from .engines import Engine, EngineRegistry, OpenEngine
from .progress import Progress
from .upscaler import UpscaleRunner

if TYPE_CHECKING:
    from ..accel.compiler import Compiler

_PROBE_BYTES = 32 * 2**20


class ModelRegistry:
    def __init__(
        self,
        open_engine: OpenEngine,
        device: Device,
        kernels: KernelSelector,
        mesh: Mesh,
        progress: Progress,
        name: str,
    ) -> None:
        """`name` is the device's, as the user numbers it."""
        self._device, self._mesh, self._progress, self._name = device, mesh, progress, name
        self.upscalers: dict[str, UpscaleRunner] = {}
        self.engines = EngineRegistry(open_engine, device, kernels, mesh, progress, self._get_compiler)
        # On another machine than the client's: for each of its paths, the copy here and that copy's stamp.
        self._copies: dict[str, tuple[str, str]] = {}
        self.compiler: Compiler | None = None

    def handlers(self) -> dict[type, tuple[Any, str]]:
        return self.engines.handlers() | {
            m.FindCopy: (self._find_copy, "looking for its copy of a model"),
            m.OpenEngine: (self._open_engine, "opening a model"),
            m.LoadUpscaler: (self._load_upscaler, "opening a model"),
            m.GetFreeMemory: (self._get_free_memory, "reading its free memory"),
            m.MeasureTransfers: (self._measure_transfers, "measuring the links"),
            m.PlaceWeights: (self._place_weights, "loading weights"),
            m.Evict: (self._evict, "offloading a model"),
            m.Unload: (self._unload, "unloading a model"),
        }

    @property
    def _models(self) -> dict[str, Engine | UpscaleRunner]:
        return {**self.engines.by_key, **self.upscalers}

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
        self.engines.open(message)

    def _load_upscaler(self, message: m.LoadUpscaler) -> m.ModelInfo:
        with self._progress.compiling("building an upscale model"):
            model = UpscaleRunner(message.weights, self._device.torch, self._before_block)
        self.upscalers[message.model] = model
        return m.ModelInfo(model.name, Footprint(model.size, 0, 0, 0, 0))

    def _get_compiler(self) -> "Compiler":
        from ..accel.compiler import Compiler

        self.compiler = self.compiler or Compiler(self._mesh.world.rank, self._progress.compiling)
        return self.compiler

    def _before_block(self, activity: str, peers: slice) -> bool:
        self._device.keep_pace(self._mesh.progress)
        return self._progress.checkpoint(activity, peers)

    def _get_free_memory(self, message: m.GetFreeMemory) -> m.FreeMemory:
        for engine in self.engines.by_key.values():
            engine.reset()
        world = self._mesh.world
        return m.FreeMemory(self._device.free_bytes(world.size), memory_limit(self._name, world.rank))

    def _measure_transfers(self, message: m.MeasureTransfers) -> TransferSpeeds:
        world, device = self._mesh.world, self._device.torch
        read = functools.partial(torch.ones(_PROBE_BYTES, dtype=torch.uint8).to, device, copy=True)
        seconds = links.fastest(read, world, device)
        return TransferSpeeds(links.measure_gathering(world, device), _PROBE_BYTES / seconds)

    def _place_weights(self, message: m.PlaceWeights) -> int:
        return each.place() if (each := self.upscalers.get(message.model)) else self.engines.place(message)

    def _evict(self, message: m.Evict) -> int:
        model = self._models[message.model]
        if wanted := message.wanted[self._mesh.world.rank]:
            model.release(wanted)
            self._device.give_back()
        return model.held_bytes

    def _unload(self, message: m.Unload) -> None:
        self.upscalers.pop(message.model, None)
        if engine := self.engines.by_key.pop(message.model, None):
            engine.reset()
            del engine
        self._device.give_back(collect=True)
