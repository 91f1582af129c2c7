"""A loaded model, and running one request of it together with the other workers."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from ..accel.once import Once, conditions
from ..attention.choice import Kernels
from ..attention.intercept import Intercept
from ..attention.kernels import Kernel
from ..config import LOSSY_KERNELS
from ..cost import Split
from ..errors import InputError, name_some
from ..families.record import Attention
from ..parallel.layout import Layout, batch_size, stream_lengths
from ..parallel.mesh import Axes, Mesh
from ..parallel.pipeline import Relay, Stage
from ..parallel.sequence import SplitAttention
from ..parallel.wire import Wire
from ..protocol.messages import Call, Stepped
from ..protocol.values import map_leaves
from ..shortcuts import Shortcuts
from ..storage.layer import fused_in
from ..weights.keymap import rename
from ..weights.patches import Patch
from ..weights.rounding import seed_of
from .assembly import Assembled
from .attending import Attending, Memory
from .blocks import Blocks, Passage, Skipping
from .computing import Computing
from .course import Arrival, run_course
from .progress import Stop
from .steering import Steered, pack
from .whereabouts import Whereabouts

if TYPE_CHECKING:
    from ..accel.compiler import Compiler

# (place, the ranks that compute with this one) -> whether the result is still wanted.
Checkpoint = Callable[[str, slice], bool]
# (a value of a job, a device) -> that value, with a tensor or a held one brought to the device.
Fetch = Callable[[Any, torch.device], Any]
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Arrangement:
    """What all the passes of a run that have the same sizes and split have in common."""

    layout: Layout
    across: SplitAttention
    kernels: Mapping[Attention, Kernel]


@dataclass(frozen=True)
class _Request:
    """This worker's part in one call."""

    call: Call
    mesh: Mesh
    axes: Axes
    passage: Passage
    shortcuts: Shortcuts


