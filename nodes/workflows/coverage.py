"""Which way each of ComfyUI's templates runs: on the family engine, on the ComfyUI engine, or as stock.

A template names its files and does not hold them, so a model and its format are told from the name.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...dist_backend.errors import InputError
from .forecast import COMFYUI, FAMILY, STOCK, beyond_family, by_name, family_of, file_name, is_detector
from .graph import flatten

__all__ = ["LOADERS", "Verdict", "family_of", "judge", "templates", "verdicts"]

LOADERS = ("UNETLoader", "CheckpointLoaderSimple", "ImageOnlyCheckpointLoader", "unCLIPCheckpointLoader")
_FORMATS = r"int8_convrot|int8-convrot|int8|nvfp4|mxfp8|fp8_scaled|fp8mixed|fp8|bf16|fp16|fp32|gguf"
# The families whose class is missing from the ComfyUI that the tests run against.
_NEWER_FAMILIES = ("Qwen-Image 2.1",)


@dataclass(frozen=True)
class Verdict:
    name: str
    usage: int
    families: list[str]
    formats: list[str]
    # Why it runs as stock. Empty if it runs in parallel.
    reasons: list[str]
    # The slowest way that any of its models takes.
    way: str
    # What takes it from the family engine to the ComfyUI engine.
    beyond_family: list[str]
    # Whether the way is only inferred, because the tests run no tiny model of its class in ComfyUI.
    inferred: bool


def templates(folder: Path | None = None) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The index entry and the workflow of each template for pictures or videos: those in `folder`, or installed."""

    def read(name: str) -> Any:
        path = folder / f"{name}.json" if folder else _installed(name)
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is not JSON ({error}). Get the templates again.") from None

    groups = (group for group in read("index") if group.get("type") in ("image", "video"))
    for entry in {entry["name"]: entry for group in groups for entry in group["templates"]}.values():
        yield entry, read(entry["name"])


def _installed(name: str) -> Path:
    try:
        from comfyui_workflow_templates import get_asset_path
    except ImportError:
        raise InputError("The templates are not installed. Run: pip install comfyui-workflow-templates") from None
    return Path(get_asset_path(name, f"{name}.json"))


def verdicts(folder: Path | None = None) -> list[Verdict]:
    """A verdict for each template that loads a model of its own, most used first."""
    found = (judge(entry["name"], entry.get("usage", 0), workflow) for entry, workflow in templates(folder))
    return sorted(filter(None, found), key=lambda each: (-each.usage, each.name))


def judge(name: str, usage: int, workflow: dict[str, Any]) -> Verdict | None:
    """A template's verdict, or None if it loads no model. Bypassed nodes count, since users switch them on."""
    nodes = flatten(workflow)
    files = {at: file_name(node.widgets[0]) for at, node in nodes.items() if node.kind in LOADERS and node.widgets}
    if not files:
        return None
    files = {at: file for at, file in files.items() if not is_detector(file)} or files
    families, reasons, beyond, inferred = set(), set(), set(), False
    for at, file in files.items():
        found = by_name(nodes, at, file)
        if found.reason:
            reasons.add(f"{file}: {found.reason}")
        elif found.family:
            families.add(found.family.name)
            beyond |= {f"the node {nodes[each].kind}" for each in beyond_family(nodes, at, found.family)}
            inferred |= found.family.name in _NEWER_FAMILIES
        else:
            beyond.add(f"the model {found.model_class or file}")
            inferred |= found.model_class is None
    formats = {match[0] if (match := re.search(_FORMATS, file)) else "not named" for file in files.values()}
    way = STOCK if reasons else COMFYUI if beyond else FAMILY
    return Verdict(
        name, usage, sorted(families), sorted(formats), sorted(reasons), way, sorted(beyond), inferred and not reasons
    )
