"""Whether each of ComfyUI's templates runs in parallel or as stock.

A template names its files and does not hold them, so a model and its format are told from the name.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...dist_backend.errors import InputError
from .forecast import by_name, file_name, is_detector
from .graph import flatten

LOADERS = ("UNETLoader", "CheckpointLoaderSimple", "ImageOnlyCheckpointLoader", "unCLIPCheckpointLoader")
_FORMATS = r"int8_convrot|int8-convrot|int8|nvfp4|mxfp8|fp8_scaled|fp8mixed|fp8|bf16|fp16|fp32|gguf"
# The models whose class is missing from the ComfyUI that the tests run against.
_NEWER = ("Qwen-Image 2.1",)


@dataclass(frozen=True)
class Verdict:
    name: str
    usage: int
    models: list[str]
    formats: list[str]
    # Why it runs as stock. Empty if it runs in parallel.
    reasons: list[str]
    # Whether that is only inferred, because the tests run no tiny model of its class in ComfyUI.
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
    found = {file: by_name(nodes, at, file) for at, file in files.items()}
    reasons = sorted(f"{file}: {each.reason}" for file, each in found.items() if each.reason)
    models = sorted({each.model or file for file, each in found.items() if not each.reason})
    formats = {match[0] if (match := re.search(_FORMATS, file)) else "not named" for file in files.values()}
    inferred = not reasons and any(each.model in (None, *_NEWER) for each in found.values())
    return Verdict(name, usage, models, sorted(formats), reasons, inferred)
