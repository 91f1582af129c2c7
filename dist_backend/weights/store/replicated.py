"""Biases, norms, tables and convolutions. They are a small part of a model, so every worker has them whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..header import FP8, Weight
from ..patches import Patch, apply, merge_of, summing_dtype
from ..quantisation import QuantMethod
from ..reader import read_tensor
from ..rounding import to_fp8
from .sources import resolved


@dataclass
class ReplicatedWeight:
    owner: nn.Module
    attribute: str
    stored: Weight
    # It is rounded to `through` and held as `kept`, which gives the same values as ComfyUI's cast at each use.
    through: torch.dtype
    kept: torch.dtype
    patches: Sequence[Patch] = ()
    # The patches of the tensor on the device, or None if there is no tensor.
    _written: Sequence[Patch] | None = None

    @property
    def size(self) -> int:
        return torch.Size(self.stored.shape).numel() * self.kept.itemsize

    @property
    def held_bytes(self) -> int:
        return 0 if self._written is None else self.size

    def set_patches(self, patches: Sequence[Patch]) -> None:
        self.patches = patches

    def fill(self, device: torch.device, held: Mapping[str, Tensor]) -> None:
        if self._written == self.patches:
            return
        values = read_tensor(self.stored.data, device)
        if self.stored.format:
            scales = {role: read_tensor(scale, device) for role, scale in self.stored.scales.items()}
            values = QuantMethod(self.stored, values.dtype, (), device).unpack({"data": values} | scales, torch.float32)
        values = values.to(self.through)
        for patch in resolved(self.patches, held):
            values = apply(values.to(summing_dtype(self.patches)).contiguous(), patch)
        if merge := merge_of(self.patches):
            values = to_fp8(values, merge.result, merge.seed) if merge.result in FP8 else values.to(merge.result)
        self._set(values.to(self.kept))
        self._written = self.patches

    def discard(self) -> None:
        self._written = None
        self._set(torch.empty(self.stored.shape, dtype=self.kept, device="meta"))

    def _set(self, tensor: Tensor) -> None:
        is_buffer = self.attribute in self.owner._buffers
        setattr(self.owner, self.attribute, tensor if is_buffer else nn.Parameter(tensor, requires_grad=False))
