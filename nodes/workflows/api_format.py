"""Reading and changing a workflow that is saved in the API's format."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...dist_backend.utils.limits import MAX_WORKFLOW_NODES
from .graph import MODEL, Node, Saved, is_switch, link_up, too_large
from .kinds import APPLY, FORMER, LOADER

# This format has no types. Where the nodes are not installed, a MODEL is told by who makes it or who takes it.
_MAKERS = r"ParallelDiT(Loader|CheckpointLoader|Apply)|\w*CheckpointLoader(Simple|KJ)?|UNETLoader|UnetLoaderGGUF\w*"
_TAKERS = (
    r"KSampler.*|SamplerCustom\w*|\w*Guider|BasicScheduler|LoraLoader\w*|ModelSampling\w*|CFG\w*|ParallelDiT\w*"
    r"|Clown\w*Sampler\w*|FaceDetailer|UltimateSDUpscale\w*"
)
_MODEL_INPUT = r"model(_?\d+|_high|_low|_negative)?|unet"


class ApiWorkflow:
    def __init__(self, workflow: Saved, outputs: Mapping[str, Sequence[str]]) -> None:
        """`outputs` has the types of each installed kind's outputs."""
        if len(workflow) > MAX_WORKFLOW_NODES:
            raise too_large()
        self.prompt, self._outputs = workflow, outputs
        self._last_id = max((int(at) for at in workflow if at.isdecimal()), default=0)
        # By the id of each node that has been taken out, the link that came into it.
        self._removed: dict[str, Any] = {}

    def read(self) -> dict[str, Node]:
        nodes = link_up({at: self._node(saved) for at, saved in self.prompt.items()})
        _find_models(nodes)
        for node in nodes.values():
            node.inputs = {name: (nodes[at].outputs[slot], (at, slot)) for name, (_, (at, slot)) in node.inputs.items()}
        return nodes

    def to_parallel(self, node: Node, kind: str) -> None:
        node.saved["class_type"] = kind

    def to_stock(self, node: Node, kind: str) -> None:
        node.saved["class_type"] = kind
        node.saved["inputs"].pop("config", None)
        if node.saved.get("_meta", {}).pop(FORMER, None) and not node.saved["_meta"]:
            del node.saved["_meta"]

    def replace_loader(self, node: Node, file: str, weight_dtype: str) -> None:
        node.saved.setdefault("_meta", {})[FORMER] = {"type": node.kind, "inputs": node.saved["inputs"]}
        node.saved |= {"class_type": LOADER, "inputs": {"unet_name": file, "weight_dtype": weight_dtype}}

    def former_kind(self, node: Node) -> str | None:
        return node.saved.get("_meta", {}).get(FORMER, {}).get("type")

    def put_back_loader(self, node: Node, values: Saved) -> None:
        former = node.saved["_meta"][FORMER]
        self.to_stock(node, former["type"])
        node.saved["inputs"] = former["inputs"] | values

    def insert_apply(self, at: str, node: Node, slot: int) -> str:
        self._last_id += 1
        added = str(self._last_id)
        self._redirect(node.consumers[slot], (at, slot), [added, 0])
        self.prompt[added] = {"class_type": APPLY, "inputs": {"model": [at, slot]}}
        return added

    def remove_apply(self, at: str, node: Node) -> None:
        self._removed[at] = self.prompt.pop(at)["inputs"].get("model")

    def connect(self, config_at: str, config: Node, target: Node) -> None:
        target.saved["inputs"]["config"] = [config_at, 0]

    def tidy(self) -> None:
        """This format has no subgraphs."""

    def finish(self) -> None:
        """Lead the links past the nodes that have been taken out, all in one pass."""
        for at, node in self.prompt.items():
            for source in filter(None, map(self._source, list(node.get("inputs", {}).values()))):
                if source[0] in self._removed and source[1] == 0:
                    self._redirect([at], source, self._before(source[0]))

    def _before(self, at: str) -> list[object] | None:
        passed, link = [], [at, 0]
        while (source := self._source(link)) and source[0] in self._removed:
            passed.append(source[0])
            # Emptied on the way, so that a circle ends.
            link, self._removed[source[0]] = self._removed[source[0]], None
        self._removed |= dict.fromkeys(passed, link)
        return link

    def _redirect(self, consumers: list[str], old: tuple[str, int], new: list[object] | None) -> None:
        for inputs in (self.prompt[at].get("inputs", {}) for at in consumers if at in self.prompt):
            for name in [name for name, value in inputs.items() if self._source(value) == old]:
                if new:
                    inputs[name] = list(new)
                else:
                    del inputs[name]

    def _source(self, value: object) -> tuple[str, int] | None:
        is_link = isinstance(value, list) and len(value) == 2 and isinstance(value[1], int)
        return (str(value[0]), value[1]) if is_link else None  # type: ignore[index]

    def _node(self, saved: Saved) -> Node:
        kind, inputs = saved["class_type"], saved.get("inputs", {})
        sources = {name: self._source(value) for name, value in inputs.items()}
        links = {name: (_named_type(name), each) for name, each in sources.items() if each and each[0] in self.prompt}
        widgets = [value for name, value in inputs.items() if not sources[name]]
        outputs = dict(enumerate(self._outputs.get(kind) or [MODEL] * bool(re.fullmatch(_MAKERS, kind))))
        return Node(kind, widgets, True, saved, self.prompt, links, saved.get("_meta", {}).get("title"), outputs)


def _named_type(name: str) -> str:
    return "PIPE" if re.search("pipe|ctx|context$", name, re.IGNORECASE) else "*"


def _find_models(nodes: Mapping[str, Node]) -> None:
    """Give the type MODEL to each untyped output that a MODEL flows through."""

    def feeds(node: Node) -> list[tuple[str, int]]:
        pattern = r"on_\w+|any_\d+|input\w*|" * is_switch(node) + _MODEL_INPUT
        return [source for name, (_, source) in node.inputs.items() if re.fullmatch(pattern, name)]

    takers = [node for node in nodes.values() if re.fullmatch(_TAKERS, node.kind)]
    for node in takers:
        for at, slot in feeds(node):
            if nodes[at].outputs[slot] == "*":
                nodes[at].outputs[slot] = MODEL
                takers.append(nodes[at])
    # What is left at a sampler's model input is from a pack's own loader, unless a MODEL leads to it.
    for node in nodes.values():
        if "sampler" in node.kind.lower() and "model" in node.inputs:
            chain = [node.inputs["model"][1]]
            for at, slot in chain:
                chain += [each for each in feeds(nodes[at]) if each not in chain and nodes[at].outputs[slot] == "*"]
            kind = MODEL if any(nodes[at].outputs[slot] == MODEL for at, slot in chain) else "own model"
            for at, slot in chain:
                nodes[at].outputs[slot] = kind if nodes[at].outputs[slot] == "*" else nodes[at].outputs[slot]
