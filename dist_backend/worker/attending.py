"""How one pass attends: with which kernel, across which workers, and taking which shortcuts."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..accel.fast_attention import Windows
from ..accel.step_cache import Broadcast, FirstBlockCache
from ..attention.kernels import Kernel, grouped
from ..families.record import Attention
from ..parallel.layout import Layout
from ..parallel.pipeline import StaleKeys
from ..parallel.sequence import SplitAttention
from ..shortcuts import Method, Shortcuts
from .steering import Nag
from .whereabouts import Site


@dataclass
class Memory:
    """What one conditioning's forwards leave for its later ones."""

    # The parent gives a conditioning a new one when its layout changes.
    epoch: int = 0
    stale: StaleKeys = field(default_factory=StaleKeys)
    first_block: FirstBlockCache = field(default_factory=FirstBlockCache)
    broadcast: Broadcast = field(default_factory=Broadcast)
    windows: Windows = field(default_factory=Windows)


@dataclass
class Attending:
    layout: Layout
    across: SplitAttention
    kernels: Mapping[Attention, Kernel]
    shortcuts: Shortcuts
    memory: Memory
    # It acts on the last stream of the main attentions.
    nag: Nag | None = None
    # By layer, the sums of `Windows.measure`.
    measured: dict[int, Tensor] = field(default_factory=dict)
    _has_begun: bool = False

    def around(self, site: Site, compute: Callable[[], Any]) -> Any:
        if not (self.shortcuts.broadcast or self.shortcuts.methods):
            return compute()
        method, every = (
            self._method(site),
            (self.shortcuts.broadcast or (1, 1))[site.streams.queries != site.streams.keys],
        )
        most_uses = math.inf if Method.SHARE in method else every
        return self.memory.broadcast.through(site.name, most_uses, every > 1 or Method.KEEP_OUTPUT in method, compute)

    def send_early(self, site: Site, role: str, tensor: Tensor) -> None:
        self.across.send_early(site.streams, role, self._rows(site, tensor))

    def attend(self, site: Site, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        kernel = self.kernels[site.streams]
        if self.shortcuts.window and site.layer is not None:
            kernel = self._fast(site, site.layer, kernel)
        out = self.across.attend(
            site.streams, grouped(kernel), self._rows(site, q), self._rows(site, k), self._rows(site, v), bias
        )
        out = out if out.shape[0] == q.shape[0] else out.repeat(2, 1, 1, 1)
        if self.nag and site.layer is not None:
            count = self.layout.counts(site.streams.queries[-1:])[self.layout.axes.sequence_rank]
            self.nag.apply(out[:, -max(1, count) :])
        return out

    def _method(self, site: Site) -> Method:
        methods = self.shortcuts.methods
        return Method(methods[site.layer] if methods and site.layer is not None else 0)

    def _rows(self, site: Site, tensor: Tensor) -> Tensor:
        half = self.shortcuts.prompt_half
        return tensor.chunk(2)[half] if half is not None and Method.CFG in self._method(site) else tensor

    def _fast(self, site: Site, layer: int, kernel: Kernel) -> Kernel:
        windows, shortcuts = self.memory.windows, self.shortcuts
        if not self._has_begun:
            windows.begin(shortcuts.window or 0, shortcuts.prompt_half, self.layout.in_order(site.streams.keys))
            self._has_begun = True

        # There is no ring under fast attention, so nothing reads a log-sum-exp.
        def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Any:
            if shortcuts.methods is not None:
                return windows.attend(layer, self._method(site), kernel, q, k, v), None
            out, sums = windows.measure(layer, kernel, q, k, v)
            self.measured[layer] = self.measured.get(layer, 0) + sums
            return out, None

        return attend
