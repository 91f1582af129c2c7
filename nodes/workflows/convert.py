"""Swapping a saved workflow's stock loaders for ours, and back. Nothing else in it changes."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...dist_backend.errors import InputError, name_some
from ...dist_backend.models.families.record import Family
from .coverage import family_of, file_name, unsupported_nodes
from .formats import open_workflow
from .graph import Node, downstream

PARALLEL = {
    "UNETLoader": "ParallelDiTLoader",
    "CheckpointLoaderSimple": "ParallelDiTCheckpointLoader",
    "VAELoader": "ParallelDiTVAELoader",
}
STOCK = {ours: stock for stock, ours in PARALLEL.items()}
_FILE_INPUTS = ("unet_name", "ckpt_name", "vae_name")
_NEED_OUR_LOADER = ("ParallelDiTStepCache", "ParallelDiTFastAttention")
_OTHER_LOADERS = ("ImageOnlyCheckpointLoader", "unCLIPCheckpointLoader", "CheckpointLoader", "DiffusersLoader")


def family_by_name(loader: str, name: str) -> Family:
    family = family_of(file_name(name))
    if family is None or not name.endswith((".safetensors", ".sft")):
        raise InputError(f"{name} is not installed, and its name is not that of a model that Parallel DiT supports.")
    return family


@dataclass(frozen=True)
class Host:
    """What a running ComfyUI knows besides the saved workflow."""

    # (a stock loader's kind, its file) -> the family, or an `InputError` that says why it is not supported.
    family: Callable[[str, str], Family] = family_by_name
    # The kinds of nodes that come from other packs. They get a caution, and do not stop a conversion.
    third_party: Collection[str] = ()
    # The workflow in the API's format, which has the values that a subgraph's instance sets from outside.
    prompt: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Remark:
    # The node's id in the API's format.
    node: str
    title: str
    file: str
    text: str = ""


@dataclass
class Conversion:
    workflow: dict[str, Any]
    changed: list[Remark] = field(default_factory=list)
    kept: list[Remark] = field(default_factory=list)


def parallelise(workflow: Mapping[str, Any], host: Host | None = None) -> Conversion:
    host, result = host or Host(), Conversion(copy.deepcopy(dict(workflow)))
    opened = open_workflow(result.workflow)
    nodes, prompt = opened.nodes, opened.prompt or host.prompt

    def check_model(at: str, name: str | None) -> str:
        if nodes[at].kind not in PARALLEL:
            raise InputError("Parallel DiT has no loader to take its place.")
        if name is None:
            raise InputError("Another node chooses its file, so the model is not known yet.")
        family = host.family(nodes[at].kind, name)
        others = [nodes[each] for each in unsupported_nodes(nodes, at, family)]
        refused = sorted({each.kind for each in others if each.is_active and each.kind not in host.third_party})
        if refused:
            raise InputError(f"Parallel DiT does not support {name_some(refused)} with {family.name}.")
        unsure = sorted({each.kind for each in others})
        return f"If {name_some(unsure)} changes the model's insides, a run will be refused." if unsure else ""

    def check_vae(at: str, name: str | None) -> str:
        kinds = [nodes[each.node].kind for each in result.changed] + [n.kind for n in nodes.values() if n.kind in STOCK]
        if all("VAE" in kind for kind in kinds):
            raise InputError("No model of this workflow runs on the workers.")
        return ""

    model_loaders = ("UNETLoader", "CheckpointLoaderSimple", *_OTHER_LOADERS)
    for kinds, check in ((model_loaders, check_model), (["VAELoader"], check_vae)):
        for node in _passing(nodes, kinds, check, prompt, result):
            opened.to_parallel(node, PARALLEL[node.kind])
    return result


def restore(workflow: Mapping[str, Any], host: Host | None = None) -> Conversion:
    host, result = host or Host(), Conversion(copy.deepcopy(dict(workflow)))
    opened = open_workflow(result.workflow)
    nodes, prompt = opened.nodes, opened.prompt or host.prompt

    def check(at: str, name: str | None) -> str:
        after = {nodes[each].kind for each in downstream(nodes, at) if nodes[each].is_active}
        if needing := sorted(after.intersection(_NEED_OUR_LOADER)):
            raise InputError(f"{needing[0]} needs this loader. Remove or bypass that node first.")
        is_stock_file = name is None or name.lower().endswith((".safetensors", ".sft"))
        if nodes[at].kind == "ParallelDiTLoader" and not is_stock_file:
            raise InputError("The stock loader reads neither GGUF files nor folders.")
        return "Its config was disconnected." if "config" in nodes[at].inputs else ""

    for node in _passing(nodes, STOCK, check, prompt, result):
        opened.to_stock(node, STOCK[node.kind])
    return result


def _passing(
    nodes: Mapping[str, Node],
    kinds: Collection[str],
    check: Callable[[str, str | None], str],
    prompt: Mapping[str, Any],
    result: Conversion,
) -> Iterator[Node]:
    """The loaders that pass `check`, which returns a caution or raises the reason. Each goes into the report.

    A subgraph's instances share one saved loader, so it must pass in all of them.
    """
    instances: dict[int, list[str]] = {}
    for at, node in nodes.items():
        if node.kind in kinds:
            instances.setdefault(id(node.saved), []).append(at)
    for node_ids in instances.values():
        node, remarks = nodes[node_ids[0]], []
        title = node.title or node.kind
        try:
            for at in node_ids:
                name = _file_of(node, prompt.get(at, {}).get("inputs", {}))
                remarks.append(Remark(at, title, name or "", check(at, name)))
        except InputError as error:
            result.kept.append(Remark(at, title, name or "", str(error)))
        else:
            result.changed.append(max(remarks, key=lambda each: len(each.text)))
            yield node


def _file_of(node: Node, inputs: Mapping[str, Any]) -> str | None:
    saved = node.widgets[0] if isinstance(node.widgets, list) and node.widgets else None
    name = next((inputs[key] for key in _FILE_INPUTS if key in inputs), saved)
    return name if isinstance(name, str) else None
