"""Choosing whether a pass's blocks run eagerly, compiled, or as CUDA graphs."""

import functools
import logging
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import torch

from ..accel.graphs import CudaGraphRunner
from ..attention.intercept import Intercept
from ..parallel.layout import Layout
from ..parallel.mesh import Mesh
from ..weights.store.weight_store import WeightStore
from .forward_context import RunBlock
from .hooks import AttentionHook, run_eagerly

if TYPE_CHECKING:
    from ..accel.compiler import Compiler

log = logging.getLogger(__name__)
# A function, so that the compiler is imported only if it is used.
GetCompiler = Callable[[], "Compiler"]


class BlockRunner:
    def __init__(
        self, store: WeightStore, attentions: list[AttentionHook], device: torch.device, compiler: GetCompiler
    ) -> None:
        self._store, self._attentions, self._device, self._compiler = store, attentions, device, compiler
        self._graphs, self._warned = CudaGraphRunner(device), set[str]()

    def clear(self) -> None:
        self._graphs.clear()
        self._warned.clear()

    def choose(self, backend: str | None, intercept: Intercept, mesh: Mesh, layout: Layout, key: Hashable) -> RunBlock:
        """`key` stands for everything about the pass, other than its tensors' sizes, that a graph depends on."""
        if backend == "inductor":
            return functools.partial(self._compiler().run, intercept, self._attentions)
        if backend is None:
            return run_eagerly
        hindrances = {
            "sharded or offloaded weights, which move": any(unit.is_fetched for unit in self._store.units),
            "GPUs without NCCL": self._device.type == "cuda" and mesh.backend not in ("nccl", None),
            "fewer tokens than workers": any(
                layout.is_split((each,)) and 0 in layout.counts((each,)) for each in layout.lengths
            ),
            "the CPU": self._device.type == "cpu",
        }
        found = [name for name, applies in hindrances.items() if applies]
        if found and found[0] not in self._warned:
            self._warned.add(found[0])
            log.warning("CUDA graphs cannot be used with %s. The blocks run without them.", found[0])
        # A replay's exchanges are not counted.
        mesh.stats.is_comparable = False
        # The CPU goes through the graphs' buffers all the same, so that it runs the code that a GPU does.
        return run_eagerly if found and found != ["the CPU"] else functools.partial(self._graphs.run, run_eagerly, key)
