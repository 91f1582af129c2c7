"""Models that run on their host's own classes. The backend knows only this interface to the host's adapter."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from ..attention.choice import KernelSelector
from ..parallel.mesh import Mesh
from ..parallel.wire import WireFormat
from ..planning.placement import Placement
from ..protocol import messages as m
from ..sharded_tensor.attention import ShardedAttention
from ..sharded_tensor.chunks import ChunkGroup, StaleKeys
from ..sharded_tensor.partition import Axis, Level
from ..weights.store.flat_buffer import MakeBuffer
from ..weights.store.layer_store import Checkpoint
from .device import Device
from .engine_context import EngineContext
from .progress import Progress
from .stages import StagesError

if TYPE_CHECKING:
    from ..accel.compiler import Compiler


class Engine(Protocol):
    @property
    def held_bytes(self) -> int: ...
    def update(self, message: m.UpdateEngine, blobs: Sequence[Tensor]) -> m.EngineWeights: ...
    def place(self, placement: Placement, make_shard: MakeBuffer | None, checkpoint: Checkpoint) -> None: ...
    def release(self, wanted: float) -> None: ...
    def reset(self) -> None: ...
    def call(self, context: EngineContext, message: m.CallEngine) -> m.EngineAnswer: ...
    def fetch(self, message: m.FetchFromEngine) -> Tensor: ...
    def end_run(self) -> None: ...


# Takes the worker's device. The message's file is this machine's copy.
OpenEngine = Callable[[torch.device, m.OpenEngine], Engine]


class EngineRegistry:
    def __init__(
        self,
        open_engine: OpenEngine,
        device: Device,
        kernels: KernelSelector,
        mesh: Mesh,
        progress: Progress,
        compiler: Callable[[], "Compiler"],
    ) -> None:
        self._device, self._kernels, self._mesh, self._progress = device, kernels, mesh, progress
        self._open_engine, self._compiler = open_engine, compiler
        self.by_key: dict[str, Engine] = {}
        self._parts: dict[str, m.Parts] = {}
        self._blobs: list[Tensor] = []
        self._contexts: dict[tuple[Any, ...], EngineContext | None] = {}
        # A patch may keep a sharded tensor from one run to the next.
        self._axis = functools.cache(Axis)

    def handlers(self) -> dict[type, tuple[Any, str]]:
        return {
            m.StoreBlobs: (self._store, "receiving a model"),
            m.FetchFromEngine: (self._fetch, "returning a patch's state"),
        }

    def end_run(self) -> None:
        self._contexts = {}
        for engine in self.by_key.values():
            engine.end_run()

    def open(self, message: m.OpenEngine) -> None:
        with self._progress.compiling("importing a model's code"):
            self.by_key[message.model] = self._open_engine(self._device.torch, message)

    def _store(self, message: m.StoreBlobs) -> None:
        self._blobs[message.start :] = message.blobs

    def update(self, message: m.UpdateEngine, last: Sequence[Tensor]) -> m.EngineWeights:
        blobs, self._blobs = [*self._blobs[: message.stored], *last], []
        world = self._mesh.world
        self._parts[message.model] = parts = replace(
            message.parts, stage=world.rank * message.parts.stages // world.size
        )
        with self._progress.compiling("receiving a model"):
            return self.by_key[message.model].update(replace(message, parts=parts), blobs)

    def place(self, message: m.PlaceWeights) -> int:
        engine, shards = self.by_key[message.model], message.placement.shards
        # A block is gathered whole, so the workers that take different parts of it share it too.
        make_shard = self._mesh.sharding(shards * self._parts[message.model].tensor) if shards > 1 else None
        with self._progress.compiling("loading weights"):
            engine.place(message.placement, make_shard, self._checkpoint)
        self._device.finish()
        self._device.give_back()
        return engine.held_bytes

    def _fetch(self, message: m.FetchFromEngine) -> Tensor | None:
        data = self.by_key[message.model].fetch(message)
        return None if self._mesh.world.rank else data

    def call(self, message: m.CallEngine) -> m.EngineAnswer | m.NoStages | None:
        parts = self._parts[message.model]
        if (key := (message.split, repr(parts), message.kernel, message.in_8_bits)) not in self._contexts:
            self._contexts[key] = self._context(message, parts)
        context = self._contexts[key]
        # Separate jobs may take different branches.
        self._mesh.stats.is_comparable = context is not None and message.split.jobs == parts.stages == 1
        try:
            return self.by_key[message.model].call(context, message) if context else None
        except StagesError as error:
            return m.NoStages(str(error))

    def _context(self, message: m.CallEngine, parts: m.Parts) -> EngineContext | None:
        mesh = self._mesh
        stage, groups = mesh.stage(parts.stages), mesh.arranged(message.split, parts.stages, parts.tensor)
        if groups is None:
            return None
        if stage:
            groups = replace(
                groups, has_result=stage.is_last, is_leader=stage.is_last and not groups.job_and_tensor.rank
            )
        rows, features = self._axis(groups.rows, Level.ROWS), self._axis(groups.tensor, Level.FEATURES)
        kernel, wire = functools.partial(self._kernels.preferring, message.kernel), WireFormat(message.in_8_bits)
        stale = StaleKeys() if stage else None

        @functools.cache
        def for_chunk(chunk: int, chunks: int) -> EngineContext:
            is_whole = chunks == 1
            axis = (
                self._axis(groups.sequence, Level.TOKENS)
                if is_whole
                else Axis(ChunkGroup(groups.sequence, chunk, chunks))
            )
            attention = ShardedAttention(groups, axis, wire, message.split.exchange, kernel, stale)
            functions = self._checkpoint, self._compiler
            return EngineContext(
                self._device.torch, mesh, groups, rows, axis, features, attention, *functions, parts, stage, for_chunk
            )

        return for_chunk(0, 1)

    def _checkpoint(self, activity: str, expected: int) -> None:
        self._device.keep_pace(self._mesh.progress)
        self._progress.expected = expected
        self._progress.checkpoint(activity)
