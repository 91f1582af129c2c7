"""Converting a workflow to our loaders or back, using this ComfyUI's installed files and nodes."""

from collections.abc import Mapping
from typing import Any

import folder_paths
import nodes as comfy_nodes

from ...dist_backend.errors import InputError
from ...dist_backend.models.families import detect
from ...dist_backend.models.families.record import Family
from ..workflows.convert import Conversion, Host, family_by_name, parallelise, restore
from . import compat

_DIRECTIONS = {"parallel": parallelise, "stock": restore}


def convert(workflow: Mapping[str, Any], to: str, prompt: Mapping[str, Any]) -> Conversion:
    if to not in _DIRECTIONS:
        raise InputError(f'"to" is {to!r:.40}. Set it to {" or ".join(_DIRECTIONS)}.')
    third_party = {
        kind
        for kind, node in list(comfy_nodes.NODE_CLASS_MAPPINGS.items())
        if getattr(node, "RELATIVE_PYTHON_MODULE", "").startswith("custom_nodes")
    }
    try:
        return _DIRECTIONS[to](workflow, Host(_family, third_party, prompt))
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise InputError(f"This is not a workflow as ComfyUI saves it ({error!r:.200}). Save it again.") from None


def _family(loader: str, name: str) -> Family:
    """A file's family: from the loader's own checks if the file is installed, or else from its name."""
    path = folder_paths.get_full_path("diffusion_models" if loader == "UNETLoader" else "checkpoints", name)
    if path is None:
        return family_by_name(loader, name)
    compat.require_supported()
    from .weightless import identify

    return detect(identify(path).header)
