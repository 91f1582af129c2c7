"""Installed in the benchmark's server, in place of a text encoder and a saver."""

from typing import Any, ClassVar

import torch


class BenchInputs:
    RETURN_TYPES, FUNCTION = ("CONDITIONING", "LATENT"), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"path": ("STRING",)}}

    def run(self, path: str) -> tuple[Any, Any]:
        latent, text = torch.load(path, weights_only=True)
        return [[text, {}]], {"samples": latent}


class BenchOutput:
    RETURN_TYPES: ClassVar[tuple[str, ...]] = ()
    FUNCTION, OUTPUT_NODE = "run", True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"latent": ("LATENT",)}}

    def run(self, latent: Any) -> tuple[()]:
        return ()


NODE_CLASS_MAPPINGS = {"BenchInputs": BenchInputs, "BenchOutput": BenchOutput}
