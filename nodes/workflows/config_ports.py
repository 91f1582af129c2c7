"""Leading a config's link out of and into subgraphs, through inputs and outputs that are added for it."""

import uuid
from collections.abc import Callable

from .graph import INPUTS, OUTPUTS, Node, Saved, subgraphs_of
from .kinds import CONFIG_TYPE
from .wiring import End, Wiring

_PORT = "parallel_dit_config"


def connect_config(workflow: Saved, wiring: Callable[[Saved], Wiring], config: Node, target: Node) -> None:
    shared = 0
    while (
        all(len(each.path) > shared for each in (config, target)) and config.path[shared][0] is target.path[shared][0]
    ):
        shared += 1
    graph, end = config.graph, (config.saved["id"], 0)
    for depth in reversed(range(shared, len(config.path))):
        slot = _port(graph, "outputs")
        wiring(graph).connect(end, (OUTPUTS, slot), CONFIG_TYPE)
        instance, graph = config.path[depth][0], config.path[depth - 1][1] if depth else workflow
        end = _output_of(instance, slot)
    for instance, subgraph in target.path[shared:]:
        wiring(graph).connect(end, wiring(graph).input_of(instance, _PORT, CONFIG_TYPE), CONFIG_TYPE)
        graph, end = subgraph, (INPUTS, _port(subgraph, "inputs"))
    wiring(graph).connect(end, wiring(graph).input_of(target.saved, "config", CONFIG_TYPE), CONFIG_TYPE)


def remove_unused_ports(workflow: Saved, wiring: Callable[[Saved], Wiring]) -> None:
    """Removing one port may leave the one before it unused, so this goes on until none is."""
    graphs = [workflow, *subgraphs_of(workflow)]
    ports = [(each, side) for each in graphs[1:] for side in ("inputs", "outputs") if _named(each.get(side))]

    def instances(subgraph: Saved) -> list[tuple[Saved, Saved]]:
        return [(graph, node) for graph in graphs for node in graph["nodes"] if node["type"] == subgraph["id"]]

    def is_unused(subgraph: Saved, side: str) -> bool:
        if not (port := _named(subgraph[side])):
            return False
        if side == "inputs":
            return not port.get("linkIds")
        return not any(_named(node.get(side)).get("links") for _, node in instances(subgraph))

    def unused() -> list[tuple[Saved, str]]:
        for graph in graphs if ports else ():
            wiring(graph).finish()
        return [each for each in ports if is_unused(*each)]

    while found := unused():
        for subgraph, side in found:
            owner, inside, outside = (INPUTS, "origin", "target") if side == "inputs" else (OUTPUTS, "target", "origin")
            for graph, node in instances(subgraph):
                wiring(graph).remove_slot(node["id"], node.get(side) or [], _PORT, outside)
            wiring(subgraph).remove_slot(owner, subgraph[side], _PORT, inside)


def _named(slots: list[Saved] | None) -> Saved:
    return next((each for each in slots or [] if each["name"] == _PORT), {})


def _port(subgraph: Saved, side: str) -> int:
    ports = subgraph.setdefault(side, [])
    if not _named(ports):
        name = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{subgraph['id']} {side} {_PORT}"))
        ports.append({"id": name, "name": _PORT, "label": "config", "type": CONFIG_TYPE, "linkIds": []})
    return ports.index(_named(ports))


def _output_of(instance: Saved, slot: int) -> End:
    outputs = instance.setdefault("outputs", [])
    if not _named(outputs):
        outputs.append({"name": _PORT, "label": "config", "type": CONFIG_TYPE, "links": []})
    return instance["id"], slot
