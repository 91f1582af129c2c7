"""LoRAs and their relatives as plain data, and the arithmetic by which each changes a weight.

A patch is stated on a weight as the file has it, fused or not, which is how ComfyUI states it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..protocol.codec import Struct

_Factor = TypeVar("_Factor")
# The kinds that multiply the weight itself. They are worked out in fp32, whatever the `Merge`.
_IN_FP32 = ("glora", "oft", "boft")


class Merge(Struct):
    """How ComfyUI adds patches to one weight. The last bit of a sum can decide which way it is rounded."""

    # The dtypes of a patch's factors and their product, of the sum, and of the result if it is not quantised.
    product: torch.dtype
    total: torch.dtype
    result: torch.dtype
    # For rounding at random, to fp8 or to a quantised format.
    seed: int

    def is_coarser_than(self, compute: torch.dtype) -> bool:
        """Whether it rounds more than computing with the weight does anyway."""
        return min(self.total.itemsize, self.result.itemsize) < compute.itemsize


class Patch(Struct, Generic[_Factor]):
    # "set", or a key of `_CHANGES`.
    kind: str
    # Tensors by role. In a message, and on a worker until they are used, each is a `TensorRef`.
    tensors: Mapping[str, _Factor]
    strength: float = 1.0
    # alpha / rank for the low-rank kinds. For OFT and BOFT, the bound on the rotation's norm, or 0 for none.
    scale: float = 1.0
    # The first row and the number of rows, if only some are patched.
    rows: Sequence[int] | None = None
    # The change has its two halves of rows in the other order.
    swapped: bool = False
    # The weight is first padded with zeros to this shape.
    grows_to: Sequence[int] | None = None
    # The same for all of a weight's patches. With none they are added in fp32, or kept apart if it is quantised.
    merge: Merge | None = None

    def with_tensors(self, find: Callable[[Any], Any]) -> "Patch":
        return replace(self, tensors={role: find(tensor) for role, tensor in self.tensors.items()})

    @property
    def is_low_rank(self) -> bool:
        """Whether the patch only adds `up @ down`."""
        return self.kind == "lora" and set(self.tensors) == {"up", "down"} and not self.swapped and not self.grows_to

    @property
    def is_rowwise(self) -> bool:
        """Whether each row can be patched without the other rows."""
        return self.is_low_rank or (self.kind in ("diff", "set") and not self.swapped and not self.grows_to)

    @property
    def has_comfyuis_bits(self) -> bool:
        """Whether `apply` takes ComfyUI's very steps for it. For other kinds the two sums differ in their last bits."""
        has_core = any(role == "mid" or role.startswith("core") for role in self.tensors)
        return self.kind not in _IN_FP32 and not has_core and not self.grows_to

    @property
    def reads_weight(self) -> bool:
        """Whether the change to one value depends on the weight's other values."""
        return "magnitude" in self.tensors or self.kind in _IN_FP32

    def within(self: "Patch[Tensor]", rows: range) -> "Patch | None":
        """A rowwise patch as it applies to a tensor of only these rows."""
        role = "up" if self.kind == "lora" else "value"
        first, count = self.rows or (0, len(self.tensors[role]))
        start, stop = max(first, rows.start), min(first + count, rows.stop)
        if start >= stop:
            return None
        tensors = {**self.tensors, role: self.tensors[role][start - first : stop - first]}
        return replace(self, tensors=tensors, rows=(start - rows.start, stop - start))


# A weight's name in ComfyUI's model -> its patches, in order.
Patches = Mapping[str, Sequence[Patch]]


def merge_of(patches: Sequence[Patch]) -> Merge | None:
    return patches[0].merge if patches else None


def summing_dtype(patches: Sequence[Patch]) -> torch.dtype:
    return merge.total if (merge := merge_of(patches)) else torch.float32


