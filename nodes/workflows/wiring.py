"""Adding and removing links in a saved graph. Each link is on record at both its ends, and in the graph's list."""

from typing import Any

from .graph import LINK_FIELDS, link_of

Saved = dict[str, Any]


class Wiring:
    def __init__(self, workflow: Saved, graph: Saved) -> None:
        """`graph` is the workflow itself, or one of its subgraphs."""
        self._workflow, self._graph = workflow, graph
        # The root of a version 0.4 workflow has its links as lists, and everything else as objects.
        self._as_lists = graph is workflow and "last_link_id" in workflow

    def connect(self, source: Saved, target: Saved, name: str) -> None:
        """Link the source's first output to a new input of the target."""
        output, inputs, number = source["outputs"][0], target.setdefault("inputs", []), self._new_id()
        ends = (number, source["id"], 0, target["id"], len(inputs), output["type"])
        self._write([*self._read(), dict(zip(LINK_FIELDS, ends, strict=True))])
        inputs.append({"name": name, "type": output["type"], "link": number})
        output["links"] = [*(output.get("links") or []), number]

    def remove_input(self, target: Saved, name: str) -> None:
        slot = next((at for at, each in enumerate(target.get("inputs", [])) if each["name"] == name), None)
        if slot is None:
            return
        number = target["inputs"].pop(slot).get("link")
        links = [link for link in self._read() if link["id"] != number]
        for link in links:
            link["target_slot"] -= link["target_id"] == target["id"] and link["target_slot"] > slot
        self._write(links)
        extra = self._graph.get("extra") or {}
        outputs = (output for node in self._graph["nodes"] for output in node.get("outputs", []))
        reroutes = self._graph.get("reroutes") or extra.get("reroutes", [])
        for end in (*outputs, *self._graph.get("inputs", []), *reroutes):
            for numbers in filter(None, (end.get("links"), end.get("linkIds"))):
                numbers[:] = [each for each in numbers if each != number]
        if "linkExtensions" in extra:
            extra["linkExtensions"] = [each for each in extra["linkExtensions"] if each["id"] != number]

    def _read(self) -> list[Saved]:
        return list(map(link_of, self._graph.get("links", [])))

    def _write(self, links: list[Saved]) -> None:
        self._graph["links"] = [[link[name] for name in LINK_FIELDS] if self._as_lists else link for link in links]

    def _new_id(self) -> int:
        """The next link id. A workflow and its subgraphs share one sequence of ids."""
        graphs = [self._workflow, *self._workflow.get("definitions", {}).get("subgraphs", [])]
        counters = [(each["state"], "lastLinkId") if "state" in each else (each, "last_link_id") for each in graphs]
        number = 1 + max(owner.get(name, 0) for owner, name in counters)
        for owner, name in counters:
            owner[name] = number
        return number
