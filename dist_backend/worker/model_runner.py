"""A loaded model, and running one request of it together with the other workers."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import torch

from ..accel.run_cache import RunCache, conditioning_key
from ..attention.choice import KernelSelector
from ..attention.intercept import Intercept
from ..attention.kernels import Kernel
from ..errors import InputError, UnsupportedError, name_some
from ..models.families.record import AttentionStreams
from ..parallel.layout import Layout, batch_size, stream_lengths
from ..parallel.mesh import Mesh, ParallelGroups
from ..parallel.pipeline import PassShapes, Stage, StageLink
from ..parallel.sequence import SequenceParallelAttention
from ..parallel.wire import WireFormat
from ..planning.approximations import Approximations
from ..planning.config import FROM_HIDDEN_STATE, LOSSY_KERNELS
from ..planning.cost import Work
from ..protocol.codec import map_leaves
from ..protocol.messages import Execute, Inputs, Loop, LoopForward, Stepped
from ..weights.keymap import rename
from ..weights.patches import Patches
from ..weights.store.linear import fused_in
from .block_edits import EditedInputs, pack
from .block_runner import BlockRunner, GetCompiler
from .denoise_loop import PendingOutputs, run_loop
from .forward_context import ConditioningState, ForwardContext
from .hooks import ModelHooks
from .loader import BuiltModel
from .progress import Stop

# (activity, the ranks that compute with this one) -> whether the result is still wanted.
Checkpoint = Callable[[str, slice], bool]
# (a value of a job, a device) -> that value, with a tensor or a held one brought to the device.
Fetch = Callable[[Any, torch.device], Any]
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Prepared:
    """What is worked out once for all the passes that have the same sizes and split."""

    layout: Layout
    attention: SequenceParallelAttention
    kernels: Mapping[AttentionStreams, Kernel]


@dataclass(frozen=True)
class _Request:
    """This worker's part in one `Execute`."""

    call: Execute
    mesh: Mesh
    groups: ParallelGroups
    stage_link: StageLink | None


