"""One call of a host's model on this worker: how it is shared out, and which of the faster ways apply to it."""

import functools
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..accel.approximate_attention import ApproximateAttention
from ..accel.fast_attention import WindowAttention
from ..accel.recorded_blocks import RecordedBlocks, Settings
from ..accel.skipped_blocks import BlockResiduals, SkippedBlocks
from ..accel.step_cache import AttentionCache
from ..planning.approximations import Approximations
from ..planning.describe import RUN_CACHE
from ..protocol.messages import CallEngine, EngineTrace
from ..sharded_tensor.attention import Method
from ..sharded_tensor.blocks import list_of
from ..sharded_tensor.chunks import ChunkGroup
from ..sharded_tensor.partition import Partition, Sharding
from ..sharded_tensor.projections import Projections
from ..sharded_tensor.rules import whole
from ..sharded_tensor.tensor import Memory, shard, sharding_of
from ..sharded_tensor.tokens import shard_tokens
from ..sharded_tensor.trace import Trace
from ..weights.store.layer_store import LayerStore
from .engine_context import EngineContext
from .stages import StagedPass, StagesError

_COMPILING = "TorchCompileModel"
_TOKENS = 2
_NEEDS_ALL_TOKENS = "the model needs all its tokens at once, for more than attention"


@dataclass
class _Conditioning:
    """What the calls of one conditioning, such as the negative prompt, keep from step to step."""

    blocks: BlockResiduals = field(default_factory=BlockResiduals)
    outputs: AttentionCache = field(default_factory=AttentionCache)
    windows: WindowAttention = field(default_factory=WindowAttention)
    stale: dict[Hashable, Tensor] = field(default_factory=dict)


@dataclass
class RunState:
    most_tokens: int = 0
    # By a block's class: the further arguments that it writes sharded values into.
    written: dict[type, set[int]] = field(default_factory=dict)
    # By their names, each with the shares that it was made under.
    conditionings: dict[str, tuple[Hashable, _Conditioning]] = field(default_factory=dict)
    # By how the work is shared out.
    projections: dict[Hashable, Projections] = field(default_factory=dict)


