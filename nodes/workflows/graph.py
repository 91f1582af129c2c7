"""A saved workflow as one flat graph: subgraphs are opened, and reroutes and Set and Get nodes are followed."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...dist_backend.errors import InputError
from ...dist_backend.utils.limits import MAX_WORKFLOW_NODES

# The ids that stand for a subgraph's own inputs and outputs.
INPUTS, OUTPUTS = -10, -20
MODEL = "MODEL"
# A node's id and the number of its output.
Source = tuple[str, int]
Saved = dict[str, Any]
LINK_FIELDS = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")
# Nodes that exist only in the editor, and hand on their one input. Set and Get are KJNodes' and Easy-Use's.
_SETTERS, _GETTERS = ("SetNode", "easy setNode"), ("GetNode", "easy getNode")
_WIRES = ("Reroute", "Reroute (rgthree)", *_SETTERS)


@dataclass
class Node:
    kind: str
    widgets: Any
    # Neither muted nor bypassed.
    is_active: bool
    # The node as it is saved, and the workflow or subgraph that has it. A subgraph's instances share both.
    saved: Saved
    graph: Saved
    # By each linked input's name, the type of its link and where that comes from.
    inputs: dict[str, tuple[str, Source]] = field(default_factory=dict)
    title: str | None = None
    # Each output's type, by its number.
    outputs: dict[int, str] = field(default_factory=dict)
    # The ids of the nodes that each output is linked to, by its number.
    consumers: dict[int, list[str]] = field(default_factory=dict)
    # The subgraph instances that it is in, outermost first, each with its definition.
    path: tuple[tuple[Saved, Saved], ...] = ()

    @property
    def model_slots(self) -> list[int]:
        return [slot for slot, kind in self.outputs.items() if kind == MODEL]

    def may_give_model(self, slot: int) -> bool:
        return self.outputs.get(slot) == MODEL or is_switch(self)


def link_of(saved: Any) -> Saved:
    return saved if isinstance(saved, dict) else dict(zip(LINK_FIELDS, saved, strict=False))


def subgraphs_of(workflow: Saved) -> list[Saved]:
    return (workflow.get("definitions") or {}).get("subgraphs") or []


def is_switch(node: Node) -> bool:
    return "switch" in node.kind.lower()


def downstream(nodes: Mapping[str, Node], start: str) -> list[str]:
    """The nodes that a loader's MODEL reaches."""
    found, seen = [start], {start}
    for each in found:
        node = nodes[each]
        for slot, consumers in node.consumers.items():
            if node.may_give_model(slot):
                found += [at for at in consumers if at not in seen]
                seen.update(consumers)
    return found[1:]


def model_sources(nodes: Mapping[str, Node], kind: str) -> set[str]:
    """The nodes whose MODEL reaches an active one of that kind."""
    waiting, found = [at for at, node in nodes.items() if node.kind == kind and node.is_active], set[str]()
    while waiting:
        for _, (source, slot) in nodes[waiting.pop()].inputs.values():
            if source not in found and nodes[source].may_give_model(slot):
                found.add(source)
                waiting.append(source)
    return found


def link_up(nodes: dict[str, Node]) -> dict[str, Node]:
    """Record each link at its source too. An output that takes any type gets the type of its links."""
    for at, node in nodes.items():
        for kind, (source, slot) in node.inputs.values():
            consumers, outputs = nodes[source].consumers.setdefault(slot, []), nodes[source].outputs
            if at not in consumers[-1:]:
                consumers.append(at)
            if outputs.get(slot, "*") == "*":
                outputs[slot] = kind
    return nodes


def too_large() -> InputError:
    return InputError(
        f"With its subgraphs opened, this workflow has over {MAX_WORKFLOW_NODES:,} nodes, the most that can be "
        "converted. Swap its loaders by hand."
    )


def flatten(workflow: Saved) -> dict[str, Node]:
    """Every node by its id. Inside a subgraph, that is the instance's id, a colon, and the node's own id."""
    subgraphs = {each["id"]: each for each in subgraphs_of(workflow)}

    @functools.cache
    def size(name: str | None) -> int:
        nodes = (workflow if name is None else subgraphs[name]).get("nodes", [])
        return len(nodes) + sum(size(node["type"]) for node in nodes if node["type"] in subgraphs)

    if size(None) > MAX_WORKFLOW_NODES:
        raise too_large()
    return link_up(dict(_Scope(workflow, subgraphs, None, ()).nodes(is_active=True)))


