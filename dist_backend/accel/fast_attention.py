"""DiTFastAttn's window attention with a cached residual, and the errors that a calibration is made of.

These run after Ulysses' all-to-all, so they see every token and some of the heads.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ..attention.kernels import Kernel
from ..planning.approximations import AttentionMethod
from ..utils.shares import scatter, select


def window_attention(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, window: int, order: Sequence[range]) -> Tensor:
    """Each run of `window` queries attends to twice as many keys around it. `order` is from `Layout.in_order`.

    The runs become batch rows, so any kernel serves and none needs a mask.
    """
    batch, tokens, heads, dim = q.shape
    if tokens <= 2 * window or not heads:
        return kernel(q, k, v)[0]
    every = torch.arange(tokens, device=q.device)
    positions, starts = select(every, 0, order), every[::window, None]
    queries = positions[(starts + every[:window]).clamp(max=tokens - 1)]
    keys = positions[(starts - window // 2).clamp(0, tokens - 2 * window) + every[: 2 * window]]
    out = kernel(q[:, queries].flatten(0, 1), k[:, keys].flatten(0, 1), v[:, keys].flatten(0, 1))[0]
    return scatter(q.new_empty(q.shape), 1, order, out.reshape(batch, -1, heads, dim)[:, :tokens])


class WindowAttention:
    """Caches, for one conditioning, the difference between each layer's last full attention and its windowed one."""

    def __init__(self) -> None:
        self._residuals: dict[Hashable, Tensor] = {}
        self._outputs: dict[Hashable, Tensor] = {}
        self._calls: Counter[int] = Counter()
        self.begin(0, None, ())

    def begin(self, window: int, prompt_half: int | None, order: Sequence[range]) -> None:
        self._window, self._prompt_half, self._order = window, prompt_half, order
        self._calls.clear()

    def compute(self, layer: int, method: AttentionMethod, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        key = self._next(layer)
        residual = self._residuals.pop(key, None)
        if AttentionMethod.WINDOW in method and residual is not None:
            out = self._windowed(kernel, q, k, v).add_(self._for_rows(residual, len(q)))
        else:
            out = kernel(q, k, v)[0]
            residual = out - self._windowed(kernel, q, k, v) if AttentionMethod.KEEP_RESIDUAL in method else None
        if AttentionMethod.KEEP_RESIDUAL in method and residual is not None:
            self._residuals[key] = residual
        return out

    def measure(self, layer: int, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The exact output, and four L1 norms: of the output, and of the errors of sharing, the window and CFG."""
        key, out = self._next(layer), kernel(q, k, v)[0]
        residual, halves = out - self._windowed(kernel, q, k, v), out.chunk(2)
        pairs = (
            (out, 0),
            (out, self._outputs.get(key)),
            (residual, self._residuals.get(key)),
            (halves[0], None if self._prompt_half is None else halves[1]),
        )
        self._outputs[key], self._residuals[key] = out, residual
        impossible = torch.full((), math.inf, device=out.device)
        sums = [impossible if b is None else (a - b).abs().sum(dtype=torch.float32) for a, b in pairs]
        return out, torch.stack(sums)

    def _next(self, layer: int) -> Hashable:
        """The cache key of this call. A layer is called once for each batch of its heads."""
        self._calls[layer] += 1
        return layer, self._calls[layer]

    def _windowed(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return window_attention(kernel, q, k, v, self._window, self._order)

    def _for_rows(self, residual: Tensor, rows: int) -> Tensor:
        """Fit `residual` to `rows` rows: its step, or this one, may have had only the prompt's half of the batch."""
        if len(residual) > rows:
            return residual.chunk(2)[self._prompt_half or 0]
        return residual if len(residual) == rows else residual.repeat(2, 1, 1, 1)
