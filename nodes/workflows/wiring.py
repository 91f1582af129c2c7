"""Adding and removing nodes and links in a saved graph. Each link is on record at both its ends, and in a list."""

from collections import defaultdict
from typing import Any

from .graph import INPUTS, LINK_FIELDS, OUTPUTS, Saved, link_of, subgraphs_of

# The id of a node, or of a subgraph's own inputs or outputs, and the number of a slot there.
End = tuple[Any, int]
_OLD_COUNTERS = {"lastNodeId": "last_node_id", "lastLinkId": "last_link_id"}


class Ids:
    """One sequence of ids, of nodes or of links. A workflow and its subgraphs share it."""

    def __init__(self, workflow: Saved, counter: str, listed: str) -> None:
        self._workflow, self._counter = workflow, counter
        graphs = [workflow, *subgraphs_of(workflow)]
        # Files that were edited by hand have ids beyond their counters.
        used = [link_of(each)["id"] for graph in graphs for each in graph.get(listed) or [] if each]
        used += [owner.get(name) for owner, name in map(self._counter_in, graphs)]
        self._last = max((int(each) for each in used if str(each).isdecimal()), default=0)
        self._freed: set[Any] = set()

    def new(self, graph: Saved) -> int:
        self._last += 1
        for owner, name in map(self._counter_in, (self._workflow, graph)):
            owner[name] = self._last
        return self._last

    def free(self, number: Any, graph: Saved) -> None:
        """Wind the counters back over the latest ids, so that taking away what was added leaves no trace."""
        self._freed.add(number)
        for owner, name in map(self._counter_in, (self._workflow, graph)):
            while isinstance(owner.get(name), int) and owner[name] in self._freed:
                owner[name] -= 1

    def _counter_in(self, graph: Saved) -> tuple[Saved, str]:
        return (graph["state"], self._counter) if "state" in graph else (graph, _OLD_COUNTERS[self._counter])


