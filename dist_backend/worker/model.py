"""A loaded model, and running one request of it together with the other workers."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..attention.choice import LOSSY, Kernels
from ..attention.intercept import Intercept
from ..cost import Split
from ..errors import InputError, name_some
from ..families.record import Packed
from ..parallel import sequence
from ..parallel.layout import Layout, batch_size, stream_lengths
from ..parallel.mesh import Axes, Mesh
from ..parallel.pipeline import Relay, Stage, StaleKeys
from ..protocol.messages import Call, Stepped
from ..storage.layer import Part
from ..weights.keymap import rename
from ..weights.patches import Patch
from .assembly import Assembled
from .blocks import Blocks
from .course import Arrival, run_course
from .progress import Stop
from .whereabouts import Whereabouts

# (place, the ranks that compute with this one) -> whether the result is still wanted.
Checkpoint = Callable[[str, slice], bool]


class LoadedModel:
    def __init__(
        self, parts: Assembled, kernels: Kernels, checkpoint: Checkpoint, tensor: int = 1, stage: Stage | None = None
    ) -> None:
        self.family, self._module, self.residence, self._names = (
            parts.family,
            parts.module,
            parts.residence,
            parts.names,
        )
        self._kernels, self._checkpoint, self.tensor, self._stage = kernels, checkpoint, tensor, stage
        self._fused = {each.fused for each in self._module.modules() if isinstance(each, Part)}
        self._whereabouts = Whereabouts(self.family, self._module)
        self._blocks = Blocks(parts)
        self._stale: dict[str, StaleKeys] = defaultdict(StaleKeys)

    def set_patches(self, patches: dict[str, list[dict[str, Any]]], slots: list[str]) -> None:
        # ComfyUI's name for a weight may not be the file's, but both lead to the same parameter.
        keys = self.family.keys
        in_file = {rename(name, keys): name for name in self._names}
        if unknown := [name for name in patches if rename(name, keys) not in in_file]:
            raise InputError(f"A LoRA patches {name_some(unknown)}, which this {self.family.name} model lacks.")
        named = {in_file[rename(name, keys)]: [Patch(**each) for each in listed] for name, listed in patches.items()}
        self.residence.set_patches(named, slots)

    def count(self, inputs: dict[str, Any]) -> tuple[int, dict[str, int]]:
        packed = self._pack(inputs)
        return batch_size(packed.inputs), stream_lengths(packed.inputs)

    def settle(self) -> None:
        """Let go of whatever a cancelled or failed call left behind."""
        self.residence.settle()
        self._blocks.relay = None
        for fused in self._fused:
            fused.forget()

    def rest(self) -> None:
        self.settle()
        self._stale.clear()

    def run(self, call: Call, fetch: Callable[[Any], Any], mesh: Mesh, tell: Callable[[Stepped], None]) -> Any:
        """The result on each team's leader, and None elsewhere. `fetch` brings a job to the device."""
        self.settle()
        if call.entry in self.family.entry_points:
            exact = self._kernels.preferring("auto" if call.kernel in LOSSY else call.kernel)
            with Intercept(lambda q, k, v, bias: exact(q, k, v, bias)[0]):
                result = getattr(self._module, call.entry)(**fetch(call.jobs[0]))
            return result if mesh.world.rank == 0 else None
        if call.entry not in ("forward", "course"):
            raise InputError(f"{self.family.name} has no entry point {call.entry!r}. Call forward.")
        axes = mesh.arranged(Split(**call.split), self._stage.count if self._stage else 1, self.tensor)
        mesh.meter.is_comparable = axes is not None and self._stage is None
        if axes is None:
            return None
        job, relay = fetch(call.jobs[axes.team_number]), self._prepare(call, axes, mesh.world.size)
        try:
            result = self._course(call, job, axes, tell) if call.entry == "course" else self._forward(call, job, axes)
        except Stop:
            if relay:
                relay.finish()
            raise
        if relay:
            relay.finish()
        return result if axes.leads else None

    def _prepare(self, call: Call, axes: Axes, workers: int) -> Relay | None:
        stage, peers = self._stage, slice(None)
        if stage:
            peers = slice(stage.number * workers // stage.count, (stage.number + 1) * workers // stage.count)

        def checkpoint(place: str, is_own: bool) -> bool:
            # Groups of rows need nothing from each other until the end. But a cancel lets the slowest rank catch up
            # with the fastest, so none may get far ahead. The step takes as long as the slowest group anyway.
            if is_own:
                axes.abreast.meet(self._kernels.device)
            return self._checkpoint(place, peers)

        self._blocks.checkpoint = checkpoint
        # A course has at most a prompt and a negative prompt in flight for each patch.
        self._blocks.relay = Relay(stage, 2 * call.patches) if stage else None
        return self._blocks.relay

    def _pack(self, inputs: dict[str, Any]) -> Packed:
        return self.family.pack(self._module, **inputs)

    def _forward(self, call: Call, inputs: dict[str, Any], axes: Axes) -> Any:
        packed = self._pack(inputs)
        stale = self._stale[call.memories[axes.team_number]] if call.memories else None
        patches = [None] if call.exact else range(call.patches)
        arrivals = [self._pass(call, axes, packed, patch, stale) for patch in patches]
        whole: list[Any] = [None] * len(packed.outputs)
        for layout, outputs in filter(None, arrivals):
            whole = [layout.join(*each) for each in zip(outputs(), packed.outputs, whole, strict=True)]
        return packed.unpack(*whole) if axes.leads else None

    def _course(self, call: Call, job: dict[str, Any], axes: Axes, tell: Callable[[Stepped], None]) -> Any:
        def one_pass(packed: Packed, patch: int | None, stale: StaleKeys) -> Arrival | None:
            return self._pass(call, axes, packed, patch, stale)

        on_step = tell if axes.leads and axes.team_number == 0 else lambda step: None
        return run_course(job, call.patches, call.exact, self._pack, one_pass, on_step)

    def _pass(
        self, call: Call, axes: Axes, packed: Packed, patch: int | None, stale: StaleKeys | None
    ) -> Arrival | None:
        """Take one patch, or all the tokens, through this stage. Only the first stage gets the outputs."""
        sizes = batch_size(packed.inputs), stream_lengths(packed.inputs)
        layout = Layout(axes, *sizes, self.family.split, call.patches, patch)
        wanted = self._kernels.preferring(call.kernel)
        exact = self._kernels.preferring("auto") if call.kernel in LOSSY else wanted

        def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
            site = self._whereabouts.site()
            # A lossy kernel gains nothing over the few keys of a prompt, and Sage has given NaN there.
            kernel = wanted if site.keys[0] in self.family.split else exact
            return sequence.attend(layout, site, kernel, q, k, v, bias, stale)

        self._whereabouts.reset()
        if stale:
            stale.rewind()
        local = {name: layout.cut(value) for name, value in packed.inputs.items()}
        with Intercept(attend):
            outputs = self._module(**local)
        relay = self._blocks.relay
        if relay is None:
            return layout, lambda: outputs
        if relay.stage.is_last:
            relay.send(outputs)
        return (layout, relay.expect(outputs)) if relay.stage.number == 0 else None