class LoadedModel:
    def __init__(
        self,
        parts: Assembled,
        kernels: Kernels,
        checkpoint: Checkpoint,
        compiler: Callable[[], "Compiler"],
        tensor: int = 1,
        stage: Stage | None = None,
    ) -> None:
        self.family, self.residence = parts.family, parts.residence
        self._module, self._names, self._stage = parts.module, parts.names, stage
        self._kernels, self._checkpoint, self.tensor = kernels, checkpoint, tensor
        self._fused = fused_in(self._module)
        # In this order: each puts modules of its own round those that the ones before look up by name.
        self._once = Once(self.family, self._module)
        self._whereabouts = Whereabouts(self.family, self._module)
        self._blocks = Blocks(parts)
        self._computing = Computing(self.residence, self._whereabouts.sites, kernels.device, compiler)
        self._intercept = Intercept(self._whereabouts.attend)
        self._memories: dict[str, Memory] = {}
        self._arrangements: dict[Hashable, _Arrangement] = {}
        # What the last request measured for a calibration: `[self-attentions, 4]`.
        self.measured: torch.Tensor | None = None

    def set_patches(self, patches: dict[str, list[dict[str, Any]]], slots: list[str], merge: bool) -> None:
        # ComfyUI's name for a weight may not be the file's, but both lead to the same parameter.
        keys = self.family.keys
        in_file = {rename(name, keys): name for name in self._names}
        if unknown := [name for name in patches if rename(name, keys) not in in_file]:
            raise InputError(f"A LoRA patches {name_some(unknown)}, which this {self.family.name} model lacks.")
        named = {in_file[rename(name, keys)]: [Patch(**each) for each in listed] for name, listed in patches.items()}
        seeds = {in_file[rename(name, keys)]: seed_of(name) for name in patches if merge}
        self.residence.set_patches(named, slots, seeds)

    def count(self, inputs: dict[str, Any]) -> tuple[int, dict[str, int]]:
        packed = self._pack(inputs)
        return batch_size(packed.inputs), stream_lengths(packed.inputs)

    def settle(self) -> None:
        """Let go of whatever a cancelled or failed call left behind."""
        self.residence.settle()
        self._blocks.passage, self.measured = Passage(), None
        self._whereabouts.end()
        for each in self._arrangements.values():
            each.across.begin(None)
        for fused in self._fused:
            fused.forget()

    def forget_weights(self) -> None:
        """Drop what would be wrong once they have changed or moved."""
        self._once.clear()
        self._computing.clear()

    def rest(self) -> None:
        self.settle()
        self.forget_weights()
        self._memories.clear()
        self._arrangements.clear()

    @torch.inference_mode()
    def run(self, call: Call, fetch: Fetch, mesh: Mesh, tell: Callable[[Stepped], None]) -> Any:
        """The result on each team's leader, and None elsewhere."""
        self.settle()
        if call.entry in self.family.entry_points:
            self._once.begin(None, None, 0)
            exact = self._kernels.preferring("auto" if call.kernel in LOSSY_KERNELS else call.kernel)
            with Intercept(lambda q, k, v, bias: exact(q, k, v, bias)[0]):
                result = getattr(self._module, call.entry)(**self._fetched(call.jobs[0], fetch))
            return result if mesh.world.rank == 0 else None
        if call.entry not in ("forward", "course"):
            raise InputError(f"{self.family.name} has no entry point {call.entry!r}. Call forward.")
        split = Split(**call.split)
        axes = mesh.arranged(split, self._stage.count if self._stage else 1, self.tensor)
        # Teams take their shortcuts separately.
        mesh.meter.is_comparable = axes is not None and self._stage is None and not (call.shortcuts and split.teams > 1)
        if axes is None:
            return None
        shortcuts = Shortcuts(**call.shortcuts[axes.team_number] if call.shortcuts else {})
        request = _Request(call, mesh, axes, self._passage(call, axes, mesh.world.size), shortcuts)
        job, relay = call.jobs[axes.team_number], request.passage.relay
        try:
            result = (
                self._course(request, job, fetch, tell)
                if call.entry == "course"
                else self._forward(request, job, fetch)
            )
        except BaseException as error:
            # The workers that share a layer must have kept the same things.
            self._once.clear()
            if relay and isinstance(error, Stop):
                relay.finish()
            raise
        if relay:
            relay.finish()
        return result if axes.leads else None

    def _passage(self, call: Call, axes: Axes, workers: int) -> Passage:
        stage, peers = self._stage, slice(None)
        if stage:
            peers = slice(stage.number * workers // stage.count, (stage.number + 1) * workers // stage.count)

        def checkpoint(place: str, is_own: bool) -> bool:
            # Groups of rows need nothing from each other until the end. But a cancel lets the slowest rank catch up
            # with the fastest, so none may get far ahead. The step takes as long as the slowest group anyway.
            if is_own:
                axes.abreast.meet(self._kernels.device)
            return self._checkpoint(place, peers)

        # A course has at most a prompt and a negative prompt in flight for each patch.
        return Passage(checkpoint, Relay(stage, 2 * call.patches) if stage else None, is_traced=call.is_traced)

    def _fetched(self, inputs: dict[str, Any], fetch: Fetch) -> dict[str, Any]:
        def fetched(value: Any, device: torch.device) -> Any:
            return map_leaves(lambda leaf: fetch(leaf, device), value)

        on_host, device = self.family.on_host, self._kernels.device
        return {name: fetched(value, _CPU if name in on_host else device) for name, value in inputs.items()}

    def _pack(self, inputs: dict[str, Any]) -> Steered:
        return pack(self.family, self._module, **inputs)

    def _memory(self, call: Call, team: int) -> Memory | None:
        if not call.memories:
            return None
        name, epoch = call.memories[team]
        if name not in self._memories or self._memories[name].epoch != epoch:
            self._memories[name] = Memory(epoch)
        return self._memories[name]

    def _forward(self, request: _Request, job: dict[str, Any], fetch: Fetch) -> Any:
        call, packed, key = request.call, self._pack(self._fetched(job, fetch)), conditions(job)
        memory = self._memory(call, request.axes.team_number)
        patches = [None] if call.exact else range(call.patches)
        arrivals = [self._pass(request, packed, key, patch, memory) for patch in patches]
        whole: list[Any] = [None] * len(packed.outputs)
        for layout, outputs in filter(None, arrivals):
            whole = [layout.join(*each) for each in zip(outputs(), packed.outputs, whole, strict=True)]
        return packed.unpack(*whole) if request.axes.leads else None

    def _course(self, request: _Request, job: dict[str, Any], fetch: Fetch, tell: Callable[[Stepped], None]) -> Any:
        keys, memories = [conditions(each["inputs"]) for each in job["calls"]], [Memory() for _ in job["calls"]]

        def one_pass(packed: Any, patch: int | None, number: int) -> Arrival | None:
            return self._pass(request, packed, keys[number], patch, memories[number])

        on_step = tell if request.axes.leads and request.axes.team_number == 0 else lambda step: None
        # Each step's timestep goes where the family wants it.
        calls = [
            each
            | {
                "inputs": self._fetched(each["inputs"], fetch),
                "timesteps": self._fetched({"timestep": each["timesteps"]}, fetch)["timestep"],
            }
            for each in job["calls"]
        ]
        here = job | {"start": fetch(job["start"], self._kernels.device), "calls": calls}
        return run_course(here, request.call.patches, request.call.exact, self._pack, one_pass, on_step)

    def _arrange(self, request: _Request, batch: int, lengths: dict[str, int], patch: int | None) -> _Arrangement:
        call, split = request.call, self.family.split
        layout = Layout(request.axes, batch, lengths, split, call.patches, patch, call.speeds)
        across, kernels = SplitAttention(layout, Wire(call.in_8_bits)), {}
        for site in set(self.family.attention.values()):
            # A lossy kernel gains nothing over the few keys of a prompt, and Sage has given NaN there.
            is_exact = call.kernel in LOSSY_KERNELS and site.keys[0] not in split
            kernels[site] = self._kernels.preferring("auto" if is_exact else call.kernel, across.size_of(site))
        return _Arrangement(layout, across, kernels)

    def _pass(
        self, request: _Request, packed: Steered, key: str, patch: int | None, memory: Memory | None
    ) -> Arrival | None:
        """Take one patch, or all the tokens, through this stage. Only the first stage gets the outputs."""
        call, shortcuts, relay = request.call, request.shortcuts, request.passage.relay
        batch, lengths = batch_size(packed.inputs), stream_lengths(packed.inputs)
        settings = *call.split.values(), *call.speeds, call.patches, call.kernel, call.in_8_bits, packed.nag
        arrangement = settings, batch, *lengths.items()
        if (arrangement, patch) not in self._arrangements:
            self._arrangements[arrangement, patch] = self._arrange(request, batch, lengths, patch)
        prepared, stale = self._arrangements[arrangement, patch], memory.stale if memory and relay else None
        if stale:
            stale.rewind()
        prepared.across.begin(stale)
        layout, intercept, skipping = prepared.layout, self._intercept, None
        attending = Attending(layout, prepared.across, prepared.kernels, shortcuts, memory or Memory(), packed.nag)
        if shortcuts.first_block is not None:
            cache, still_fetches = attending.memory.first_block, call.split["teams"] > 1
            skipping = Skipping(cache, shortcuts.first_block, layout, still_fetches)
        compute = self._computing.choose(call.compile, intercept, request.mesh, layout, arrangement)
        residuals = {name: layout.cut(each) for name, each in packed.residuals.items()}
        self._blocks.passage = replace(
            request.passage,
            compute=compute,
            skipping=skipping,
            stream=packed.outputs[0],
            skipped=packed.skipped,
            residuals=residuals,
        )
        # A graph would go on reading the first prompt's.
        self._once.begin((key, arrangement), patch, 0 if call.compile == "cudagraphs" else call.once_bytes)
        self._whereabouts.begin(attending)
        local = {name: layout.cut(value) for name, value in packed.inputs.items()}
        for fused in self._fused:
            fused.sends_early = request.axes.sequence_size > 1
        with intercept:
            outputs = self._module(**local)
        if attending.measured:
            self.measured = torch.stack([sums for _, sums in sorted(attending.measured.items())])
        if relay is None:
            return layout, lambda: outputs
        if relay.stage.is_last:
            relay.send(outputs)
        return (layout, relay.expect(outputs)) if relay.stage.number == 0 else None
