"""The two formats that a workflow is saved in: the editor's and the API's. Each can swap a loader in place."""

from collections.abc import Callable
from typing import Any

from ...dist_backend.errors import InputError
from ...dist_backend.utils.limits import MAX_WORKFLOW_NODES
from .graph import Node, flatten, too_large
from .wiring import Wiring

_CONFIG = "ParallelDiTConfig"
# The editor's properties that say which pack a node is from, and our property that keeps their stock values.
_ORIGIN, _WAS, _SEARCH_NAME = ("cnr_id", "aux_id", "ver"), "parallel_dit_stock", "Node name for S&R"
_PACK = "comfyui-parallel-dit"


class EditorWorkflow:
    def __init__(self, workflow: dict[str, Any]) -> None:
        self._workflow, self.nodes = workflow, flatten(workflow)
        # The inputs' values by name, which this format does not have.
        self.prompt: dict[str, Any] = {}

    def to_parallel(self, node: Node, kind: str) -> None:
        _swap(node.saved, kind, _as_ours)
        configs = [each for each in node.graph["nodes"] if each["type"] == _CONFIG]
        if len(configs) == 1:
            Wiring(self._workflow, node.graph).connect(configs[0], node.saved, "config")

    def to_stock(self, node: Node, kind: str) -> None:
        _swap(node.saved, kind, _as_stock)
        Wiring(self._workflow, node.graph).remove_input(node.saved, "config")


class ApiWorkflow:
    def __init__(self, workflow: dict[str, Any]) -> None:
        if len(workflow) > MAX_WORKFLOW_NODES:
            raise too_large()
        self.prompt, self.nodes = workflow, {at: _api_node(saved, workflow) for at, saved in workflow.items()}

    def to_parallel(self, node: Node, kind: str) -> None:
        node.saved["class_type"] = kind
        configs = [at for at, each in self.nodes.items() if each.kind == _CONFIG]
        if len(configs) == 1:
            node.saved["inputs"]["config"] = [configs[0], 0]

    def to_stock(self, node: Node, kind: str) -> None:
        node.saved["class_type"] = kind
        node.saved["inputs"].pop("config", None)


def open_workflow(workflow: dict[str, Any]) -> EditorWorkflow | ApiWorkflow:
    if isinstance(workflow.get("nodes"), list):
        return EditorWorkflow(workflow)
    if workflow and all(isinstance(each, dict) and "class_type" in each for each in workflow.values()):
        return ApiWorkflow(workflow)
    raise InputError("This is not a workflow in the editor's format or the API's. Save or export it again.")


def _api_node(saved: dict[str, Any], workflow: dict[str, Any]) -> Node:
    inputs = saved.get("inputs", {})
    # This format has no types. A link is taken to carry a MODEL if its input's name suggests so.
    links = {
        name: ("MODEL" if "model" in name or name.startswith("on_") else "*", (str(value[0]), value[1]))
        for name, value in inputs.items()
        if isinstance(value, list) and len(value) == 2
    }
    widgets = [value for name, value in inputs.items() if name not in links]
    return Node(saved["class_type"], widgets, True, saved, workflow, links, saved.get("_meta", {}).get("title"))


def _swap(saved: dict[str, Any], kind: str, relabel: Callable[[dict[str, Any]], None]) -> None:
    properties = saved.setdefault("properties", {})
    if properties.get(_SEARCH_NAME) == saved["type"]:
        properties[_SEARCH_NAME] = kind
    saved["type"] = kind
    relabel(properties)


def _take_origin(properties: dict[str, Any]) -> dict[str, Any]:
    return {name: properties.pop(name) for name in _ORIGIN if name in properties}


def _as_ours(properties: dict[str, Any]) -> None:
    """Label the node with our pack's id, so that the editor offers to install the pack where it is missing."""
    properties |= {_WAS: _take_origin(properties), "cnr_id": _PACK}


def _as_stock(properties: dict[str, Any]) -> None:
    _take_origin(properties)
    properties |= properties.pop(_WAS, {})
