"""Changing a workflow that is saved in the editor's format."""

import copy
from collections.abc import Callable
from typing import Any

from .config_ports import connect_config, remove_unused_ports
from .graph import MODEL, Node, Saved, flatten
from .kinds import APPLY, CONFIG_TYPE, FORMER, LOADER
from .placing import SIZE, Canvas
from .wiring import Ids, Wiring

# The editor's properties that say which pack a node is from, and our property that keeps their stock values.
_ORIGIN, _WAS, _SEARCH_NAME = ("cnr_id", "aux_id", "ver"), "parallel_dit_stock", "Node name for S&R"
_PACK = "comfyui-parallel-dit"
# What another pack's loader has that ours has differently.
_OWN = ("inputs", "widgets_values", "widgets_values_named")


class EditorWorkflow:
    def __init__(self, workflow: Saved) -> None:
        self._workflow = workflow
        # The inputs' values by name, which this format does not have.
        self.prompt: Saved = {}
        self._ids = Ids(workflow, "lastNodeId", "nodes"), Ids(workflow, "lastLinkId", "links")
        self._wirings: dict[int, Wiring] = {}
        self._canvases: dict[int, Canvas] = {}

    def read(self) -> dict[str, Node]:
        return flatten(self._workflow)

    def to_parallel(self, node: Node, kind: str) -> None:
        _swap(node.saved, kind, _as_ours)

    def to_stock(self, node: Node, kind: str) -> None:
        _swap(node.saved, kind, _as_stock)
        node.saved["properties"].pop(FORMER, None)
        self._wiring(node.graph).remove_slot(node.saved["id"], node.saved.get("inputs") or [], "config", "target")

    def replace_loader(self, node: Node, file: str, weight_dtype: str) -> None:
        """Swap another pack's loader, which has no linked input, for ours."""
        former = {name: node.saved.pop(name) for name in _OWN if name in node.saved} | {"type": node.kind}
        self.to_parallel(node, LOADER)
        node.saved |= {"inputs": [], "widgets_values": [file, weight_dtype]}
        node.saved["properties"][FORMER] = former

    def former_kind(self, node: Node) -> str | None:
        return (node.saved.get("properties") or {}).get(FORMER, {}).get("type")

    def put_back_loader(self, node: Node, values: Saved) -> None:
        """`values` are those of the former loader's first widgets, by name."""
        former = copy.deepcopy(node.saved["properties"][FORMER])
        self.to_stock(node, former["type"])
        former["widgets_values"][: len(values)] = values.values()
        former.get("widgets_values_named", {}).update(values)
        for name in _OWN:
            node.saved.pop(name, None)
        node.saved |= former

    def insert_apply(self, at: str, node: Node, slot: int) -> str:
        """Returns the new node's id."""
        wiring = self._wiring(node.graph)
        if id(node.graph) not in self._canvases:
            self._canvases[id(node.graph)] = Canvas(node.graph)
        added = {
            "type": APPLY,
            "pos": self._canvases[id(node.graph)].place_beside(node.saved),
            "size": list(SIZE),
            "flags": {},
            "order": node.saved.get("order", 0),
            # Behind a muted loader, an active node would fail for want of its input.
            "mode": node.saved.get("mode", 0),
            "inputs": [
                {"name": "model", "type": MODEL, "link": None},
                {"name": "config", "shape": 7, "type": CONFIG_TYPE, "link": None},
            ],
            "outputs": [{"name": MODEL, "type": MODEL, "links": []}],
            "properties": {_SEARCH_NAME: APPLY, "cnr_id": _PACK},
        }
        added = wiring.add(added)
        wiring.insert_after((node.saved["id"], slot), added)
        return "".join((*at.rpartition(":")[:2], str(added["id"])))

    def remove_apply(self, at: str, node: Node) -> None:
        self._wiring(node.graph).take_out(node.saved, "model")

    def connect(self, config_at: str, config: Node, target: Node) -> None:
        connect_config(self._workflow, self._wiring, config, target)

    def tidy(self) -> None:
        remove_unused_ports(self._workflow, self._wiring)

    def finish(self) -> None:
        for wiring in self._wirings.values():
            wiring.finish()

    def _wiring(self, graph: Saved) -> Wiring:
        if id(graph) not in self._wirings:
            self._wirings[id(graph)] = Wiring(graph, *self._ids)
        return self._wirings[id(graph)]


def _swap(saved: Saved, kind: str, relabel: Callable[[Saved], None]) -> None:
    properties = saved["properties"] = saved.get("properties") or {}
    if properties.get(_SEARCH_NAME) == saved["type"]:
        properties[_SEARCH_NAME] = kind
    saved["type"] = kind
    relabel(properties)


def _take_origin(properties: Saved) -> dict[str, Any]:
    return {name: properties.pop(name) for name in _ORIGIN if name in properties}


def _as_ours(properties: Saved) -> None:
    """Label the node with our pack's id, so that the editor offers to install the pack where it is missing."""
    properties |= {_WAS: _take_origin(properties), "cnr_id": _PACK}


def _as_stock(properties: Saved) -> None:
    _take_origin(properties)
    properties |= properties.pop(_WAS, {})
