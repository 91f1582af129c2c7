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

from ..errors import InputError
from ..families import all_families
from ..families.record import Family
from .graph import Node, flatten

LOADERS = ("UNETLoader", "CheckpointLoaderSimple", "ImageOnlyCheckpointLoader", "unCLIPCheckpointLoader")
# Detectors and depth estimators that come through the same loaders. They stay on the stock one.
_HELPERS = r"^(sam3|lotus|sdpose|rt_detr)"
_CONTAINERS = (".safetensors", ".sft", ".gguf")
_FORMATS = r"int8_convrot|int8-convrot|int8|nvfp4|mxfp8|fp8_scaled|fp8mixed|fp8|bf16|fp16|fp32|gguf"
# These act round the model, or only on its weights, and so work with every family.
_AROUND = (
    *("KSampler*", "SamplerCustom*", "*Guider", "*Scheduler", "ModelSampling*", "LoraLoader", "LoraLoaderModelOnly"),
    *("CFGNorm", "CFGZeroStar", "CFGOverride", "APG", "EasyCache", "LazyCache", "*ContextWindowsManual"),
    *("DifferentialDiffusion", "ModelComputeDtype", "TorchCompileModel", "ComfySwitchNode", "GetICLoRAParameters"),
)


@dataclass(frozen=True)
class Verdict:
    name: str
    usage: int
    families: list[str]
    formats: list[str]
    # Empty if it is supported.
    reasons: list[str]


def templates() -> Iterator[tuple[Mapping[str, Any], Mapping[str, Any]]]:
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
    """Of the templates that load a model of their own, most used first."""
    found = (judge(entry["name"], entry.get("usage", 0), workflow) for entry, workflow in templates())
    return sorted(filter(None, found), key=lambda each: (-each.usage, each.name))


def family_of(file: str) -> Family | None:
    return next((family for family in all_families() if re.search(family.files, file, re.IGNORECASE)), None)


def judge(name: str, usage: int, workflow: Mapping[str, Any]) -> Verdict | None:
    """Bypassed nodes count too, since they are there to be switched on."""
    nodes = flatten(workflow)
    files = {
        at: re.split(r"[/\\]", node.widgets[0])[-1]
        for at, node in nodes.items()
        if node.kind in LOADERS and node.widgets
    }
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
        allowed = (*_AROUND, *(f"{each}*" for each in family.nodes))
        kinds = [
            *_downstream(nodes, at),
            *(each.kind for each in nodes.values() if each.kind.startswith("ControlNet") and "Apply" in each.kind),
        ]
        reasons += [f"the node {kind}" for kind in kinds if not any(fnmatchcase(kind, each) for each in allowed)]
    if any(node.kind == "StyleModelApply" and "attn_bias" in node.widgets for node in nodes.values()):
        reasons.append("StyleModelApply's attn_bias")
    formats = (match[0] if (match := re.search(_FORMATS, file)) else "not named" for file in files.values())
    return Verdict(name, usage, sorted({*families}), sorted({*formats}), sorted({*reasons}))


def _downstream(nodes: Mapping[str, Node], start: str) -> Iterator[str]:
    """The kinds of the nodes that a loader's MODEL reaches."""
    for at, node in nodes.items():
        if any(kind == "MODEL" and source[0] == start for kind, source in node.inputs.values()):
            yield node.kind
            yield from _downstream(nodes, at)
