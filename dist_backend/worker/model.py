"""A loaded model, and running one call of it together with the other workers."""

import functools
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from ..attention.choice import LOSSY, Kernels
from ..attention.intercept import Intercept
from ..errors import InputError, name_some
from ..families.record import Attention, Family
from ..parallel import sequence
from ..parallel.group import Group
from ..parallel.layout import Layout, batch_size, stream_lengths
from ..parallel.mesh import Mesh
from ..protocol.messages import Call
from ..storage.layer import Part
from ..storage.residence import Residence
from ..weights.keymap import rename
from ..weights.patches import Patch


class _Whereabouts:
    """Follows the forward through the family's attention modules.

    An attention call that is missed, or made somewhere undeclared, would silently see only this worker's
    tokens. Either is an error here.
    """

    def __init__(self, family: Family, module: nn.Module) -> None:
        self._family = family
        self.reset()
        for pattern, site in family.attention.items():
            for name, child in module.named_modules():
                if name.count(".") == pattern.count(".") and fnmatchcase(name, pattern):
                    child.register_forward_pre_hook(functools.partial(self._enter, site))
                    child.register_forward_hook(functools.partial(self._leave, name))

    def reset(self) -> None:
        self._site: Attention | None = None
        self._called = False

    def site(self) -> Attention:
        if self._site is None:
            raise RuntimeError(f"{self._family.name} attends in a module that its record does not list.")
        self._called = True
        return self._site

    def _enter(self, site: Attention, *unused: Any) -> None:
        self._site, self._called = site, False

    def _leave(self, name: str, *unused: Any) -> None:
        if not self._called:
            raise RuntimeError(f"{name} attended without scaled_dot_product_attention, so it cannot be split.")
        self._site = None


class LoadedModel:
    def __init__(
        self,
        family: Family,
        module: nn.Module,
        residence: Residence,
        kernels: Kernels,
        checkpoint: Callable[[str], None],
    ) -> None:
        self.family, self._module, self.residence, self._kernels = family, module, residence, kernels
        self._checkpoint = checkpoint
        self._rows: Group | None = None
        self._fused = {each.fused for each in module.modules() if isinstance(each, Part)}
        self._whereabouts = _Whereabouts(family, module)
        blocks = [block for stack in family.stacks for block in module.get_submodule(stack).children()]
        for number, block in enumerate(blocks, 1):
            block.register_forward_pre_hook(
                functools.partial(self._before_block, f"in block {number} of {len(blocks)}"), prepend=True
            )

    def _before_block(self, place: str, *unused: Any) -> None:
        # CFG groups need nothing from each other until the end. But a cancel lets the slowest rank catch up with
        # the fastest, so none may get far ahead. The step takes as long as the slowest group anyway.
        if self._rows is not None:
            self._rows.meet(self._kernels.device)
        self._checkpoint(place)

    def set_patches(self, patches: dict[str, list[dict[str, Any]]], slots: list[str]) -> None:
        # ComfyUI's name for a weight may not be the file's, but both lead to the same parameter.
        keys = self.family.keys
        in_file = {rename(name, keys): name for name in (*self.residence.layers, *self.residence.small)}
        if unknown := [name for name in patches if rename(name, keys) not in in_file]:
            raise InputError(f"A LoRA patches {name_some(unknown)}, which this {self.family.name} model lacks.")
        named = {in_file[rename(name, keys)]: [Patch(**each) for each in listed] for name, listed in patches.items()}
        self.residence.set_patches(named, slots)

    def count_tokens(self, inputs: dict[str, Any]) -> int:
        packed = self.family.pack(self._module, **inputs)
        return batch_size(packed.inputs) * sum(stream_lengths(packed.inputs).values())

    def settle(self) -> None:
        """Let go of whatever a cancelled or failed call left behind."""
        self.residence.settle()
        for fused in self._fused:
            fused.forget()

    def run(self, call: Call, inputs: dict[str, Any], mesh: Mesh) -> Any:
        """The result on rank 0, and None elsewhere."""
        self.settle()
        exact = self._kernels.preferring("auto" if call.kernel in LOSSY else call.kernel)
        if call.entry in self.family.entry_points:
            with Intercept(lambda q, k, v, bias: exact(q, k, v, bias)[0]):
                result = getattr(self._module, call.entry)(**inputs)
            return result if mesh.world.rank == 0 else None
        if call.entry != "forward":
            raise InputError(f"{self.family.name} has no entry point {call.entry!r}. Call forward.")

        packed = self.family.pack(self._module, **inputs)
        batch, lengths = batch_size(packed.inputs), stream_lengths(packed.inputs)
        layout = Layout(mesh.for_call(batch, call.cfg, call.ring, call.ulysses), batch, lengths, self.family.split)
        wanted = self._kernels.preferring(call.kernel)

        def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
            site = self._whereabouts.site()
            # A lossy kernel gains nothing over the few keys of a prompt, and Sage has given NaN there.
            kernel = wanted if site.keys[0] in self.family.split else exact
            return sequence.attend(layout, site, kernel, q, k, v, bias)

        self._whereabouts.reset()
        self._rows = layout.axes.rows
        local = {name: layout.cut(value) for name, value in packed.inputs.items()}
        with Intercept(attend):
            outputs = self._module(**local)
        whole = [layout.join(output, stream) for output, stream in zip(outputs, packed.outputs, strict=True)]
        return packed.unpack(*whole) if mesh.world.rank == 0 else None
