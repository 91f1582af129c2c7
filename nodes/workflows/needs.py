"""What a saved workflow would load, and at which size it samples, as far as its own values show."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .formats import open_workflow
from .graph import Node, Saved
from .sources import EXTENSIONS, model_sources

_MAKES_A_LATENT = re.compile(r"Empty\w*Latent|(Image|Frame|Vace|Control|Animate)ToVideo")
# The editor saves values without their names. These are the names of the first ones.
_WIDGETS = {
    "KSampler": ("seed", "", "steps", "cfg"),
    "KSamplerAdvanced": ("add_noise", "noise_seed", "", "steps", "cfg"),
    "SamplerCustom": ("add_noise", "noise_seed", "", "cfg"),
    "CFGGuider": ("cfg",),
}
_WIDGETS["ParallelDiTSampler"] = _WIDGETS["KSampler"]


class Needs(NamedTuple):
    # Files, by the names that ComfyUI lists.
    models: list[str]
    encoders: list[str]
    vaes: list[str]
    # Those of `width`, `height`, `frames` and `batch` that it shows. With CFG, the batch has twice the rows.
    sizes: dict[str, int]


def needs_of(workflow: Saved) -> Needs:
    nodes = open_workflow(workflow, {}).read()
    active = [node for node in nodes.values() if node.is_active]
    latent = next(
        (found for node in active if _MAKES_A_LATENT.search(node.kind) and "width" in (found := _values(node))), {}
    )
    sizes = {
        name: latent[key]
        for name, key in (("width", "width"), ("height", "height"), ("frames", "length"))
        if key in latent
    }
    has_cfg = any(_values(node).get("cfg", 1) > 1 for node in active)
    sizes["batch"] = latent.get("batch_size", 1) * (1 + has_cfg)
    return Needs(
        _files(node for at in model_sources(nodes) if (node := nodes[at]).is_active),
        _files(node for node in active if re.search("CLIPLoader|TextEncoderLoader", node.kind)),
        _files(node for node in active if "VAELoader" in node.kind),
        {name: max(1, int(each)) for name, each in sizes.items()},
    )


def _files(nodes: Iterable[Node]) -> list[str]:
    values = (
        each for node in nodes for each in (node.widgets.values() if isinstance(node.widgets, dict) else node.widgets)
    )
    return list(dict.fromkeys(each for each in values if isinstance(each, str) and each.lower().endswith(EXTENSIONS)))


def _values(node: Node) -> dict[str, float]:
    """Its numbers, by name."""
    named: Mapping[str, Any] = (
        node.saved["inputs"] if "class_type" in node.saved and "inputs" in node.saved else node.widgets
    )
    if not isinstance(named, dict):
        names: Sequence[str] = _WIDGETS.get(node.kind, ())
        if _MAKES_A_LATENT.search(node.kind) and "Audio" not in node.kind:
            names = ("width", "height", *["length"] * (len(named) > 3), "batch_size")
        named = dict(zip(names, named, strict=False))
    return {name: each for name, each in named.items() if type(each) in (int, float) and 0 <= each < 2**31}
