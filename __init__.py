"""ComfyUI's entry point. Workers and the command line import this too, so it needs no ComfyUI."""

import importlib
import sys
from typing import Any

if sys.version_info < (3, 10):  # noqa: UP036
    raise ImportError(
        f"Parallel DiT needs Python 3.10 or later, and this is {sys.version.split()[0]}. Use a later one."
    )

WEB_DIRECTORY = "./web"


def __getattr__(name: str) -> Any:
    """What programs import. It is loaded on demand, since it brings in diffusers."""
    modules = {
        "parallelise": "pipelines",
        "ParallelConfig": "planning.config",
        "StepCache": "planning.approximations",
        "FastAttention": "planning.approximations",
    }
    if name not in modules:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".dist_backend.{modules[name]}", __name__), name)


async def comfy_entrypoint() -> Any:
    from .nodes.extension import ParallelDiTExtension

    return ParallelDiTExtension()
