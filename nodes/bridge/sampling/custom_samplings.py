"""A `SamplerCustomAdvanced` call, as one of several that may run side by side."""

import copy
from dataclasses import dataclass
from typing import Any

import nodes as comfy_nodes
import torch
from comfy.model_patcher import ModelPatcher

from ....dist_backend.errors import InputError
from ..model.hooks import has_pack_code
from .samplings import own_controls, streams_of
from .variations import SEEDS, Inputs


@dataclass(frozen=True)
class CustomSampling:
    inputs: Inputs

    @property
    def model(self) -> Any:
        return getattr(self.inputs["guider"], "model_patcher", None)

    @property
    def steps(self) -> tuple[int, bool]:
        return len(self.inputs["sigmas"]) - 1, getattr(self.inputs["guider"], "cfg", 1) == 1

    def hindrance(self) -> str | None:
        guider, sampler = self.inputs["guider"], self.inputs["sampler"]
        if has_pack_code([guider, sampler, getattr(sampler, "sampler_function", None)]):
            return "another pack's guider or sampler"
        has_two = sum(isinstance(each, ModelPatcher) for each in vars(guider).values()) > 1
        return "a guider with two models" if has_two else None

    def run(self, model: Any = None) -> Any:
        inputs = self.inputs
        if model is not None:
            # A guider keeps its sampling's state in its own attributes.
            guider, copied = copy.copy(inputs["guider"]), own_controls()
            guider.original_conds = {name: list(map(copied, each)) for name, each in guider.original_conds.items()}
            inputs = inputs | {"guider": guider}
        return comfy_nodes.NODE_CLASS_MAPPINGS["SamplerCustomAdvanced"].execute(**inputs)


def reseeded(noise: Any, step: int, latent: Inputs) -> Any:
    """The noise of the seed that is `step` further on."""
    if not step:
        return noise
    other = copy.copy(noise)
    other.seed = (noise.seed + step) % SEEDS
    if step == 1 and has_pack_code(noise):
        first, second = (streams_of(each.generate_noise(latent))[0] for each in (noise, other))
        if first.any() and torch.equal(first, second):
            raise InputError(
                f"The noise from {type(noise).__name__} stays the same when its seed changes, so the variations would "
                "be copies. Use RandomNoise, or set variations to 1."
            )
    return other
