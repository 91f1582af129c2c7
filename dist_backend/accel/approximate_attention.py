"""Attention broadcast and fast attention, for any model: they act on the calls of attention inside its blocks."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..attention.kernels import Kernel
from ..planning.approximations import Approximations, AttentionMethod
from ..sharded_tensor.attention import Method
from ..sharded_tensor.blocks import list_of
from ..sharded_tensor.tensor import sharding_of
from .fast_attention import WindowAttention
from .step_cache import AttentionCache

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, Method], Tensor]
_TOKENS = 2


class ApproximateAttention:
    """For one call of the model."""

    def __init__(
        self,
        exact: Attend,
        settings: Approximations,
        outputs: AttentionCache,
        windows: WindowAttention,
        main: Collection[str],
    ) -> None:
        self._exact, self._settings, self._outputs, self._windows, self._main = exact, settings, outputs, windows, main
        self.calls: Counter[str] = Counter()
        # For each self-attention that fast attention could act on, the sums of `WindowAttention.measure`.
        self.layers: list[Any] = []

    def attend(self, block: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, method: Method) -> Tensor:
        settings, is_cross, chosen = self._settings, q.shape[_TOKENS] != k.shape[_TOKENS], AttentionMethod(0)
        self.calls[block] += 1
        keys = sharding_of(k)
        is_ordinary = method.is_plain and mask is None and q.shape[::3] == k.shape[::3] == v.shape[::3]
        if settings.window and is_ordinary and not is_cross and keys and keys.dim == _TOKENS and self._is_main(block):
            layer, methods = len(self.layers), settings.methods or ()
            self.layers.append(torch.zeros(4, device=q.device) if settings.methods is None else None)
            chosen = AttentionMethod(methods[layer] if layer < len(methods) else 0)
            method = method._replace(around=functools.partial(self._with_window, layer, chosen))
        every = (settings.broadcast or (1, 1))[is_cross]
        most_uses = math.inf if AttentionMethod.SHARE in chosen else every
        keep = every > 1 or AttentionMethod.KEEP_OUTPUT in chosen
        name = f"{block} {self.calls[block]} {q.shape}"
        out = self._outputs.get_or_compute(name, most_uses, keep, lambda: self._compute(chosen, q, k, v, mask, method))
        # The block may change it in place.
        return out.clone() if keep else out

    def _is_main(self, block: str) -> bool:
        return list_of(block) in self._main

    def _compute(self, chosen: AttentionMethod, q: Tensor, k: Tensor, v: Tensor, mask: Any, method: Method) -> Tensor:
        half = self._settings.prompt_half
        if half is None or AttentionMethod.CFG not in chosen or len(q) % 2:
            return self._exact(q, k, v, mask, method)
        return self._exact(q.chunk(2)[half], k.chunk(2)[half], v.chunk(2)[half], mask, method).repeat(2, 1, 1, 1)

    def _with_window(self, layer: int, chosen: AttentionMethod, kernel: Kernel, order: Sequence[range]) -> Kernel:
        settings, windows = self._settings, self._windows
        windows.begin(settings.window or 0, settings.prompt_half, order)

        # There is no ring under fast attention, so nothing reads a log-sum-exp.
        def windowed(q: Tensor, k: Tensor, v: Tensor) -> Any:
            if settings.methods is not None:
                return windows.compute(layer, chosen, kernel, q, k, v), None
            out, sums = windows.measure(layer, kernel, q, k, v)
            self.layers[layer] += sums
            return out, None

        return windowed