class ModelRunner:
    def __init__(
        self,
        parts: BuiltModel,
        kernels: KernelSelector,
        checkpoint: Checkpoint,
        compiler: GetCompiler,
        tensor: int = 1,
        stage: Stage | None = None,
    ) -> None:
        self.family, self.store = parts.family, parts.store
        self._module, self._names, self._stage = parts.module, parts.names, stage
        self._kernels, self._checkpoint, self.tensor = kernels, checkpoint, tensor
        self._fused = fused_in(self._module)
        # The order matters: each of these wraps modules that the earlier ones look up by name.
        self._run_cache = RunCache(self.family, self._module)
        self._hooks = ModelHooks(parts)
        self._block_runner = BlockRunner(self.store, self._hooks.attentions, kernels.device, compiler)
        self._intercept = Intercept(self._hooks.on_attention)
        self._states: dict[str, ConditioningState] = {}
        self._prepared: dict[Hashable, _Prepared] = {}
        self._epoch = 0
        # What the last request measured for a calibration: `[self-attentions, 4]`.
        self.measured: torch.Tensor | None = None

    def set_patches(self, patches: Patches, slots: Sequence[str]) -> None:
        # ComfyUI's name for a weight may not be the file's, but both lead to the same parameter.
        keys = self.family.keys
        in_file = {rename(name, keys): name for name in self._names}
        if unknown := [name for name in patches if rename(name, keys) not in in_file]:
            raise UnsupportedError(f"A LoRA patches {name_some(unknown)}, which this {self.family.name} model lacks.")
        named = {in_file[rename(name, keys)]: listed for name, listed in patches.items()}
        self.store.set_patches(named, slots)

    def count(self, inputs: Inputs) -> Work:
        packed = self._pack(inputs)
        return Work(batch_size(packed.inputs), stream_lengths(packed.inputs))

    def reset(self) -> None:
        """Let go of whatever a cancelled or failed call left behind."""
        self.store.reset()
        self._hooks.reset()
        self.measured = None
        for each in self._prepared.values():
            each.attention.begin(None)
        for fused in self._fused:
            fused.forget()

    def forget_weights(self) -> None:
        """Drop the cached values and graphs that would be wrong once the weights have changed or moved."""
        self._run_cache.clear()
        self._block_runner.clear()

    def end_run(self) -> None:
        self.reset()
        self.forget_weights()
        self._states.clear()
        self._prepared.clear()

    @torch.inference_mode()
    def run(self, call: Execute, fetch: Fetch, mesh: Mesh, send_step: Callable[[Stepped], None]) -> Any:
        """Run a request. Returns the result on each job's first worker, and None elsewhere."""
        self.reset()
        if call.epoch != self._epoch:
            self._prepared, self._epoch = {}, call.epoch
        if call.entry in self.family.entry_points:
            self._run_cache.begin(None, None, None, 0)
            exact = self._kernels.preferring("auto" if call.kernel in LOSSY_KERNELS else call.kernel)
            with Intercept(lambda q, k, v, bias: exact(q, k, v, bias)[0]):
                result = getattr(self._module, call.entry)(**self._fetched(call.jobs[0], fetch))
            return result if mesh.world.rank == 0 else None
        if call.entry != "forward":
            raise InputError(f"{self.family.name} has no entry point {call.entry!r}. Call forward.")
        stage = self._stage
        groups = mesh.arranged(call.split, stage.count if stage else 1, self.tensor)
        # Jobs that run side by side may each skip other work.
        mesh.stats.is_comparable = bool(groups) and not stage and not (call.approximations and call.split.jobs > 1)
        if groups is None:
            return None
        # A denoise loop has at most a prompt and a negative prompt in flight for each chunk.
        link = StageLink(stage, 2 * call.chunks) if stage else None
        request, job = _Request(call, mesh, groups, link), call.jobs[groups.job_index]
        try:
            if isinstance(job, Loop):
                result = self._loop(request, job, fetch, send_step)
            else:
                result = self._forward(request, job, fetch)
        except BaseException as error:
            # The workers that share a layer must have the same entries in their run caches.
            self._run_cache.clear()
            if link and isinstance(error, Stop):
                link.finish()
            raise
        if link:
            link.finish()
        return result if groups.is_leader else None

    def _before_block(self, request: _Request, activity: str, is_own: bool) -> bool:
        # Groups of rows need nothing from each other until the end. But a cancel lets the slowest rank catch up with
        # the fastest, so none may get far ahead. The step takes as long as the slowest group anyway.
        if is_own:
            request.groups.across_rows.barrier(self._kernels.device)
        if not (stage := self._stage):
            return self._checkpoint(activity, slice(None))
        size = request.mesh.world.size // stage.count
        return self._checkpoint(activity, slice(stage.number * size, (stage.number + 1) * size))

    def _fetched(self, inputs: Any, fetch: Fetch) -> dict[str, Any]:
        def fetched(value: Any, device: torch.device) -> Any:
            return map_leaves(lambda leaf: fetch(leaf, device), value)

        on_host, device = self.family.on_host, self._kernels.device
        return {name: fetched(value, _CPU if name in on_host else device) for name, value in inputs.items()}

    def _pack(self, inputs: Mapping[str, Any]) -> EditedInputs:
        return pack(self.family, self._module, **inputs)

    def _state(self, call: Execute, job: int) -> ConditioningState | None:
        if not call.states:
            return None
        name, epoch = call.states[job]
        if name not in self._states or self._states[name].epoch != epoch:
            self._states[name] = ConditioningState(epoch)
        return self._states[name]

    def _forward(self, request: _Request, job: Inputs, fetch: Fetch) -> Any:
        call, packed, key = request.call, self._pack(self._fetched(job, fetch)), conditioning_key(job)
        state = self._state(call, request.groups.job_index)
        chunks = [None] if call.exact else range(call.chunks)
        following = [state.shapes[chunk] if state else None for chunk in range(1, len(chunks))]
        pairs = zip_longest(chunks, following)
        passes = [self._pass(request, packed, key, chunk, state, after) for chunk, after in pairs]
        whole: list[Any] = [None] * len(packed.outputs)
        for layout, outputs in filter(None, passes):
            whole = [layout.join(*each) for each in zip(outputs(), packed.outputs, whole, strict=True)]
        return packed.unpack(*whole) if request.groups.is_leader else None

    def _loop(self, request: _Request, loop: Loop, fetch: Fetch, send_step: Callable[[Stepped], None]) -> Any:
        keys, states = [conditioning_key(each.inputs) for each in loop.calls], [ConditioningState() for _ in loop.calls]

        def one_pass(packed: Any, chunk: int | None, number: int, is_last_step: bool) -> PendingOutputs | None:
            chunks, following = request.call.chunks, None
            if chunk is not None and chunks > 1:
                next_chunk, next_number = divmod(chunk * len(states) + number + 1, len(states))
                if next_chunk < chunks or not is_last_step:
                    following = states[next_number].shapes[next_chunk % chunks]
            return self._pass(request, packed, keys[number], chunk, states[number], following)

        def fetched(each: LoopForward) -> LoopForward:
            # Each step's timestep goes where the family wants it.
            timesteps = self._fetched({"timestep": each.timesteps}, fetch)["timestep"]
            return LoopForward(self._fetched(each.inputs, fetch), timesteps, each.weights)

        on_step = send_step if request.groups.is_leader and request.groups.job_index == 0 else lambda step: None
        loop = replace(loop, start=fetch(loop.start, self._kernels.device), calls=list(map(fetched, loop.calls)))
        return run_loop(loop, request.call.chunks, request.call.exact, self._pack, one_pass, on_step)

    def _prepare(self, request: _Request, batch: int, lengths: dict[str, int], chunk: int | None) -> _Prepared:
        call, split = request.call, self.family.split
        layout = Layout(request.groups, batch, lengths, split, call.chunks, chunk, call.speeds)
        attention, kernels = SequenceParallelAttention(layout, WireFormat(call.in_8_bits), call.split.exchange), {}
        for streams in set(self.family.attention.values()):
            # A lossy kernel gains nothing over the few keys of a prompt, and Sage has given NaN there.
            is_exact = call.kernel in LOSSY_KERNELS and streams.keys[0] not in split
            kernels[streams] = self._kernels.preferring("auto" if is_exact else call.kernel, attention.size_of(streams))
        return _Prepared(layout, attention, kernels)

    def _pass(
        self,
        request: _Request,
        packed: EditedInputs,
        key: str,
        chunk: int | None,
        state: ConditioningState | None,
        following: PassShapes | None,
    ) -> PendingOutputs | None:
        """Take one chunk, or all the tokens, through this stage. Only the first stage gets the outputs."""
        call, link = request.call, request.stage_link
        batch, lengths = batch_size(packed.inputs), stream_lengths(packed.inputs)
        shape = call.split, *call.speeds, call.chunks, call.kernel, call.in_8_bits, packed.nag, batch, *lengths.items()
        if (shape, chunk) not in self._prepared:
            self._prepared[shape, chunk] = self._prepare(request, batch, lengths, chunk)
        prepared = self._prepared[shape, chunk]
        prepared.attention.begin(state.stale if state and link else None, key)
        if link:
            link.begin(state.shapes[chunk] if state and chunk is not None else None, following)
        layout = prepared.layout
        self._hooks.context = context = ForwardContext(
            **vars(prepared),
            approximations=call.approximations[request.groups.job_index] if call.approximations else Approximations(),
            state=state or ConditioningState(),
            checkpoint=functools.partial(self._before_block, request),
            run_block=self._block_runner.choose(call.compile, self._intercept, request.mesh, layout, shape),
            stage_link=link,
            stream=packed.outputs[0],
            skipped=packed.skipped,
            residuals={name: layout.cut(each) for name, each in packed.residuals.items()},
            nag=packed.nag,
            fetches_cached_blocks=call.split.jobs > 1,
            is_traced=call.is_traced,
        )
        # A CUDA graph would go on reading the first prompt's cached values.
        budget = 0 if call.compile == "cudagraphs" else call.run_cache_bytes
        rows = call.split.jobs, call.split.rows, call.split.workers, batch
        self._run_cache.begin((key, rows, packed.nag, *lengths.items()), shape, chunk, budget)
        for fused in self._fused:
            fused.sends_early, fused.is_cut = request.groups.sequence_size > 1, call.split.exchange in FROM_HIDDEN_STATE
        with self._intercept:
            outputs = self._module(**{name: layout.cut(value) for name, value in packed.inputs.items()})
        self._hooks.running = None
        if context.measured:
            self.measured = torch.stack([sums for _, sums in sorted(context.measured.items())])
        if link is None:
            return layout, lambda: outputs
        if link.stage.is_last:
            link.send(outputs)
        return (layout, link.expect(outputs)) if link.stage.number == 0 else None
