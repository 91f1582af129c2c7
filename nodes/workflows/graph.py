"""A saved workflow as one flat graph: subgraphs are opened, and reroutes are followed."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...dist_backend.errors import InputError
from ...dist_backend.utils.limits import MAX_WORKFLOW_NODES

# The ids that stand for a subgraph's own inputs and outputs.
_INPUTS, _OUTPUTS = -10, -20
# A node's id and the number of its output.
Source = tuple[str, int]
LINK_FIELDS = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")


@dataclass
class Node:
    kind: str
    widgets: Any
    # Neither muted nor bypassed.
    is_active: bool
    # The node as it is saved, and the workflow or subgraph that has it. A subgraph's instances share both.
    saved: dict[str, Any]
    graph: dict[str, Any]
    # By each linked input's name, the type of its link and where that comes from.
    inputs: dict[str, tuple[str, Source]] = field(default_factory=dict)
    title: str | None = None


def link_of(saved: Any) -> dict[str, Any]:
    return saved if isinstance(saved, dict) else dict(zip(LINK_FIELDS, saved, strict=False))


def downstream(nodes: Mapping[str, Node], start: str) -> list[str]:
    """The nodes that a loader's MODEL reaches."""
    found = [start]
    for each in found:
        consumers = (
            at
            for at, node in nodes.items()
            for kind, (source, _) in node.inputs.values()
            if (kind, source) == ("MODEL", each)
        )
        found += [at for at in dict.fromkeys(consumers) if at not in found]
    return found[1:]


def too_large() -> InputError:
    return InputError(
        f"With its subgraphs opened, this workflow has over {MAX_WORKFLOW_NODES:,} nodes, the most that can be "
        "converted. Swap its loaders by hand."
    )


def flatten(workflow: dict[str, Any]) -> dict[str, Node]:
    """Every node by its id. Inside a subgraph, that is the instance's id, a colon, and the node's own id."""
    subgraphs = {each["id"]: each for each in workflow.get("definitions", {}).get("subgraphs", [])}

    @functools.cache
    def size(name: str | None) -> int:
        nodes = (workflow if name is None else subgraphs[name]).get("nodes", [])
        return len(nodes) + sum(size(node["type"]) for node in nodes if node["type"] in subgraphs)

    if size(None) > MAX_WORKFLOW_NODES:
        raise too_large()
    return _Scope(workflow, subgraphs, "", lambda name: None).nodes(is_active=True)


class _Scope:
    def __init__(
        self,
        graph: dict[str, Any],
        subgraphs: Mapping[str, Any],
        prefix: str,
        outside: Callable[[str], Source | None],
    ) -> None:
        """`outside` finds what feeds one of this subgraph's inputs."""
        self._graph, self._subgraphs, self._prefix, self._outside = graph, subgraphs, prefix, outside
        self._nodes = {node["id"]: node for node in graph.get("nodes", [])}
        self._links = {link["id"]: link for link in map(link_of, graph.get("links", []))}

    def nodes(self, is_active: bool) -> dict[str, Node]:
        found: dict[str, Node] = {}
        for number, node in self._nodes.items():
            active = is_active and not node.get("mode")
            if node["type"] in self._subgraphs:
                found |= self._inside(node).nodes(active)
            elif node["type"] != "Reroute":
                sources = ((each, self._source(each.get("link"))) for each in node.get("inputs", []))
                inputs = {
                    each["name"]: (self._links[each["link"]]["type"], source) for each, source in sources if source
                }
                widgets = node.get("widgets_values") or []
                found[f"{self._prefix}{number}"] = Node(
                    node["type"], widgets, active, node, self._graph, inputs, node.get("title")
                )
        return found

    def _inside(self, instance: Mapping[str, Any]) -> "_Scope":
        links = {each["name"]: each.get("link") for each in instance.get("inputs", [])}
        prefix = f"{self._prefix}{instance['id']}:"
        subgraph = self._subgraphs[instance["type"]]
        return _Scope(subgraph, self._subgraphs, prefix, lambda name: self._source(links.get(name)))

    def _source(self, number: int | None) -> Source | None:
        if (link := self._links.get(number)) is None:
            return None
        slot = link["origin_slot"]
        if link["origin_id"] == _INPUTS:
            return self._outside(self._graph["inputs"][slot]["name"])
        if (node := self._nodes.get(link["origin_id"])) is None:
            return None
        if node["type"] == "Reroute":
            return self._source(node["inputs"][0].get("link"))
        if node["type"] not in self._subgraphs:
            return f"{self._prefix}{node['id']}", slot
        inside = self._inside(node)
        links = inside._links.values()
        ends = (each["id"] for each in links if (each["target_id"], each["target_slot"]) == (_OUTPUTS, slot))
        return inside._source(next(ends, None))
