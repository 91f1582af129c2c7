"""ComfyUI's entry point. Workers and the command line import this too, so it needs no ComfyUI."""

from typing import Any

WEB_DIRECTORY = "./web"


async def comfy_entrypoint() -> Any:
    from .nodes import ParallelDiTExtension

    return ParallelDiTExtension()