class Wiring:
    def __init__(self, graph: Saved, node_ids: Ids, link_ids: Ids) -> None:
        """`graph` is the workflow itself, or one of its subgraphs."""
        self._graph, self._node_ids, self._link_ids = graph, node_ids, link_ids
        self._nodes = {str(node["id"]): node for node in graph["nodes"]}
        self._links = {link_of(each)["id"]: each for each in graph.get("links") or [] if each}
        # The links at each input and output, so that an edit does not read all the graph's links.
        self._by_end = defaultdict[tuple[str, str, Any], dict[Any, None]](dict)
        for number in self._links:
            self._index(number)
        # What `finish` takes out of the graph's lists: nodes by their identity, and links by their ids.
        self._removed_nodes: set[int] = set()
        self._removed_links: set[Any] = set()

    def origin(self, number: Any) -> End | None:
        link = link_of(self._links.get(number, {}))
        return (link["origin_id"], link["origin_slot"]) if link else None

    def add(self, node: Saved) -> Saved:
        node = {"id": self._node_ids.new(self._graph)} | node
        self._graph["nodes"].append(node)
        self._nodes[str(node["id"])] = node
        return node

    def connect(self, source: End, target: End, kind: str) -> None:
        """Link an output to an input, in place of any link that the input has."""
        for number in self._links_at(target, "target"):
            if self.origin(number) == source:
                return
            self.disconnect(number)
        number = self._link_ids.new(self._graph)
        values = [number, *source, *target, kind]
        # The root of a version 0.4 workflow has its links as lists, and everything else as objects.
        self._links[number] = dict(zip(LINK_FIELDS, values, strict=True)) if "state" in self._graph else values
        self._index(number)
        self._graph["links"] = self._graph.get("links") or []
        self._graph["links"].append(self._links[number])
        self._numbers_at(source).append(number)
        if target[0] == OUTPUTS:
            self._graph["outputs"][target[1]]["linkIds"] = [number]
        else:
            self._nodes[str(target[0])]["inputs"][target[1]]["link"] = number

    def input_of(self, node: Saved, name: str, kind: str) -> End:
        """The node's input of that name, which is added if the saved node lacks it."""
        inputs = node["inputs"] = node.get("inputs") or []
        if name not in (each["name"] for each in inputs):
            inputs.append({"name": name, "type": kind, "link": None})
        return node["id"], [each["name"] for each in inputs].index(name)

    def insert_after(self, source: End, node: Saved) -> None:
        """Put a node on all of an output's links, by its first input and output."""
        numbers = self._numbers_at(source)
        node["outputs"][0]["links"], numbers[:] = list(numbers), []
        for number in self._links_at(source, "origin"):
            self._move(number, origin_id=node["id"], origin_slot=0)
        self.connect(source, (node["id"], 0), node["inputs"][0]["type"])

    def take_out(self, node: Saved, through: str) -> None:
        """Remove a node with one output. What it fed gets what came into its input `through`."""
        incoming = next((each.get("link") for each in node.get("inputs") or [] if each["name"] == through), None)
        source = self.origin(incoming)
        if source and (source[0] == INPUTS or str(source[0]) in self._nodes):
            self._numbers_at(source).extend(self._numbers_at((node["id"], 0)))
            for number in self._links_at((node["id"], 0), "origin"):
                self._move(number, origin_id=source[0], origin_slot=source[1])
        for number in self._links_at((node["id"], 0), "origin"):
            self.disconnect(number)
        for each in node.get("inputs") or []:
            self.disconnect(each.get("link"))
        self._removed_nodes.add(id(node))
        self._node_ids.free(self._nodes.pop(str(node["id"]))["id"], self._graph)

    def remove_slot(self, owner: Any, slots: list[Saved], name: str, side: str) -> None:
        """Remove an input (`side` is "target") or an output ("origin") with its links. Later slots move up."""
        if (slot := next((at for at, each in enumerate(slots) if each["name"] == name), None)) is None:
            return
        for number in self._links_at((owner, slot), side):
            self.disconnect(number)
        for later in range(slot + 1, len(slots)):
            for number in self._links_at((owner, later), side):
                self._move(number, **{f"{side}_slot": later - 1})
        del slots[slot]

    def disconnect(self, number: Any) -> None:
        if number not in self._links:
            return
        self._unindex(number)
        link = link_of(self._links.pop(number))
        self._removed_links.add(number)
        self._link_ids.free(number, self._graph)
        for each in self._nodes.get(str(link["target_id"]), {}).get("inputs") or []:
            if each.get("link") == number:
                each["link"] = None

    def finish(self) -> None:
        """Drop what has been removed from the lists that still have it. To do that at each edit would be quadratic."""
        graph, extra, gone = self._graph, self._graph.get("extra") or {}, self._removed_links
        graph["nodes"] = [each for each in graph["nodes"] if id(each) not in self._removed_nodes]
        self._removed_nodes = set()
        if not gone:
            return
        graph["links"] = [each for each in graph["links"] if not each or link_of(each)["id"] not in gone]
        outputs = [each for node in graph["nodes"] for each in node.get("outputs") or []]
        reroutes = graph.get("reroutes") or extra.get("reroutes") or []
        for end in (*outputs, *graph.get("inputs", []), *graph.get("outputs", []), *reroutes):
            for numbers in filter(None, (end.get("links"), end.get("linkIds"))):
                numbers[:] = [each for each in numbers if each not in gone]
        if "linkExtensions" in extra:
            extra["linkExtensions"] = [each for each in extra["linkExtensions"] if each["id"] not in gone]
        self._removed_links = set()

    def _links_at(self, end: End, side: str) -> list[Any]:
        return list(self._by_end[side, str(end[0]), end[1]])

    def _ends_of(self, number: Any) -> list[tuple[str, str, Any]]:
        link = link_of(self._links[number])
        return [(side, str(link.get(f"{side}_id")), link.get(f"{side}_slot")) for side in ("origin", "target")]

    def _index(self, number: Any) -> None:
        for end in self._ends_of(number):
            self._by_end[end][number] = None

    def _unindex(self, number: Any) -> None:
        for end in self._ends_of(number):
            del self._by_end[end][number]

    def _numbers_at(self, source: End) -> list[Any]:
        """An output's own list of its links."""
        owner, slot = source
        slots, key = (
            (self._graph["inputs"], "linkIds") if owner == INPUTS else (self._nodes[str(owner)]["outputs"], "links")
        )
        slots[slot][key] = slots[slot].get(key) or []
        return slots[slot][key]

    def _move(self, number: Any, **fields: Any) -> None:
        link = self._links[number]
        self._unindex(number)
        for name, value in fields.items():
            link[name if isinstance(link, dict) else LINK_FIELDS.index(name)] = value
        self._index(number)
