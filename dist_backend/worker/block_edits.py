"""Stock nodes' edits inside a model, for any family that declares where: skipped blocks, ControlNets and NAG."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..models.families.record import Family, ModelInputs, Tokens
from ..models.families.tokens import lengthened
from ..parallel.layout import stream_lengths


@dataclass(frozen=True)
class Nag:
    """Normalised attention guidance: the prompt's attention is pushed away from the negative prompt's."""

    scale: float
    alpha: float
    tau: float
    # The batch has `parts` equal parts. `positive` and `negative` are the indices of the two prompts' parts.
    parts: int
    positive: int
    negative: int

    def apply(self, out: Tensor) -> None:
        """In place, on `[batch, tokens, heads, dim]`."""
        positive, negative = (out.unflatten(0, (self.parts, -1))[at] for at in (self.positive, self.negative))
        guided = torch.lerp(negative, positive, self.scale)
        sizes = [each.abs().sum(dim=(2, 3), keepdim=True).clamp_(min=1e-6) for each in (positive, guided)]
        negative.copy_(positive.lerp_(guided * (self.tau * sizes[0] / sizes[1]).clamp_(max=1), self.alpha))


@dataclass(frozen=True)
class EditedInputs(ModelInputs):
    # By the blocks' names. A residual is added to the first output's stream.
    skipped: Sequence[str] = ()
    residuals: Mapping[str, Tokens] = field(default_factory=dict)
    nag: Nag | None = None


def pack(
    family: Family,
    model: nn.Module,
    skipped: Sequence[tuple[str, int]] = (),
    control: Mapping[str, Any] | None = None,
    nag: Mapping[str, Any] | None = None,
    **inputs: Any,
) -> EditedInputs:
    """Pack a call and its edits. `control` has residuals under "tensors", and each block's index into them by kind."""
    packed, residuals = family.pack(model, **inputs), dict[str, Tokens]()
    if control:
        stream = packed.outputs[0]
        length = stream_lengths(packed.inputs)[stream]
        if any(each.ndim != 3 or each.shape[1] > length for each in control["tensors"]):
            raise InputError(f"This ControlNet's output does not fit the tokens. Use one made for {family.name}.")
        tensors = [Tokens(lengthened(each, length), stream) for each in control["tensors"]]
        for kind in family.comfy_stacks.keys() & control.keys():
            found = ((number, at) for number, at in enumerate(control[kind]) if at is not None)
            residuals |= {f"{family.comfy_stacks[kind]}.{number}": tensors[at] for number, at in found}
    # ComfyUI too passes over a kind of block that the model lacks.
    names = [f"{family.comfy_stacks[kind]}.{number}" for kind, number in skipped if kind in family.comfy_stacks]
    return EditedInputs(packed.inputs, packed.outputs, packed.unpack, names, residuals, Nag(**nag) if nag else None)
