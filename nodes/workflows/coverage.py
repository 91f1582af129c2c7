"""Whether each template's models, their formats and the nodes on their way to the sampler are supported.

A template names its files and does not hold them, so a model and its format are told from the name.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ...dist_backend.errors import InputError
from ...dist_backend.models.families import all_families
from ...dist_backend.models.families.record import Family
from .graph import Node, downstream, flatten

LOADERS = ("UNETLoader", "CheckpointLoaderSimple", "ImageOnlyCheckpointLoader", "unCLIPCheckpointLoader")
# Detectors and depth estimators that come through the same loaders. They stay on the stock one.
_HELPERS = r"^(sam3|lotus|sdpose|rt_detr)"
_CONTAINERS = (".safetensors", ".sft", ".gguf")
_FORMATS = r"int8_convrot|int8-convrot|int8|nvfp4|mxfp8|fp8_scaled|fp8mixed|fp8|bf16|fp16|fp32|gguf"
# These nodes act outside the model, or only on its weights, and so work with every family.
_AROUND = (
    *("KSampler*", "SamplerCustom*", "*Guider", "*Scheduler", "ModelSampling*", "LoraLoader", "LoraLoaderModelOnly"),
    *("CFGNorm", "CFGZeroStar", "CFGOverride", "APG", "EasyCache", "LazyCache", "*ContextWindowsManual"),
    *("DifferentialDiffusion", "ModelComputeDtype", "TorchCompileModel", "ComfySwitchNode", "GetICLoRAParameters"),
    "ParallelDiT*",
)


@dataclass(frozen=True)
class Verdict:
    name: str
    usage: int
    families: list[str]
    formats: list[str]
    # Empty if it is supported.
    reasons: list[str]


def templates() -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The index entry and the workflow of each template for pictures or videos."""
    try:
        from comfyui_workflow_templates import get_asset_path
    except ImportError:
        raise InputError("The templates are not installed. Run: pip install comfyui-workflow-templates") from None

    def read(name: str) -> Any:
        return json.loads(Path(get_asset_path(name, f"{name}.json")).read_text(encoding="utf-8"))

    groups = (group for group in read("index") if group.get("type") in ("image", "video"))
    for entry in {entry["name"]: entry for group in groups for entry in group["templates"]}.values():
        yield entry, read(entry["name"])


def verdicts() -> list[Verdict]:
    """A verdict for each template that loads a model of its own, most used first."""
    found = (judge(entry["name"], entry.get("usage", 0), workflow) for entry, workflow in templates())
    return sorted(filter(None, found), key=lambda each: (-each.usage, each.name))


def family_of(file: str) -> Family | None:
    return next((family for family in all_families() if re.search(family.files, file, re.IGNORECASE)), None)


def file_name(name: str) -> str:
    return re.split(r"[/\\]", name)[-1]


def unsupported_nodes(nodes: Mapping[str, Node], loader: str, family: Family) -> list[str]:
    """The nodes that act on a loader's model, and are not known to work with its family."""
    allowed = (*_AROUND, *(f"{each}*" for each in family.nodes))
    controls = [at for at, node in nodes.items() if fnmatchcase(node.kind, "ControlNet*Apply*")]
    biases = [at for at, node in nodes.items() if node.kind == "StyleModelApply" and "attn_bias" in node.widgets]
    acting = [*downstream(nodes, loader), *controls, *biases]
    return [at for at in acting if not any(fnmatchcase(nodes[at].kind, each) for each in allowed)]


def judge(name: str, usage: int, workflow: dict[str, Any]) -> Verdict | None:
    """A template's verdict, or None if it loads no model. Bypassed nodes count, since users switch them on."""
    nodes = flatten(workflow)
    files = {at: file_name(node.widgets[0]) for at, node in nodes.items() if node.kind in LOADERS and node.widgets}
    if not files:
        return None
    files = {at: file for at, file in files.items() if not re.search(_HELPERS, file)} or files
    families, reasons = [], []
    for at, file in files.items():
        if (family := family_of(file)) is None:
            reasons.append(f"the model {file}")
            continue
        families.append(family.name)
        reasons += [] if file.endswith(_CONTAINERS) else [f"the format of {file}"]
        reasons += [f"the node {nodes[each].kind}" for each in unsupported_nodes(nodes, at, family)]
    formats = (match[0] if (match := re.search(_FORMATS, file)) else "not named" for file in files.values())
    return Verdict(name, usage, sorted({*families}), sorted({*formats}), sorted({*reasons}))
