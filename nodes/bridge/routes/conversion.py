"""Converting a workflow to our loaders or back, using this ComfyUI's installed files and nodes."""

import functools
from collections.abc import Mapping
from typing import Any

import folder_paths
import nodes as comfy_nodes

from ....dist_backend.errors import InputError
from ....dist_backend.weights.files import read_header
from ...workflows import forecast
from ...workflows.convert import Conversion, Host, parallelise, restore
from ...workflows.forecast import Forecast
from ..files.listing import find_diffusion_model


def convert(workflow: Mapping[str, Any], to: str, prompt: Mapping[str, Any], config: object = None) -> Conversion:
    if to not in ("parallel", "stock"):
        raise InputError(f'"to" is {to!r:.40}. Set it to parallel or stock.')
    used = {node.get("class_type") for node in _nodes_of(workflow)}
    outputs = {kind: _outputs(node) for kind, node in list(comfy_nodes.NODE_CLASS_MAPPINGS.items()) if kind in used}
    host = Host(functools.cache(_inspect), prompt, dict(comfy_nodes.NODE_DISPLAY_NAME_MAPPINGS), outputs)
    if to == "stock":
        return restore(workflow, host)
    return parallelise(workflow, host, None if config is None else str(config))


def _nodes_of(workflow: object) -> list[dict[str, Any]]:
    """Those of a workflow in the API's format, which alone lacks its links' types."""
    values = workflow.values() if isinstance(workflow, dict) else ()
    return [each for each in values if isinstance(each, dict) and isinstance(each.get("class_type"), str)]


def _outputs(node: Any) -> list[str]:
    kinds = (str(each) if isinstance(each, str) else "COMBO" for each in getattr(node, "RETURN_TYPES", ()))
    return ["*" if each == "COMFY_MATCHTYPE_V3" else each for each in kinds]


def _path(loader: str, name: str) -> str | None:
    if "checkpoint" in loader.lower():
        return folder_paths.get_full_path("checkpoints", name)
    try:
        return find_diffusion_model(name)
    except InputError:
        return None


def _inspect(loader: str, name: str) -> Forecast | None:
    """For an installed file. Raises if our loaders could not read its header."""
    if forecast.is_pickled(name) or (path := _path(loader, name)) is None:
        return None
    read_header(path)
    return Forecast(is_from_header=True)
