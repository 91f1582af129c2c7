"""Whether a pass's blocks run as they are, compiled, or as CUDA graphs."""

import functools
import logging
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import torch

from ..accel.graphs import Graphs
from ..attention.intercept import Intercept
from ..parallel.layout import Layout
from ..parallel.mesh import Mesh
from ..storage.residence import Residence
from .blocks import Compute, plainly
from .whereabouts import Site

if TYPE_CHECKING:
    from ..accel.compiler import Compiler

log = logging.getLogger(__name__)


class Computing:
    def __init__(
        self, residence: Residence, sites: list[Site], device: torch.device, compiler: Callable[[], "Compiler"]
    ) -> None:
        self._residence, self._sites, self._device, self._compiler = residence, sites, device, compiler
        self._graphs, self._warned = Graphs(device), set[str]()

    def clear(self) -> None:
        self._graphs.clear()
        self._warned.clear()

    def choose(self, backend: str | None, intercept: Intercept, mesh: Mesh, layout: Layout, key: Hashable) -> Compute:
        """`key` stands for everything about the pass, other than its tensors' sizes, that a graph depends on."""
        if backend == "inductor":
            return functools.partial(self._compiler().run, intercept, self._sites)
        if backend is None:
            return plainly
        hindrances = {
            "sharded or offloaded weights, which move": any(unit.is_fetched for unit in self._residence.units),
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
        mesh.meter.is_comparable = False
        # The CPU goes through the graphs' buffers all the same, so that it runs the code that a GPU does.
        return plainly if found and found != ["the CPU"] else functools.partial(self._graphs.run, plainly, key)
