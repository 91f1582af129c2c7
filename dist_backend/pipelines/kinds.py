"""The supported pipelines, and how each one's transformer call is translated into its model family's inputs."""

import enum
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from einops import rearrange
from torch import Tensor

from ..errors import InputError


class Guidance(enum.Enum):
    NONE = enum.auto()
    # The negative prompt's rows, and then the prompt's.
    ONE_BATCH = enum.auto()
    # The prompt, and then the negative prompt. The pipeline reads neither result before it has both.
    TWO_CALLS = enum.auto()


@dataclass(frozen=True)
class Forward:
    # The family's inputs: those with a row for each picture, and any others.
    rows: dict[str, Tensor | None]
    shared: dict[str, Any]
    # The shape of what the pipeline expects, and how to get it from the family's result.
    shape: tuple[int, ...]
    finish: Callable[[Tensor], Tensor] = lambda result: result


def _pixart(
    config: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    added_cond_kwargs: Mapping[str, Tensor | None],
    encoder_attention_mask: Tensor | None = None,
) -> Forward:
    rows = {
        "x": hidden_states,
        "timestep": timestep.float(),
        "context": encoder_hidden_states,
        "text_mask": encoder_attention_mask,
        "c_size": added_cond_kwargs["resolution"],
        "c_ar": added_cond_kwargs["aspect_ratio"],
    }
    span = config.sample_size // 2 / (config.interpolation_scale or max(config.sample_size // 64, 1))
    shape = len(hidden_states), 8, *hidden_states.shape[2:]
    # The pipeline throws the second half away, which would be a variance.
    return Forward(rows, {"span": span}, shape, lambda result: torch.cat([result, torch.zeros_like(result)], dim=1))


def _flux(
    config: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    pooled_projections: Tensor,
    guidance: Tensor | None,
    img_ids: Tensor,
    txt_ids: Tensor,
) -> Forward:
    """The tokens are laid out as one long row of patches, with their own positions. The text's are all zero."""
    rows = {
        "x": rearrange(hidden_states, "b n (c y x) -> b c y (n x)", y=2, x=2),
        "timestep": timestep.float(),
        "context": encoder_hidden_states,
        "y": pooled_projections,
        "guidance": guidance,
    }
    shape = *hidden_states.shape[:2], config.out_channels or config.in_channels
    return Forward(
        rows, {"places": img_ids.float()}, shape, lambda result: rearrange(result, "b c y (n x) -> b n (c y x)", x=2)
    )


def _wan(
    config: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states_image: Tensor | None = None,
) -> Forward:
    # A first and a last frame come as two rows.
    image, batch = encoder_hidden_states_image, len(hidden_states)
    rows = {
        "x": hidden_states,
        "timestep": timestep.float(),
        "context": encoder_hidden_states,
        "clip_fea": None if image is None else image.reshape(batch, -1, image.shape[-1]),
    }
    return Forward(rows, {}, (batch, config.out_channels, *hidden_states.shape[2:]))


def _flux_guidance(arguments: Mapping[str, Any]) -> Guidance:
    embedded = all(arguments[f"negative_{each}_embeds"] is not None for each in ("prompt", "pooled_prompt"))
    has_negative = embedded or arguments["negative_prompt"] is not None
    return Guidance.TWO_CALLS if has_negative and arguments["true_cfg_scale"] > 1 else Guidance.NONE


def _above_one(kind: Guidance) -> Callable[[Mapping[str, Any]], Guidance]:
    return lambda arguments: kind if arguments["guidance_scale"] > 1 else Guidance.NONE


@dataclass(frozen=True)
class Kind:
    # The names of diffusers' classes.
    pipelines: tuple[str, ...]
    translate: Callable[..., Forward]
    # Reads the kind of guidance from the arguments of the pipeline's call.
    guidance: Callable[[Mapping[str, Any]], Guidance]

    def forward(self, config: Any, *args: Any, **kwargs: Any) -> Forward:
        known = inspect.signature(self.translate).parameters
        unknown = {name: value for name, value in kwargs.items() if name not in known}
        if given := [name for name, value in unknown.items() if isinstance(value, Tensor) or value]:
            raise InputError(f"Parallel DiT does not support the transformer's {given[0]}. Leave it out.")
        return self.translate(config, *args, **{name: value for name, value in kwargs.items() if name in known})


KINDS = (
    Kind(("PixArtAlphaPipeline", "PixArtSigmaPipeline"), _pixart, _above_one(Guidance.ONE_BATCH)),
    Kind(("FluxPipeline", "FluxImg2ImgPipeline", "FluxKontextPipeline"), _flux, _flux_guidance),
    Kind(("WanPipeline", "WanImageToVideoPipeline"), _wan, _above_one(Guidance.TWO_CALLS)),
)


def kind_called(name: object) -> Kind:
    for kind in KINDS:
        if name in kind.pipelines:
            return kind
    known = ", ".join(each for kind in KINDS for each in kind.pipelines)
    raise InputError(f"Parallel DiT does not support the pipeline {name!s:.80}. Use one of {known}.")


def kind_of(pipeline: Any) -> Kind:
    """A pipeline's `Kind`. A subclass is accepted if it does not override `__call__`, the sampling loop."""
    owner = next((each for each in type(pipeline).__mro__ if "__call__" in vars(each)), type(pipeline))
    is_stock = getattr(diffusers, owner.__name__, None) is owner
    return kind_called(owner.__name__ if is_stock else f"{owner.__module__}.{owner.__name__}")
