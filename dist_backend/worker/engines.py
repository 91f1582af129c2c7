"""Models that another engine than the family engine runs. The backend knows only this interface to one."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from ..attention.choice import AttentionSize, KernelSelector
from ..attention.kernels import Kernel
from ..errors import InputError
from ..parallel.mesh import Mesh, ParallelGroups
from ..parallel.wire import WireFormat
from ..protocol import messages as m
from ..utils.envs import ADDRESS_VARIABLE
from .device import Device
from .progress import Progress


@dataclass(frozen=True, eq=False)
class EngineContext:
    """What an engine needs of the worker for a call. Calls that are set up alike get the same object."""

    groups: ParallelGroups
    jobs: int
    wire: WireFormat
    exchange: str
    kernel: Callable[[AttentionSize], Kernel]
    # Takes the activity, and how many checkpoints to expect. A cancel stops the call here.
    checkpoint: Callable[..., None]


class Engine(Protocol):
    @property
    def held_bytes(self) -> int: ...
    def update(self, message: m.UpdateEngine, blobs: Sequence[Tensor]) -> m.EngineWeights: ...
    def place(self, budget: float) -> int: ...
    def release(self, wanted: float) -> None: ...
    def call(self, context: EngineContext, keeps_changes: bool) -> m.EngineAnswer: ...
    def fetch(self, message: m.FetchFromEngine) -> Tensor: ...
    def end_run(self) -> None: ...


class EngineRegistry:
    def __init__(self, device: Device, kernels: KernelSelector, mesh: Mesh, progress: Progress) -> None:
        self._device, self._kernels, self._mesh, self._progress = device, kernels, mesh, progress
        self.engines: dict[str, Engine] = {}
        self._blobs: list[Tensor] = []
        self._contexts: dict[tuple[Any, ...], EngineContext] = {}

    def handlers(self) -> dict[type, tuple[Any, str]]:
        return {
            m.OpenEngine: (self._open, "importing ComfyUI"),
            m.StoreBlobs: (self._store, "receiving a model"),
            m.UpdateEngine: (self._update, "receiving a model"),
            m.PlaceEngine: (self._place, "loading weights"),
            m.FetchFromEngine: (self._fetch, "returning a patch's state"),
        }

    def _open(self, message: m.OpenEngine) -> None:
        if ADDRESS_VARIABLE in os.environ:
            # An engine unpickles what it is sent, so it takes requests only from the process that started this one.
            raise InputError("A worker that is reached over the network runs only the family engine.")
        with self._progress.compiling("importing ComfyUI"):
            host = importlib.import_module(f"{__name__.partition('.')[0]}.nodes.native.host")
            self.engines[message.model] = host.open_engine(self._device.torch, message.path, message.flags)

    def _store(self, message: m.StoreBlobs) -> None:
        self._blobs[message.start :] = message.blobs

    def _update(self, message: m.UpdateEngine) -> m.EngineWeights:
        blobs, self._blobs = [*self._blobs[: message.stored], *message.blobs], []
        with self._progress.compiling("receiving a model"):
            return self.engines[message.model].update(message, blobs)

    def _place(self, message: m.PlaceEngine) -> int:
        with self._progress.compiling("loading weights"):
            held = self.engines[message.model].place(message.budget)
        self._device.finish()
        self._device.give_back()
        return held

    def _fetch(self, message: m.FetchFromEngine) -> Tensor | None:
        data = self.engines[message.model].fetch(message)
        return None if self._mesh.world.rank else data

    def call(self, message: m.CallEngine) -> m.EngineAnswer:
        if (key := (message.split, message.kernel, message.in_8_bits)) not in self._contexts:
            groups = self._mesh.arranged(message.split)
            assert groups is not None
            kernel = functools.partial(self._kernels.preferring, message.kernel)
            wire = WireFormat(message.in_8_bits)
            jobs, exchange = message.split.jobs, message.split.exchange
            self._contexts[key] = EngineContext(groups, jobs, wire, exchange, kernel, self._checkpoint)
        # Separate jobs may take different branches.
        self._mesh.stats.is_comparable = message.split.jobs == 1
        return self.engines[message.model].call(self._contexts[key], message.keeps_changes)

    def _checkpoint(self, activity: str, expected: int) -> None:
        self._device.keep_pace(self._mesh.progress)
        self._progress.expected = expected
        self._progress.checkpoint(activity)
