"""A linear layer of the file, in any format and with any patches, which replaces diffusers' `nn.Linear`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..header import FP8, Weight
from ..keymap import Rows
from ..patches import Patch, apply, merge_of, summing_dtype
from ..quantisation import QuantMethod
from ..tensor_shard import alignment, rows_of
from .low_rank import StackedLoras
from .merged import MergedWeight
from .sources import TensorSource, converted, from_host, resolved, verbatim


class StoredLinear(nn.Module):
    """It does not own its matrix and scales. Its `FetchUnit` puts them in `tensors` while they are on the device."""

    bias: Tensor | None

    def __init__(
        self,
        name: str,
        stored: Weight,
        through: torch.dtype,
        kept: torch.dtype,
        compute: torch.dtype,
        quant: QuantMethod | None,
        storage: torch.dtype,
    ) -> None:
        """The matrix is rounded to `through` and held as `kept`. `storage` is ComfyUI's dtype for it if unquantised."""
        super().__init__()
        self.name, self.stored, self.quant = name, stored, quant
        # GGUF's loader does not merge, and a plain fp8 file that ComfyUI widens has nothing to round to.
        self._stock_rounds = stored.format != "gguf" if stored.format else storage in FP8
        self.out_features, self.in_features = stored.shape
        # The width of its output on this worker.
        self.width = self.out_features
        self._through, self._kept = through, kept
        # Some of diffusers' models cast an input to the dtype of a layer's weight.
        self.weight = nn.Parameter(torch.empty(0, dtype=compute), requires_grad=False)
        self.register_parameter("bias", None)
        self.patches: Sequence[Patch] = ()
        self._may_stay_apart = True
        # Those of `patches` that are applied at each call, and not merged into the matrix.
        self.live: Sequence[Patch] = ()
        self._loras: StackedLoras | None = None
        self.merged: MergedWeight | None = None
        self.tensors: dict[Any, Any] = {}
        self.patch_tensors: Mapping[Any, Tensor] = {}

    def set_patches(self, patches: Sequence[Patch]) -> None:
        self.patches, merge = patches, merge_of(patches)
        # Patches that are kept apart cost less to fetch, but are never rounded.
        is_coarse = merge is not None and merge.is_coarser_than(self.weight.dtype) and self.stored.format != "gguf"
        self._may_stay_apart = not is_coarse and not (merge and self._stock_rounds)
        self.in_features = max([self.stored.shape[1], *(patch.grows_to[1] for patch in patches if patch.grows_to)])

    def items(self, held: Mapping[str, Tensor], streamed: bool) -> dict[Any, TensorSource]:
        """The sources of its matrix and scales. This also decides which patches are `live`."""
        stays_apart, self.merged = streamed and self._may_stay_apart, None
        can_merge = not (stays_apart or any(patch.grows_to for patch in self.patches))
        if can_merge and merge_of(self.patches) and self._stock_rounds:
            self.live, self.merged = (), MergedWeight(self.stored, self._kept, self.patches, held)
            return {(self.name, role): item for role, item in self.merged.items().items()}
        merges = can_merge and not self.quant
        self.live = () if merges else self.patches
        data = converted(self.stored.data, self._through, self._kept, self.patches if merges else (), held)
        scales = {role: verbatim(scale) for role, scale in self.stored.scales.items()}
        return {(self.name, role): item for role, item in ({"data": data} | scales).items()}

    def patch_items(self, held: Mapping[str, Tensor], streamed: bool) -> dict[Any, TensorSource]:
        """The sources of the tensors that its live patches need. Call this after `items`."""
        self._loras = None
        if not all(patch.is_low_rank and self._may_stay_apart for patch in self.live):
            return {each.slot: from_host(held[each.slot]) for patch in self.live for each in patch.tensors.values()}
        if own := self._low_rank(resolved(self.live, held)):
            self._loras = StackedLoras(self.name, own, self.weight.dtype, tuple(self.live), streamed)
            return self._loras.items
        # They may all be on other workers' rows.
        self.live = ()
        return {}

    def __call__(self, x: Tensor) -> Tensor:
        """Skips the slow `nn.Module.__call__` unless there are hooks, which only a layer fetched by itself has."""
        return super().__call__(x) if self._forward_pre_hooks else self.forward(x)

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, self._parameters["bias"])

    def is_plain_for(self, x: Tensor) -> bool:
        """Whether the product needs no unpacking, patch or cast, so that `some_rows` costs nothing extra."""
        return not (self.quant or self.live) and self._kept == x.dtype

    def some_rows(self, x: Tensor, rows: tuple[int, int]) -> Tensor:
        """The product with `rows` (first, count) only. The views are cached in `tensors`, and dropped with it."""
        if rows not in self.tensors:
            bias = None if self.bias is None else self.bias.narrow(0, *rows).to(x.dtype)
            self.tensors[rows] = self.tensors["data"].narrow(0, *rows), bias
        return F.linear(x, *self.tensors[rows])

    def cut_to(self, rows: range, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """The layer with only these rows, in any format. It is valid while the weights stay where they are."""
        stored, loras, kept = (
            self.merged.layout if self.merged else self.stored,
            self._loras,
            slice(rows.start, rows.stop),
        )
        if (self.live and not loras) or any(edge % alignment(stored, 0) for edge in (rows.start, rows.stop)):
            return lambda x: self.forward(x)[..., kept]
        tensors = rows_of(self.tensors, stored, rows) if self.quant else {"data": self.tensors["data"][kept]}
        quant, bias = self.quant and self.quant.with_rows(len(rows)), self.bias
        bias = None if bias is None else bias[kept].to(dtype)
        if quant and quant.is_fast:
            multiply = functools.partial(quant.multiply, tensors=tensors, bias=bias)
        else:
            matrix = quant.unpack(tensors, dtype) if quant else tensors["data"].to(dtype)
            multiply = functools.partial(F.linear, weight=matrix, bias=bias)

        def product(x: Tensor) -> Tensor:
            if "pre_quant_scale" in tensors:
                x = x * tensors["pre_quant_scale"].to(x.dtype)
            return loras.add_to_output(multiply(x), x, self.patch_tensors, rows) if loras else multiply(x)

        return product

    def _patched(self, matrix: Tensor, patches: Sequence[Patch]) -> Tensor:
        return functools.reduce(apply, patches, matrix)

    def _low_rank(self, patches: Sequence[Patch]) -> Sequence[Patch]:
        return patches

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if "pre_quant_scale" in self.tensors:
            x = x * self.tensors["pre_quant_scale"].to(x.dtype)
        if bias is not None and bias.dtype != x.dtype:
            bias = bias.to(x.dtype)
        loras, quant = self._loras, self.quant
        if self.live and not loras:
            patches = resolved(self.live, self.patch_tensors)
            matrix = self._patched(self._matrix(summing_dtype(patches), copy=True).contiguous(), patches)
            merge = None if self._may_stay_apart else merge_of(patches)
            return F.linear(x, (matrix.to(merge.result) if merge else matrix).to(x.dtype), bias)
        if quant and quant.is_fast:
            out = quant.multiply(x, self.tensors, bias)
        else:
            matrix = self._matrix(x.dtype)
            # A matrix that was unpacked for this call can take the LoRAs, which for many tokens is the cheaper way.
            if loras and quant and x.numel() // x.shape[-1] * sum(matrix.shape) > matrix.numel():
                return F.linear(x, loras.add_to_matrix(matrix, self.patch_tensors), bias)
            out = F.linear(x, matrix, bias)
        return loras.add_to_output(out, x, self.patch_tensors) if loras else out

    def _matrix(self, dtype: torch.dtype, copy: bool = False) -> Tensor:
        if self.quant:
            return self.quant.unpack(self.tensors, dtype)
        return self.tensors["data"].to(dtype, copy=copy) if copy or dtype != self._kept else self.tensors["data"]


class FusedLinear:
    """A layer that diffusers calls as several, such as q, k and v. It is unpacked once for each input."""

    def __init__(self, layer: nn.Module, parts: int) -> None:
        self.layer, self._parts = layer, parts
        # Whether to compute the parts one by one, so that each is sent to other workers while the next is computed.
        self.sends_early = False
        # Whether some parts are called through `cut_to`, so that the others must not compute those too.
        self.is_cut = False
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


class LinearSlice(nn.Module):
    """Some rows of a fused layer."""

    def __init__(self, fused: FusedLinear, rows: Sequence[Rows], is_in_block: bool) -> None:
        """Outside a block, only a call of the whole layer fetches its weights."""
        super().__init__()
        self.fused, self.weight, self._is_in_block = fused, fused.layer.weight, is_in_block
        self._rows = [(each.start, each.stop - each.start) for each in rows]
        self.out_features = sum(count for _, count in self._rows)
        # The compiler wraps `fused.layer`.
        self._cut_layer: Any = fused.layer.cut_to

    def cut_to(self, rows: range, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """As `StoredLinear.cut_to`."""
        cuts, at = [], 0
        for first, count in self._rows:
            if inside := range(first + max(rows.start - at, 0), first + min(rows.stop - at, count)):
                cuts.append(self._cut_layer(inside, dtype))
            at += count
        return cuts[0] if len(cuts) == 1 else lambda x: torch.cat([each(x) for each in cuts], dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        layer = self.fused.layer
        if self.fused.is_cut and self._is_in_block:
            return self.cut_to(range(self.out_features), x.dtype)(x)
        if type(layer) is StoredLinear and self.fused.sends_early and self._is_in_block and layer.is_plain_for(x):
            pieces = [layer.some_rows(x, rows) for rows in self._rows]
        else:
            out = self.fused(x)
            pieces = [out.narrow(-1, *rows) for rows in self._rows]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=-1)

    # `nn.Module.__call__` would only look for hooks, and this module has none.
    __call__ = forward


def fused_in(module: nn.Module) -> set[FusedLinear]:
    return {each.fused for each in module.modules() if isinstance(each, LinearSlice)}
