"""Finding where a workflow's models come from."""

import re
from collections.abc import Mapping
from typing import Any

from .graph import MODEL, Node, is_switch
from .kinds import APPLY, HELPERS, OUR_HELPERS, PARALLEL, STOCK

FILE_INPUTS = ("unet_name", "ckpt_name", "vae_name", "model_name", "gguf_name")
EXTENSIONS = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth", ".bin", ".engine")
# The types of links that hold a MODEL among other things.
_BUNDLE = re.compile("PIPE|CONTEXT|BUS|TUPLE")
_OWN_MODEL = re.compile("MODEL$|PIPE(LINE)?$|DIT$", re.IGNORECASE)
_LOADS_A_MODEL = re.compile(r"Load(?!.*VAE).*(Model|DiT)|Model.?Load")
_NO_DENOISER = re.compile("UPSCAL|STYLE|SAM2?_?MODEL|(BASIC|DETAILER)_PIPE|^PIPE$", re.IGNORECASE)


def is_loader(node: Node) -> bool:
    """Whether it is a stock loader of a model, or our counterpart."""
    return (node.kind in PARALLEL or node.kind in STOCK) and node.kind not in (*HELPERS, *OUR_HELPERS)


def model_sources(nodes: Mapping[str, Node]) -> list[str]:
    """The nodes that make a MODEL, and do not only change or unpack one."""
    return [at for at, node in nodes.items() if is_loader(node) or (node.model_slots and _is_source(nodes, node))]


def own_models(nodes: Mapping[str, Node]) -> list[str]:
    """The loaders of wrapper packs, whose samplers take a type of their own in place of a MODEL."""
    samplers = (node for node in nodes.values() if "sampler" in node.kind.lower())
    kinds = {kind for node in samplers for kind, _ in node.inputs.values() if kind != MODEL}
    kinds = {kind for kind in kinds if _OWN_MODEL.search(kind) and not _NO_DENOISER.search(kind)}
    found = [
        at
        for at, node in nodes.items()
        if any(node.outputs[slot] in kinds for slot in node.consumers)
        and not any(kind in (*kinds, MODEL) for kind, _ in node.inputs.values())
        and not _takes(node, kinds)
    ]
    if found or any(node.model_slots or is_loader(node) for node in nodes.values()):
        return found
    # With no MODEL at all, whatever loads a model is named.
    return [at for at, node in nodes.items() if _LOADS_A_MODEL.search(node.kind) and not _NO_DENOISER.search(node.kind)]


def apply_point(nodes: Mapping[str, Node], at: str, slot: int) -> tuple[str, int]:
    """The output that Apply Parallel DiT follows.

    If the MODEL goes only to a switch, that is the switch's, so that the user can still mute the loaders that it skips.
    """
    seen = {at}
    while len(consumers := nodes[at].consumers[slot]) == 1 and consumers[0] not in seen:
        switch = nodes[consumers[0]]
        slots = [each for each in switch.model_slots if each in switch.consumers]
        if not is_switch(switch) or len(slots) != 1 or switch.graph is not nodes[at].graph:
            break
        at, slot = consumers[0], slots[0]
        seen.add(at)
    return at, slot


def file_of(node: Node, inputs: Mapping[str, Any]) -> str | None:
    """The model's file, unless another node chooses it. `inputs` are the node's in the API's format, if known."""
    for name in FILE_INPUTS:
        if name in inputs:
            return inputs[name] if isinstance(inputs[name], str) else None
        if name in node.inputs:
            return None
    values = list(node.widgets.values() if isinstance(node.widgets, dict) else node.widgets)
    files = [each for each in values if isinstance(each, str) and each.lower().endswith(EXTENSIONS)]
    return next(iter(files or [each for each in values[:1] if isinstance(each, str)]), None)


def _takes(node: Node, kinds: set[str]) -> bool:
    """Whether it has such an input, linked or not. Use Everywhere's nodes fill inputs with no link."""
    inputs = node.saved.get("inputs")
    return isinstance(inputs, list) and any(str(each.get("type")) in kinds for each in inputs)


def _is_source(nodes: Mapping[str, Node], node: Node) -> bool:
    if node.kind == APPLY or is_switch(node) or _is_fed(nodes, node):
        return False
    is_unpacker = any(_BUNDLE.search(kind) for kind, _ in node.inputs.values())
    # Some loaders have an input that overrides their model.
    loads = re.search("loader", node.kind, re.IGNORECASE) and not re.search("lora", node.kind, re.IGNORECASE)
    return is_unpacker or not _takes(node, {MODEL}) or bool(loads and "CLIP" in node.outputs.values())


def _is_fed(nodes: Mapping[str, Node], node: Node) -> bool:
    """Whether a MODEL comes in, bare or in a bundle."""
    found, seen = [node], set()
    for each in found:
        for kind, (at, slot) in each.inputs.values():
            if MODEL in (kind, nodes[at].outputs.get(slot)):
                return True
            if _BUNDLE.search(kind) and at not in seen:
                seen.add(at)
                found.append(nodes[at])
    return False
