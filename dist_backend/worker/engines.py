"""Models that run on their host's own classes. The backend knows only this interface to the host's adapter."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from ..attention.choice import KernelSelector
from ..errors import InputError
from ..parallel.mesh import Mesh
from ..parallel.wire import WireFormat
from ..planning.placement import Placement
from ..protocol import messages as m
from ..sharded_tensor.attention import ShardedAttention
from ..sharded_tensor.partition import Axis, Level
from ..utils.envs import ADDRESS_VARIABLE
from ..weights.store.flat_buffer import MakeBuffer
from .device import Device
from .engine_context import EngineContext
from .progress import Progress

if TYPE_CHECKING:
    from ..accel.compiler import Compiler


class Engine(Protocol):
    @property
    def held_bytes(self) -> int: ...
    def update(self, message: m.UpdateEngine, blobs: Sequence[Tensor]) -> m.EngineWeights: ...
    def place(self, placement: Placement, make_shard: MakeBuffer | None, checkpoint: Callable[[str], Any]) -> None: ...
    def release(self, wanted: float) -> None: ...
    def reset(self) -> None: ...
    def call(self, context: EngineContext, message: m.CallEngine) -> m.EngineAnswer: ...
    def fetch(self, message: m.FetchFromEngine) -> Tensor: ...
    def end_run(self) -> None: ...


class EngineRegistry:
    def __init__(
        self,
        device: Device,
        kernels: KernelSelector,
        mesh: Mesh,
        progress: Progress,
        compiler: Callable[[], "Compiler"],
    ) -> None:
        self._device, self._kernels, self._mesh, self._progress, self._compiler = (
            device,
            kernels,
            mesh,
            progress,
            compiler,
        )
        self.engines: dict[str, Engine] = {}
        # By model, the degree of tensor parallel.
        self._tensor: dict[str, int] = {}
        self._blobs: list[Tensor] = []
        self._contexts: dict[tuple[Any, ...], EngineContext] = {}
        # A patch may keep a sharded tensor from one run to the next.
        self._axis = functools.cache(Axis)

    def handlers(self) -> dict[type, tuple[Any, str]]:
        return {
            m.OpenEngine: (self._open, "importing ComfyUI"),
            m.StoreBlobs: (self._store, "receiving a model"),
            m.FetchFromEngine: (self._fetch, "returning a patch's state"),
        }

    def end_run(self) -> None:
        self._contexts = {}
        for engine in self.engines.values():
            engine.end_run()

    def _open(self, message: m.OpenEngine) -> None:
        if ADDRESS_VARIABLE in os.environ:
            # An engine unpickles what it is sent, so it takes requests only from the process that started this one.
            raise InputError("A worker that is reached over the network runs only the family engine.")
        with self._progress.compiling("importing ComfyUI"):
            host = importlib.import_module(f"{__name__.partition('.')[0]}.nodes.native.host")
            self.engines[message.model] = host.open_engine(self._device.torch, message.path, message.flags)

    def _store(self, message: m.StoreBlobs) -> None:
        self._blobs[message.start :] = message.blobs

    def update(self, message: m.UpdateEngine, last: Sequence[Tensor]) -> m.EngineWeights:
        blobs, self._blobs = [*self._blobs[: message.stored], *last], []
        self._tensor[message.model] = message.tensor
        with self._progress.compiling("receiving a model"):
            return self.engines[message.model].update(message, blobs)

    def place(self, message: m.PlaceEngine) -> int:
        engine, shards = self.engines[message.model], message.placement.shards
        # A block is gathered whole, so the workers that take different parts of it share it too.
        make_shard = self._mesh.sharding(shards * self._tensor[message.model]) if shards > 1 else None
        with self._progress.compiling("loading weights"):
            engine.place(message.placement, make_shard, self._progress.checkpoint)
        self._device.finish()
        self._device.give_back()
        return engine.held_bytes

    def _fetch(self, message: m.FetchFromEngine) -> Tensor | None:
        data = self.engines[message.model].fetch(message)
        return None if self._mesh.world.rank else data

    def call(self, message: m.CallEngine) -> m.EngineAnswer:
        tensor = self._tensor[message.model]
        if (key := (message.split, tensor, message.kernel, message.in_8_bits)) not in self._contexts:
            self._contexts[key] = self._context(message, tensor)
        # Separate jobs may take different branches.
        self._mesh.stats.is_comparable = message.split.jobs == 1
        return self.engines[message.model].call(self._contexts[key], message)

    def _context(self, message: m.CallEngine, tensor: int) -> EngineContext:
        groups = self._mesh.arranged(message.split, tensor=tensor)
        assert groups is not None
        rows, sequence = self._axis(groups.rows, Level.ROWS), self._axis(groups.sequence, Level.TOKENS)
        kernel = functools.partial(self._kernels.preferring, message.kernel)
        attention = ShardedAttention(groups, sequence, WireFormat(message.in_8_bits), message.split.exchange, kernel)
        axes = rows, sequence, self._axis(groups.tensor, Level.FEATURES)
        return EngineContext(self._device.torch, self._mesh, groups, *axes, attention, self._checkpoint, self._compiler)

    def _checkpoint(self, activity: str, expected: int) -> None:
        self._device.keep_pace(self._mesh.progress)
        self._progress.expected = expected
        self._progress.checkpoint(activity)