def apply(weight: Tensor, patch: Patch) -> Tensor:
    """Change the contiguous `weight`, which is in the `summing_dtype`. That is done in place, unless it grows."""
    if patch.grows_to:
        sides = zip(reversed(weight.shape), reversed(patch.grows_to), strict=True)
        weight = F.pad(weight, [amount for old, new in sides for amount in (0, new - old)])
    part = weight.narrow(0, *patch.rows) if patch.rows else weight
    if patch.kind in ("diff", "set"):
        dtype = weight.dtype
    else:
        dtype = patch.merge.product if patch.merge and patch.kind not in _IN_FP32 else torch.float32
    t = {role: _uploaded(tensor, weight.device).to(dtype) for role, tensor in patch.tensors.items()}
    if patch.kind == "set":
        part.copy_(t["value"])
        return weight
    change = _CHANGES[patch.kind](t, part.float() if patch.kind in _IN_FP32 else part, patch).reshape(part.shape)
    if patch.swapped:
        change = change.roll(len(change) // 2, dims=0)
    if "magnitude" not in t:
        part += (patch.strength * (1 if patch.kind in ("oft", "boft") else patch.scale) * change).to(part.dtype)
        return weight
    renormed = _renormed(part, part + (patch.scale * change).to(part.dtype), t["magnitude"])
    part.copy_(renormed if patch.strength == 1 else part + patch.strength * (renormed - part))
    return weight


def _uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """An offloaded layer is patched at every step, and the host must not wait for that."""
    return (tensor.pin_memory() if tensor.is_cpu and device.type == "cuda" else tensor).to(device, non_blocking=True)


def misfit(shape: Sequence[int], patch: Patch) -> str | None:
    """Why the patch cannot be applied to a weight of this shape, or None."""
    if patch.grows_to:
        if len(shape) != len(patch.grows_to) or any(new < old for old, new in zip(shape, patch.grows_to, strict=True)):
            return f"a weight of shape {list(shape)} cannot grow to {list(patch.grows_to)}"
        shape = patch.grows_to
    part = (patch.rows[1] if patch.rows else shape[0], *shape[1:])
    # Meta tensors are slow, so the common kinds are checked by hand.
    if patch.is_low_rank and all(tensor.ndim > 1 for tensor in patch.tensors.values()):
        up, down = ((len(patch.tensors[role]), math.prod(patch.tensors[role].shape[1:])) for role in ("up", "down"))
        fits = (up[0], up[1], down[1]) == (part[0], down[0], math.prod(part[1:]))
        return None if fits else f"factors of {list(up)} and {list(down)} do not make shape {list(part)}"
    if patch.kind in ("diff", "set"):
        found = tuple(patch.tensors["value"].shape)
        return None if found == part else f"shape {list(found)} is not {list(part)}"
    try:
        apply(torch.empty(tuple(shape), device="meta"), patch)
    except (RuntimeError, ValueError, LookupError) as error:
        return str(error).partition("\n")[0]
    return None


def _renormed(before: Tensor, after: Tensor, magnitude: Tensor) -> Tensor:
    """DoRA. By row, ComfyUI divides by the norms before the change; by column, by the norms after it."""
    by_row = len(magnitude) == len(before)
    others = [dim for dim in range(before.ndim) if dim != (0 if by_row else 1)]
    norms = torch.linalg.vector_norm(before if by_row else after, dim=others, keepdim=True)
    return after.mul_((magnitude / (norms + torch.finfo(before.dtype).eps)).to(before.dtype))


def _product(t: Mapping[str, Tensor], suffix: str = "") -> Tensor:
    """A factor that is given whole, as two matrices, or as a Tucker core between two."""
    if f"whole{suffix}" in t:
        return t[f"whole{suffix}"]
    up, down = t[f"up{suffix}"].flatten(1), t[f"down{suffix}"].flatten(1)
    if f"core{suffix}" in t:
        return torch.einsum("ab...,ao,bi->oi...", t[f"core{suffix}"], up, down)
    return up @ down


def _lora(t: Mapping[str, Tensor], weight: Tensor, patch: Patch) -> Tensor:
    if "mid" in t:
        return torch.einsum("oa,ab...,bi->oi...", t["up"].flatten(1), t["mid"], t["down"].flatten(1))
    return _product(t)


def _lokr(t: Mapping[str, Tensor], weight: Tensor, patch: Patch) -> Tensor:
    return torch.einsum("ab,cd...->acbd...", _product(t, "1"), _product(t, "2"))


def _glora(t: Mapping[str, Tensor], weight: Tensor, patch: Patch) -> Tensor:
    """`weight @ A + B`, with both A and B of low rank."""
    through = torch.einsum("oi...,ir,rj->oj...", weight, t["up1"].flatten(1), t["down1"].flatten(1))
    return through + _product(t, "2").view(weight.shape)


def _rotations(blocks: Tensor, bound: float) -> Tensor:
    """The Cayley transform of each block's skew-symmetric part."""
    skew, eye = blocks - blocks.mT, torch.eye(blocks.shape[-1], device=blocks.device)
    if bound > 0:
        skew = skew * (bound / (skew.norm() + 1e-8)).clamp(max=1)
    return (eye + skew) @ torch.linalg.inv(eye - skew)


def _oft(t: Mapping[str, Tensor], weight: Tensor, patch: Patch) -> Tensor:
    rotations = _rotations(t["blocks"], patch.scale)
    groups = weight.reshape(*rotations.shape[:2], -1)
    return patch.strength * (rotations.mT @ groups - groups)


def _boft(t: Mapping[str, Tensor], weight: Tensor, patch: Patch) -> Tensor:
    """Each stage rotates groups of rows, taken in a butterfly order whose reach doubles from stage to stage."""
    rotations, rotated = _rotations(t["blocks"], patch.scale), weight.flatten(1).clone()
    size = rotations.shape[-1]
    rotations = torch.lerp(torch.eye(size, device=weight.device).expand_as(rotations), rotations, patch.strength)
    for stage, rotation in enumerate(rotations):
        order = torch.arange(len(weight), device=weight.device).view(-1, 2, 2**stage * (size // 2)).mT.flatten()
        rotated[order] = (rotation @ rotated[order].unflatten(0, (-1, size))).flatten(0, 1)
    return rotated.view(weight.shape) * t.get("rescale", 1) - weight


_CHANGES: dict[str, Callable[[Mapping[str, Tensor], Tensor, Patch], Tensor]] = {
    "diff": lambda t, weight, patch: t["value"],
    "lora": _lora,
    # Its product has the weight's size in another shape, as when it was saved transposed.
    "reshaped": _lora,
    "loha": lambda t, weight, patch: _product(t, "1") * _product(t, "2"),
    "lokr": _lokr,
    "glora": _glora,
    "oft": _oft,
    "boft": _boft,
}
