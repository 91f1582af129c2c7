"""Small workflows in the editor's format, built a node at a time."""

import copy

from comfyui_parallel_dit.nodes.workflows.graph import LINK_FIELDS, flatten

FLUX, CONFIG = "flux1-dev.safetensors", "PARALLEL_DIT_CONFIG"
_SAVED = ("title", "mode", "pos", "size", "inputs")
_WIDGETS = {
    "UnetLoaderGGUFAdvanced": "unet_name dequant_dtype patch_dtype patch_on_device",
    "DiffusionModelLoaderKJ": "model_name weight_dtype compute_dtype patch_cublaslinear sage_attention "
    "enable_fp16_accumulation",
}


class Graph:
    def __init__(self, root=None, name=None):
        self.saved = {"nodes": [], "links": []}
        self.saved |= {"id": name, "state": {}, "inputs": [], "outputs": []} if root else {}
        self._root = root or self.saved
        self.saved |= {} if root else {"last_node_id": 0, "last_link_id": 0}

    def subgraph(self, name):
        inside = Graph(self._root, name)
        self._root.setdefault("definitions", {"subgraphs": []})["subgraphs"].append(inside.saved)
        return inside

    def add(self, kind, *widgets, makes="MODEL", **more):
        """A keyword that is not a saved field is an input, and its value the node that feeds it."""
        node = {"id": self._next("last_node_id", "lastNodeId"), "type": kind, "properties": {}, "inputs": []}
        node |= {"outputs": [{"name": makes, "type": makes, "links": []}] * bool(makes)}
        node |= {"widgets_values": list(widgets)} | {name: more.pop(name) for name in _SAVED if name in more}
        for name, source in more.items():
            number, output = self._next("last_link_id", "lastLinkId"), source["outputs"][0]
            link = [number, source["id"], 0, node["id"], len(node["inputs"]), output["type"]]
            self.saved["links"].append(dict(zip(LINK_FIELDS, link, strict=True)) if "state" in self.saved else link)
            node["inputs"].append({"name": name, "type": output["type"], "link": number})
            output["links"].append(number)
        self.saved["nodes"].append(node)
        return node

    def as_api(self):
        def inputs(node):
            values = zip(_WIDGETS.get(node.kind, "unet_name").split(), node.widgets, strict=False)
            return dict(values) | {name: list(source) for name, (_, source) in node.inputs.items()}

        return {at: {"class_type": node.kind, "inputs": inputs(node)} for at, node in flatten(self.saved).items()}

    @staticmethod
    def uncounted(workflow):
        """Without the subgraphs' own copies of the counters of ids."""
        workflow = copy.deepcopy(workflow)
        for each in workflow["definitions"]["subgraphs"]:
            del each["state"]
        return workflow

    def _next(self, counter, in_subgraphs):
        self._root[counter] += 1
        self.saved.get("state", {})[in_subgraphs] = self._root[counter]
        return self._root[counter]


def chain(*kinds, file=FLUX):
    """A loader, and nodes that each take the model of the one before."""
    graph = Graph()
    node = graph.add(kinds[0], file)
    for kind in kinds[1:]:
        node = graph.add(kind, model=node)
    return graph.saved
