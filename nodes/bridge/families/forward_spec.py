"""Which arguments and options of ComfyUI's model call are sent to the workers. Any other is refused by name."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ....dist_backend.models.families.record import PER_STEP_INPUTS
from ..compat import refusal
from ..jobs import FAST_ATTENTION, STEP_CACHES
from .stock_options import Extractor, Fields

# Options that samplers and wrappers keep for themselves. No model's computation reads them.
_BOOKKEEPING = (
    "callbacks",
    "cond_or_uncond",
    "context_window",
    "easycache",
    "prefetch_dynamic_vbars",
    "sample_sigmas",
    "sigmas",
    "uuids",
    "wrappers",
)
# The node or feature behind each input or option, to name in a refusal.
_SOURCES = {
    "attention_mask": "StyleModelApply's attn_bias",
    "control": "ControlNet",
    "optimized_attention_override": "an attention backend node",
    "patches": "a model patch, such as NAGuidance",
    "patches_replace": "a node that replaces blocks, such as SkipLayerGuidanceDiT",
    "ref_latents": "ReferenceLatent",
    "rope_options": "ScaleROPE",
    "stg_self_attn_blocks": "LTXVSpatioTemporalGuidance",
}


def _unchanged(model: Any, fields: Fields, options: Fields) -> Fields:
    return fields


@dataclass(frozen=True)
class ForwardSpec:
    # Arguments of the model's `_forward` to send, besides x, timestep and context.
    fields: tuple[str, ...]
    # Arguments to drop, because ComfyUI has already used them or its model ignores them.
    spent: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    # Functions that turn the supported stock nodes' changes to the model into plain inputs.
    extractors: tuple[Extractor, ...] = ()
    # Keys of ComfyUI's config that mark an unsupported model of the same class, each with that model's name.
    not_with: Mapping[str, str] = field(default_factory=dict)
    # (ComfyUI's weightless model, fields, options) -> the arguments of the family's `pack`.
    translate: Callable[[Any, Fields, Fields], Fields] = _unchanged
    # Other methods of the model that need weights.
    entry_points: tuple[str, ...] = ()
    # The model's attributes that `translate` uses. The loader checks that they exist.
    helpers: tuple[str, ...] = ()
    # The oldest ComfyUI that is known to compute this model as the workers do, if some older one does not.
    since: tuple[int, int] | None = None

    def prepare(self, model: Any, arguments: Fields, may_read: Callable[[str], bool] = bool) -> tuple[Fields, Fields]:
        """Split a call into the inputs that change at each step and those that do not.

        Raises `UnsupportedError` for an unknown input, and for an unknown option that the model's code `may_read`.
        """
        given = {name: value for name, value in arguments.items() if value is not None and name not in self.spent}
        options = dict(given.pop("transformer_options", {}))
        taken = {name: value for take in self.extractors for name, value in take(given, options).items()}
        known = ("x", "timestep", "context", *self.fields)
        unknown = [_describe("the input", name, None) for name in given if name not in known]
        unknown += [
            _describe("the option", name, value)
            for name, value in options.items()
            if name not in (*_BOOKKEEPING, STEP_CACHES, FAST_ATTENTION, *self.options)
            and may_read(name)
            and not _is_empty(value)
        ]
        if unknown:
            raise refusal(unknown)
        inputs = self.translate(model, {"context": None} | given, options) | taken
        per_step = {name: value for name, value in inputs.items() if name in PER_STEP_INPUTS}
        return per_step, {name: value for name, value in inputs.items() if name not in PER_STEP_INPUTS}


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_empty, value.values()))
    return value is None or (isinstance(value, list) and not value)


def _describe(kind: str, name: str, value: Any) -> str:
    keys = f" [{', '.join(map(str, value))}]" if name.startswith("patches") and isinstance(value, dict) else ""
    return f"{kind} {name}{keys}" + (f" (from {_SOURCES[name]})" if name in _SOURCES else "")


def forward_name(model: Any) -> str:
    """The method to replace: `_forward` if the model has one, so that stock wrappers such as EasyCache still run."""
    return "_forward" if hasattr(model, "_forward") else "forward"


def named_arguments(function: Callable[..., Any]) -> Callable[..., Fields]:
    """Make a function that takes the same arguments as `function`, and returns them as a dict by name."""
    signature = inspect.signature(function)
    rest = [name for name, each in signature.parameters.items() if each.kind is each.VAR_KEYWORD]

    def bind(*args: Any, **kwargs: Any) -> Fields:
        arguments = signature.bind(*args, **kwargs).arguments
        for name in rest:
            arguments.update(arguments.pop(name, {}))
        if "timesteps" in arguments:
            arguments["timestep"] = arguments.pop("timesteps")
        return arguments

    return bind
