"""The inputs that a queued prompt's node is expected to have, found by running the nodes in which it differs."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import comfy.memory_management
import comfy.model_management as management
import execution
import nodes as comfy_nodes
import torch
from comfy_execution.graph import DynamicPrompt
from comfy_execution.graph_utils import is_link

from ...native.mirror.origins import is_pack_code
from .input_keys import is_model, key_of
from .stored import NotRepeatableError, Result, StoredResults

SAMPLERS = "KSampler", "KSamplerAdvanced", "SamplerCustomAdvanced"
# A stock node that gives only such values changes nothing else, and loads no model of its own.
_VALUES = "AUDIO BOOLEAN CLIP_VISION_OUTPUT CONDITIONING FLOAT GUIDER IMAGE INT LATENT MASK NOISE SAMPLER SIGMAS STRING"
Prompt = Mapping[str, Mapping[str, Any]]


class Queued(NamedTuple):
    """The start of an item of ComfyUI's queue."""

    number: float
    id: str
    prompt: Prompt
    extra_data: Mapping[str, Any]


class Running(NamedTuple):
    prompt: Prompt
    # ComfyUI's cache of its nodes' outputs, and its function that runs a node.
    cache: Any
    run_node: Callable[..., Awaitable[Any]]


def is_stock_node(kind: str) -> bool:
    """One of ComfyUI's own that computes here, unlike those that call a service."""
    node = comfy_nodes.NODE_CLASS_MAPPINGS[kind]
    module = getattr(node, "RELATIVE_PYTHON_MODULE", node.__module__)
    if not (module == "nodes" or module.startswith("comfy_extras.")):
        return False
    function = inspect.unwrap(getattr(node, "execute", None) or getattr(node, node.FUNCTION))
    return not is_pack_code(getattr(function, "__globals__", vars(sys)))


def _may_run_ahead(kind: str) -> bool:
    node = comfy_nodes.NODE_CLASS_MAPPINGS[kind]
    is_pure = not any(
        getattr(node, name, False) for name in ("OUTPUT_NODE", "NOT_IDEMPOTENT", "HAS_INTERMEDIATE_OUTPUT")
    )
    return is_stock_node(kind) and is_pure and {*map(str, node.RETURN_TYPES)} <= {*_VALUES.split()}


class Guess:
    """Raises `NotRepeatableError` where it would have to run any other node, and whatever a node raises."""

    def __init__(self, queued: Queued, running: Running, stored: StoredResults) -> None:
        self._queued, self._running, self._stored = queued, running, stored
        self._entries: dict[str, Any] = {}
        self._is_same: dict[str, bool] = {}

    def differs_at(self, at: str) -> bool:
        if at not in self._is_same:
            own, other = self._queued.prompt[at], self._running.prompt.get(at, {})
            is_same = all(own.get(name) == other.get(name) for name in ("class_type", "inputs"))
            self._is_same[at] = is_same and not any(map(self.differs_at, self._sources(at)))
        return not self._is_same[at]

    def _sources(self, at: str) -> list[str]:
        return [each[0] for each in self._queued.prompt[at]["inputs"].values() if is_link(each)]

    def check(self, at: str) -> None:
        """Raise before anything has been run."""
        for source in filter(self.differs_at, self._sources(at)):
            if not _may_run_ahead(self._queued.prompt[source]["class_type"]):
                raise NotRepeatableError
            self.check(source)

    def get_cache(self, source: str, at: str) -> Any:
        """For ComfyUI's `get_input_data`."""
        return self._entries.get(source)

    async def inputs(self, at: str) -> tuple[dict[str, list[Any]], Any]:
        """As ComfyUI gives them to a node, with what else it passes along."""
        for source in self._sources(at):
            if source not in self._entries:
                found = self._run(source) if self.differs_at(source) else self._running.cache.get(source)
                self._entries[source] = await found
        node = self._queued.prompt[at]
        kind, graph = comfy_nodes.NODE_CLASS_MAPPINGS[node["class_type"]], DynamicPrompt(self._queued.prompt)
        inputs, missing, more = execution.get_input_data(node["inputs"], kind, at, self, graph, self._queued.extra_data)
        if missing:
            raise NotRepeatableError
        return inputs, more

    async def _run(self, at: str) -> Any:
        (inputs, more), kind = await self.inputs(at), self._queued.prompt[at]["class_type"]
        # An encoder takes time, so its result is kept. An embedding's file may change before the prompt's turn.
        values = [each for listed in inputs.values() for each in listed]
        is_kept = any(map(is_model, values)) and not any("embedding:" in each for each in values if type(each) is str)
        key = key_of(kind, inputs) if is_kept or kind in SAMPLERS else None
        if not (result := self._stored.by_key.get(key)):
            if kind in SAMPLERS:
                raise NotRepeatableError
            result = await self._compute(at, comfy_nodes.NODE_CLASS_MAPPINGS[kind](), inputs, more)
            self._stored.by_key |= {key: result} if is_kept else {}
        result.prompts.add(self._queued.id)
        return execution.CacheEntry(ui=None, outputs=result.outputs)

    async def _compute(self, at: str, node: Any, inputs: dict[str, list[Any]], more: Any) -> Result:
        result, device = Result(set()), management.get_torch_device()
        gpus = [device] if device.type == "cuda" else []
        try:
            with torch.random.fork_rng(gpus), result.noting_progress(), result.noting_randomness():
                result.outputs, *others = await self._running.run_node(self._queued.id, at, node, inputs, v3_data=more)
        finally:
            if comfy.memory_management.aimdo_enabled:
                management.reset_cast_buffers()
        # It has something to show, or has added nodes to the graph.
        if any(others):
            raise NotRepeatableError
        return result