class Forward:
    def __init__(
        self, context: EngineContext, message: CallEngine, run: RunState, batch: int, main: Collection[str], blocks: int
    ) -> None:
        """`main` are the names of the model's main lists of blocks."""
        self._context, self._message, self._main, self._block_count = context, message, main, blocks
        self.trace, self.is_profiled = Trace(batch), message.is_traced
        self.staged: StagedPass | None = None
        self._is_chunk, self._has_gathered = isinstance(context.sequence.group, ChunkGroup), False
        context.sequence.speeds = () if self._is_chunk else tuple(message.speeds)
        fresh = Projections(context.sequence, message.split.exchange)
        self.projections = run.projections.setdefault((context, context.sequence.speeds), fresh)
        number = message.call_number(context.groups.job_index)
        name, settings = message.approximations[number] if message.approximations else ("", None)
        self._settings = settings = settings or Approximations()
        shares = context.for_chunk(0, 1).sequence, context.rows, tuple(message.speeds)
        if name and run.conditionings.get(name, (None,))[0] != shares:
            run.conditionings[name] = shares, _Conditioning()
        kept = run.conditionings[name][1] if name else _Conditioning()
        if context.attention.stale:
            context.attention.stale.begin_pass(kept.stale)
        self.features = context.features if context.features.group.size > 1 else None
        # Stale keys and what a window keeps are for certain heads, so a worker must have the same ones at every call.
        self._by_head = self.features if settings.window or context.attention.stale else None
        self.skipped, self._approximate = None, None
        if settings.first_block is not None:
            self.skipped = SkippedBlocks(kept.blocks, settings.first_block, main, context.agree)
        if settings.broadcast or settings.window:
            exact = functools.partial(context.attention.attend, by_head=self._by_head)
            self._approximate = ApproximateAttention(exact, settings, kept.outputs, kept.windows, main)
        # None where there is one worker along that axis. Attention is seen only on sharded tensors.
        self._rows = context.rows if context.rows.group.size > 1 else None
        is_seen = context.sequence.group.size > 1 or self._approximate or context.stage or message.kernel != "auto"
        # The planner has to see what the idle workers could have shared.
        is_seen = is_seen or (context.has_idle_peers and not message.is_helper)
        self._sequence = context.sequence if is_seen and not message.by_rows else None
        self._rows = context.rows if is_seen and message.by_rows else self._rows
        # How many tokens the latest block's hidden state has, over all its rows.
        self.tokens = 0
        # The latest block, and whether it was called as a module and has not returned.
        self.block: str | None = None
        self.is_in_block = self.is_recorded = False
        self._is_split = bool(self.features or context.stage)
        # Why each setting that does not apply to this call does not.
        self._left_out: dict[str, str] = {}

    def choose_recording(
        self, recorded: RecordedBlocks, store: LayerStore, has_foreign_code: bool, is_new_call: bool
    ) -> None:
        context, message, self._recorded = self._context, self._message, recorded
        hindrances = {
            "attention broadcast and fast attention decide afresh in every block": self._approximate,
            "the model is shared out by rows": message.by_rows,
            "the model is called under autocast": torch.is_autocast_enabled(context.device.type),
            "another pack's code runs inside the model": has_foreign_code and not message.compile,
        }
        reason = next((text for text, applies in hindrances.items() if applies), None)
        self.is_recorded, uses_graphs = reason is None, message.compile == "cudagraphs"
        if context.stage:
            if reason or has_foreign_code:
                raise StagesError(reason or "another pack's code runs inside the model")
            self._left_out[RUN_CACHE] = "stages give a block other tokens or rows at each pass"
        elif reason or has_foreign_code or uses_graphs:
            self._left_out[RUN_CACHE] = reason or "the blocks are compiled, and could not follow it"
        if reason:
            self._left_out |= {_COMPILING: reason} if message.compile else {}
            return
        if uses_graphs and (reason := self._against_cuda_graphs(store)):
            # The CPU goes through the graphs' buffers all the same, so that it runs the code that a GPU does.
            self._left_out[_COMPILING], uses_graphs = f"CUDA graphs cannot be used with {reason}", reason == "the CPU"
        if uses_graphs:
            # A replay's exchanges are not counted.
            context.mesh.stats.is_comparable = False
        compile = context.compiler().compile if message.compile == "inductor" else None
        budget = 0 if RUN_CACHE in self._left_out else message.run_cache_bytes
        key = context, context.sequence.speeds, message.compile
        settings = has_foreign_code, budget, compile, uses_graphs, is_new_call
        recorded.begin_call(Settings(key, self.trace, context.agree, *settings))

    def _against_cuda_graphs(self, store: LayerStore) -> str | None:
        device = self._context.device.type
        hindrances = {
            "PipeFusion": self._context.stage,
            "sharded or offloaded weights, which move": any(map(store.is_fetched, store.layers)),
            "tensor parallel": self.features,
            "GPUs without NCCL": device == "cuda" and self._context.mesh.backend not in ("nccl", None),
            "the CPU": device == "cpu",
        }
        return next((text for text, applies in hindrances.items() if applies), None)

    @property
    def is_in_main_list(self) -> bool:
        return self.block is not None and list_of(self.block) in self._main

    def checkpoint(self, activity: str) -> None:
        context = self._context
        context.checkpoint(activity, self._block_count)
        if not context.stage:
            # A cancel lets the slowest rank catch up with the fastest, so no group of rows may get far ahead.
            context.groups.rows.barrier(context.device)

    def enter(self, block: str, hidden: Tensor | None) -> None:
        self.checkpoint(f"in the block {block}")
        self.trace.block(hidden)
        self.block = block
        self.projections.begin_block()
        if self._has_gathered:
            raise StagesError(_NEEDS_ALL_TOKENS)
        if stale := self._context.attention.stale:
            stale.enter(block)

    def on_exchange_between_chunks(self, is_gather: bool) -> None:
        if self.is_in_block or not is_gather:
            raise StagesError(_NEEDS_ALL_TOKENS)
        self._has_gathered = True

    def fetches(self, block: str) -> bool:
        """Another job may need this worker's shards of a block that the cache skips."""
        return not (self.skipped and self.skipped.skips(block)) or self._message.split.jobs > 1

    def shard(self, tensor: Tensor, as_copy: bool) -> Tensor:
        # A refiner's result is needed whole.
        is_early, rows = self.staged and not self.staged.has_begun, self._rows
        rows = None if is_early and rows and isinstance(rows.group, ChunkGroup) else rows
        sharded = shard_tokens(tensor, rows, None if is_early else self._sequence, as_copy)
        self._is_split |= sharded is not tensor
        return sharded

    def shard_rows(self, tensor: Tensor) -> Tensor:
        """For a picture as it enters a model that is shared out by rows."""
        if not (self._message.by_rows and self._rows and len(tensor) >= self._rows.group.size):
            return tensor
        self._is_split = True
        return shard(tensor, Sharding(0, Partition.shared_out(self._rows, len(tensor))), Memory(Memory()))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, method: Method) -> Tensor:
        self.trace.attention(q, k)
        if not self.is_in_main_list:
            return self._attend(q, k, v, mask, method)
        with self.projections.attention(q, k, v, is_ordinary=method.is_plain and mask is None) as tokens:
            return self._attend(q, k, v, mask, method._replace(tokens=tokens))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, method: Method) -> Tensor:
        if self._message.is_helper and method.by_row and (found := sharding_of(q)) and found.dim == _TOKENS:
            # A VAE's attention has too few heads to share out.
            k, v, method = whole(k), whole(v), method._replace(is_plain=False)
        # Only some splits show the attention of a minor stream, such as audio, so none approximates it.
        if self._approximate and self.block and 4 * len(q) * max(q.shape[_TOKENS], k.shape[_TOKENS]) >= self.tokens:
            return self._approximate.attend(self.block, q, k, v, mask, method)
        attention = self._context.attention
        return attention.attend(q, k, v, mask, method, self._by_head if attention.stale and self.block else None)

    @property
    def measured(self) -> Tensor | None:
        """For a calibration: `[self-attentions, 4]`."""
        if not (self._approximate and self._settings.window and self._settings.methods is None):
            return None
        return torch.stack(self._approximate.layers) if self._approximate.layers else torch.zeros(0, 4)

    def finish(self, uncut: int) -> EngineTrace:
        """`uncut` is how many of the blocks' layers cannot be cut."""
        left_out, message = self._left_out, self._message
        if self.is_recorded and (refusals := self._recorded.refusals):
            reason = f"{refusals.total()} block(s) run their own code, since a block {refusals.most_common(1)[0][0]}"
            left_out = dict.fromkeys([RUN_CACHE, *[_COMPILING] * bool(message.compile)], reason) | left_out
        elif self.is_recorded and not self._recorded.calls and message.compile:
            left_out = {_COMPILING: "the model calls no list of blocks"} | left_out
        if self.is_recorded and message.compile == "inductor" and (failure := self._context.compiler().failure):
            left_out[_COMPILING] = (
                f"Inductor failed ({failure}). It needs Triton on a GPU, and a C++ compiler on the CPU"
            )
        if self.features and uncut:
            left_out["tensor_parallel_degree"] = f"{uncut} layer(s) have a patch or a format that needs them whole"
        if self.skipped and not self.skipped.has_decided:
            left_out["ParallelDiTStepCache"] = "the model calls no block that returns a hidden state like its input"
        if self._approximate and not self._approximate.calls:
            name = "ParallelDiTFastAttention" if self._settings.window else "ParallelDiTStepCache"
            left_out[name] = "no attention in the model's blocks could be seen"
        elif self._approximate and self._settings.window and not self._approximate.layers:
            left_out["ParallelDiTFastAttention"] = "each self-attention has a mask, a scale or a kernel of its own"
        self.projections.begin_block()
        replays = self._recorded.replays if self.is_recorded else 0
        return self.trace.finish(self._is_split, replays, self.projections.describe(replays > 0), left_out)
