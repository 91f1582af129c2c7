"""Models that run on their host's own classes. The backend knows only this interface to the host's adapter."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from ..attention.choice import KernelSelector
from ..parallel.mesh import Mesh
from ..parallel.wire import WireFormat
from ..protocol import messages as m
from ..sharded_tensor.attention import ShardedAttention
from ..sharded_tensor.chunks import ChunkGroup, StaleKeys
from ..sharded_tensor.partition import Axis, Level
from ..utils.shares import end_to_end
from ..weights.store.layer_store import Checkpoint, OwnPlacement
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
    def place(self, placement: OwnPlacement, checkpoint: Checkpoint) -> None: ...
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
        # By model: its tensor-parallel degree, and its stages' numbers of blocks.
        self._tensor: dict[str, int] = {}
        self._stage_blocks: dict[str, Sequence[int]] = {}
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
            engine = self._open_engine(self._device.torch, message)
        if message.model:
            self.by_key[message.model] = engine

    def _store(self, message: m.StoreBlobs) -> None:
        self._blobs[message.start :] = message.blobs

    def update(self, message: m.UpdateEngine, last: Sequence[Tensor]) -> m.EngineWeights | None:
        blobs, self._blobs = [*self._blobs[: message.stored], *last], []
        self._tensor[message.model] = message.tensor
        if message.ranks and self._mesh.world.rank not in message.ranks:
            return None
        with self._progress.compiling("receiving a model"):
            return self.by_key[message.model].update(message, blobs)

    def place(self, message: m.PlaceWeights) -> int:
        engine, placement, rank = self.by_key[message.model], message.placement, self._mesh.world.rank
        counts = self._stage_blocks[message.model] = placement.stage_blocks
        # A block is gathered whole, so the workers that take different parts of it share it too.
        shards, stage = placement.shards * self._tensor[message.model], placement.stage_of(rank)
        own = OwnPlacement(
            self._mesh.sharding(shards, placement.portions) if placement.shards > 1 else None,
            placement.kept[rank],
            min(placement.kept[each] for each in placement.ranks if placement.stage_of(each) == stage),
            end_to_end(counts)[stage] if counts else None,
        )
        with self._progress.compiling("loading weights"):
            engine.place(own, self._checkpoint) if rank in placement.ranks else engine.release(math.inf)
        self._device.finish()
        self._device.give_back()
        return engine.held_bytes

    def _fetch(self, message: m.FetchFromEngine) -> Tensor | None:
        rank, ranks = self._mesh.world.rank, message.ranks or range(self._mesh.world.size)
        data = self.by_key[message.model].fetch(message) if rank in ranks else None
        return data if rank == ranks[0] else None

    def call(self, message: m.CallEngine) -> m.EngineAnswer | m.NoStages | None:
        tensor, counts = self._tensor[message.model], tuple(self._stage_blocks[message.model])
        key = message.split, tensor, counts, message.kernel, message.in_8_bits, message.has_stale_keys
        if key not in self._contexts:
            self._contexts[key] = self._context(message, tensor, counts)
        context = self._contexts[key]
        # Separate jobs may take different branches.
        is_one_job = message.split.jobs == 1 or message.is_for_one_team
        self._mesh.stats.is_comparable = context is not None and is_one_job and not counts
        try:
            return self.by_key[message.model].call(context, message) if context else None
        except StagesError as error:
            return m.NoStages(str(error))

    def _context(self, message: m.CallEngine, tensor: int, counts: Sequence[int]) -> EngineContext | None:
        mesh, stages = self._mesh, len(counts) or 1
        stage, groups = mesh.stage(stages), mesh.arranged(message.split, stages, tensor)
        if groups is None:
            return None
        if stage:
            groups = replace(
                groups, has_result=stage.is_last, is_leader=stage.is_last and not groups.job_and_tensor.rank
            )
        features, stale = self._axis(groups.tensor, Level.FEATURES), StaleKeys() if message.has_stale_keys else None
        kernel, wire = functools.partial(self._kernels.preferring, message.kernel), WireFormat(message.in_8_bits)

        @functools.cache
        def for_chunk(chunk: int, chunks: int) -> EngineContext:
            rows, tokens = self._axis(groups.rows, Level.ROWS), self._axis(groups.sequence, Level.TOKENS)
            if chunks > 1 and stale:
                tokens = Axis(ChunkGroup(groups.sequence, chunk, chunks))
            elif chunks > 1:
                rows = Axis(ChunkGroup(groups.rows, chunk, chunks), Level.ROWS)
            attention = ShardedAttention(groups, tokens, wire, message.split.exchange, kernel, stale)
            axes, functions = (rows, tokens, features), (self._checkpoint, self._compiler)
            return EngineContext(
                self._device.torch, mesh, groups, *axes, attention, *functions, counts, stage, for_chunk
            )

        return for_chunk(0, 1)

    def _checkpoint(self, activity: str, expected: int) -> None:
        self._device.keep_pace(self._mesh.progress)
        self._progress.expected = expected
        self._progress.checkpoint(activity)
