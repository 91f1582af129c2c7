"""Compiling the segments of recorded blocks with Inductor."""

import functools
import logging
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._dynamo
import torch._inductor
import torch.fx.experimental._config as shapes_config

from .compile_cache import CompileCache

log = logging.getLogger(__name__)

_MOST_GRAPHS = 256


class Compiler:
    """One worker's. `watched` tells the watchdog that a compile is under way."""

    def __init__(self, rank: int, watched: Callable[[], AbstractContextManager[None]]) -> None:
        self._cache, self._watched = CompileCache(rank), watched
        self.graphs = self._sealed = 0
        self._segments: dict[Hashable, tuple[torch.fx.GraphModule, Callable[..., Any]]] = {}
        self.failure: str | None = None
        dynamo: Any = torch._dynamo.config
        dynamo.recompile_limit = dynamo.accumulated_recompile_limit = _MOST_GRAPHS
        # Otherwise two lengths that happen to be equal are taken to be so always.
        shapes_config.use_duck_shape = False

    def compile(self, key: Hashable, module: torch.fx.GraphModule) -> Callable[..., Any]:
        """For a segment of a recorded block. One that cannot be compiled runs as it is, and `failure` says why."""
        if key not in self._segments:
            self._segments[key] = module, torch.compile(module.forward, backend=self._inductor, fullgraph=True)
        return functools.partial(self._run_segment, *self._segments[key])

    def _run_segment(self, module: torch.fx.GraphModule, compiled: Callable[..., Any], *inputs: Any) -> Any:
        try:
            return (module.forward if self.failure else compiled)(*inputs)
        except (torch._dynamo.exc.TorchDynamoException, OSError) as error:
            self.failure = str(error).strip().partition("\n")[0]
        return module.forward(*inputs)

    def finish(self) -> None:
        """Record the cache's checksums after a request, not a compile: a kernel's first run adds its tuning."""
        if self._sealed != self.graphs:
            self._cache.seal()
            self._sealed = self.graphs

    def _inductor(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        from torch._inductor.compile_fx import compile_fx

        started = time.monotonic()
        # In this process: a pool of compilers would outlive a worker that is killed.
        # The casts are kept, so that half precision rounds where it does uncompiled.
        options = {"compile_threads": 1, "emulate_precision_casts": True, "cpp_cache_precompile_headers": False}
        with self._watched():
            compiled = compile_fx(graph, inputs, config_patches=options)
        self.graphs += 1
        log.info("Compiled one kind of block in %.0f s", time.monotonic() - started)
        return compiled