def _variable(node: Saved) -> str:
    """The name that joins a Set node to its Get nodes."""
    values = node.get("widgets_values") or [""]
    return str(next(iter(values.values() if isinstance(values, dict) else values)))


# A link, by the scope that has it and its id there.
_Link = tuple["_Scope", Any]


class _Scope:
    """The workflow itself, or one instance of a subgraph."""

    def __init__(
        self,
        graph: Saved,
        subgraphs: Mapping[str, Saved],
        outer: "_Scope | None",
        path: tuple[tuple[Saved, Saved], ...],
    ) -> None:
        self._graph, self._outer, self._path = graph, outer, path
        self._prefix = "".join(f"{instance['id']}:" for instance, _ in path)
        self._nodes = {str(node["id"]): node for node in graph.get("nodes", [])}
        self._links = {link["id"]: link for link in map(link_of, filter(None, graph.get("links") or []))}
        self._ends = {each["target_slot"]: at for at, each in self._links.items() if each["target_id"] == OUTPUTS}
        self._setters = {_variable(node): node for node in self._nodes.values() if node["type"] in _SETTERS}
        self._sources: dict[Any, Source | None] = {}
        self._inner = {
            number: _Scope(subgraph, subgraphs, self, (*path, (node, subgraph)))
            for number, node in self._nodes.items()
            if (subgraph := subgraphs.get(node["type"]))
        }

    def nodes(self, is_active: bool) -> Iterator[tuple[str, Node]]:
        for number, node in self._nodes.items():
            active = is_active and not node.get("mode")
            if number in self._inner:
                yield from self._inner[number].nodes(active)
            elif node["type"] not in (*_WIRES, *_GETTERS):
                inputs = {
                    each["name"]: (self._type_of(each), source)
                    for each in node.get("inputs") or []
                    if (source := self._source(each.get("link")))
                }
                outputs = {slot: str(each.get("type")) for slot, each in enumerate(node.get("outputs") or [])}
                kind, widgets, title = node["type"], node.get("widgets_values") or [], node.get("title")
                found = Node(kind, widgets, active, node, self._graph, inputs, title, outputs, path=self._path)
                yield self._prefix + number, found

    def _type_of(self, linked: Saved) -> str:
        return MODEL if linked.get("type") == MODEL else str(self._links[linked["link"]].get("type", "*"))

    def _source(self, number: Any) -> Source | None:
        """The real node at the start of a link. Wires that run in a circle have none."""
        scope, followed = self, []
        while number not in scope._sources:
            scope._sources[number] = None
            followed.append((scope, number))
            if (before := scope._before(number)) is None:
                break
            owner, value = before
            if isinstance(owner, str):
                scope._sources[number] = owner, value
            else:
                scope, number = owner, value
        source = scope._sources[number]
        for scope, number in followed:
            scope._sources[number] = source
        return source

    def _before(self, number: Any) -> _Link | tuple[str, Any] | None:
        """The link that this one continues, or else the output where it starts."""
        if (link := self._links.get(number)) is None:
            return None
        origin, slot = str(link["origin_id"]), link["origin_slot"]
        if origin == str(INPUTS) and self._outer:
            name, inputs = self._graph["inputs"][slot]["name"], self._path[-1][0].get("inputs") or []
            return self._outer, next((each.get("link") for each in inputs if each["name"] == name), None)
        if inner := self._inner.get(origin):
            return inner, inner._ends.get(slot)
        if (node := self._nodes.get(origin)) is None:
            return None
        if node["type"] in _GETTERS:
            return self._into_setter(_variable(node))
        return self._into(node) if node["type"] in _WIRES else (self._prefix + origin, slot)

    def _into(self, wire: Saved) -> _Link | None:
        return next(((self, each.get("link")) for each in wire.get("inputs") or []), None)

    def _into_setter(self, name: str) -> _Link | None:
        if name in self._setters:
            return self._into(self._setters[name])
        return self._outer._into_setter(name) if self._outer else None
