"""The nodes, and their bridge to the workers. They import ComfyUI, which `workflows` and the backend never do."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """The node classes, which are imported on demand because they need ComfyUI."""
    if not name.startswith("ParallelDiT"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".extension", __name__), name)
