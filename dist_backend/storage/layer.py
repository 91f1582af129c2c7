"""A linear layer of the file, in any format and with any patches, in the place of diffusers' `nn.Linear`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..weights.header import Weight
from ..weights.keymap import Rows
from ..weights.packed import Packed
from ..weights.patches import Patch, apply
from .items import Item, converted, resolved, verbatim


class Layer(nn.Module):
    """Its matrix and scales are lent to it, in `tensors`, for as long as it runs."""

    bias: Tensor | None

    def __init__(
        self,
        name: str,
        stored: Weight,
        through: torch.dtype,
        kept: torch.dtype,
        compute: torch.dtype,
        packed: Packed | None,
    ) -> None:
        super().__init__()
        self.name, self.stored, self.packed = name, stored, packed
        self.out_features, self.in_features = stored.shape
        # Of its output on this worker.
        self.width = self.out_features
        self._through, self._kept = through, kept
        # Some of diffusers' models cast an input to the dtype of a layer's weight.
        self.weight = nn.Parameter(torch.empty(0, dtype=compute), requires_grad=False)
        self.register_parameter("bias", None)
        self.patches: Sequence[Patch] = ()
        # Those of `patches` that are applied at each call, and not merged into the matrix.
        self.live: Sequence[Patch] = ()
        self.tensors: dict[str, Tensor] = {}
        self.patch_tensors: Mapping[str, Tensor] = {}

    def set_patches(self, patches: Sequence[Patch]) -> None:
        self.patches = patches
        self.in_features = max([self.stored.shape[1], *(patch.grows_to[1] for patch in patches if patch.grows_to)])

    def items(self, held: Mapping[str, Tensor], streamed: bool) -> dict[Any, Item]:
        """Decides which patches are live. A quantised matrix is never rounded again, so all of its patches are."""
        merges = not (self.packed or streamed or any(patch.grows_to for patch in self.patches))
        self.live = () if merges else self.patches
        data = converted(self.stored.data, self._through, self._kept, self.patches if merges else (), held)
        scales = {role: verbatim(scale) for role, scale in self.stored.scales.items()}
        return {(self.name, role): item for role, item in ({"data": data} | scales).items()}

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, self.bias)

    def is_plain_for(self, x: Tensor) -> bool:
        """Whether its product is one of its matrix as that is kept, so that any rows can be had at no extra cost."""
        return not (self.packed or self.live) and self._kept == x.dtype

    def some_rows(self, x: Tensor, rows: slice) -> Tensor:
        return F.linear(x, self.tensors["data"][rows], None if self.bias is None else self.bias[rows].to(x.dtype))

    def _patched(self, matrix: Tensor, patches: Sequence[Patch]) -> Tensor:
        return functools.reduce(apply, patches, matrix)

    def _low_rank(self, patches: Sequence[Patch]) -> Sequence[Patch]:
        return patches

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if "pre_quant_scale" in self.tensors:
            x = x * self.tensors["pre_quant_scale"].to(x.dtype)
        bias = None if bias is None else bias.to(x.dtype)
        patches = resolved(self.live, self.patch_tensors)
        if not all(patch.is_low_rank for patch in patches):
            matrix = self._patched(self._matrix(torch.float32, copy=True).contiguous(), patches)
            return F.linear(x, matrix.to(x.dtype), bias)
        if self.packed and self.packed.is_fast:
            out = self.packed.multiply(x, self.tensors, bias)
        else:
            out = F.linear(x, self._matrix(x.dtype), bias)
        return _add_low_rank(out, x, self._low_rank(patches)) if patches else out

    def _matrix(self, dtype: torch.dtype, copy: bool = False) -> Tensor:
        return self.packed.unpack(self.tensors, dtype) if self.packed else self.tensors["data"].to(dtype, copy=copy)


def _add_low_rank(out: Tensor, x: Tensor, patches: Sequence[Patch]) -> Tensor:
    inputs, outputs = x.reshape(-1, x.shape[-1]), out.reshape(-1, out.shape[-1])
    for patch in patches:
        up, down = (patch.tensors[role].flatten(1).to(x.dtype) for role in ("up", "down"))
        part = outputs.narrow(1, *patch.rows) if patch.rows else outputs
        part.addmm_(F.linear(inputs, down), up.T, alpha=patch.strength * patch.scale)
    return outputs.view(out.shape)


class Fused:
    """A layer that diffusers calls as several, such as q, k and v. It is unpacked once for each input."""

    def __init__(self, layer: nn.Module, parts: int) -> None:
        self.layer, self._parts = layer, parts
        self._last: tuple[Tensor, Tensor] | None = None
        self._left = 0

    def forget(self) -> None:
        self._last = None

    def __call__(self, x: Tensor) -> Tensor:
        if self._last is None or self._last[0] is not x:
            self._last, self._left = (x, self.layer(x)), self._parts
        out, self._left = self._last[1], self._left - 1
        if not self._left:
            self.forget()
        return out


class Part(nn.Module):
    """Some rows of a fused layer."""

    def __init__(self, fused: Fused, rows: Sequence[Rows], is_in_block: bool) -> None:
        """Outside a block, only a call of the whole layer fetches its weights."""
        super().__init__()
        self.fused, self._rows, self.weight, self._is_in_block = fused, rows, fused.layer.weight, is_in_block

    def forward(self, x: Tensor) -> Tensor:
        layer, spans = self.fused.layer, [slice(rows.start, rows.stop) for rows in self._rows]
        # Apart, the first part can travel while the next is computed.
        if self._is_in_block and type(layer) is Layer and layer.is_plain_for(x):
            pieces = [layer.some_rows(x, span) for span in spans]
        else:
            out = self.fused(x)
            pieces = [out[..., span] for span in spans]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=-1)


def fused_in(module: nn.Module) -> set[Fused]:
    return {each.fused for each in module.modules() if isinstance(each, Part)}
