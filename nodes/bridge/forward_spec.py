"""What may cross from ComfyUI's call to the workers. Anything not listed is refused by name."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...dist_backend.models.families.record import PER_STEP_INPUTS
from .compat import refusal
from .jobs import FAST_ATTENTION, STEP_CACHES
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
# What users know these by.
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
    # Arguments that ComfyUI has already turned into something else.
    spent: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    # The stock nodes that may reach inside it.
    extractors: tuple[Extractor, ...] = ()
    # Entries of ComfyUI's config that mark another model of the same class, with its name.
    not_with: Mapping[str, str] = field(default_factory=dict)
    # (ComfyUI's weightless model, fields, options) -> the arguments of the family's `pack`.
    translate: Callable[[Any, Fields, Fields], Fields] = _unchanged
    # Other methods of the model that need weights.
    entry_points: tuple[str, ...] = ()
    # What `translate` uses of the model.
    helpers: tuple[str, ...] = ()
    # The oldest ComfyUI that is known to compute this model as the workers do, if some older one does not.
    since: tuple[int, int] | None = None

    def prepare(self, model: Any, arguments: Fields) -> tuple[Fields, Fields]:
        """The inputs that change at each step, and those that do not."""
        given = {name: value for name, value in arguments.items() if value is not None and name not in self.spent}
        options = dict(given.pop("transformer_options", {}))
        taken = {name: value for take in self.extractors for name, value in take(given, options).items()}
        unknown = [
            _describe("the input", name, None)
            for name in given
            if name not in ("x", "timestep", "context", *self.fields)
        ]
        unknown += [
            _describe("the option", name, value)
            for name, value in options.items()
            if name not in (*_BOOKKEEPING, STEP_CACHES, FAST_ATTENTION, *self.options) and not _is_empty(value)
        ]
        if unknown:
            raise refusal(unknown)
        inputs = self.translate(model, {"context": None} | given, options) | taken
        return (
            {name: value for name, value in inputs.items() if name in PER_STEP_INPUTS},
            {name: value for name, value in inputs.items() if name not in PER_STEP_INPUTS},
        )


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_empty, value.values()))
    return value is None or (isinstance(value, list) and not value)


def _describe(kind: str, name: str, value: Any) -> str:
    keys = f" [{', '.join(map(str, value))}]" if name.startswith("patches") and isinstance(value, dict) else ""
    return f"{kind} {name}{keys}" + (f" (from {_SOURCES[name]})" if name in _SOURCES else "")


def forward_name(model: Any) -> str:
    """Stock wrappers such as EasyCache run round `_forward`, in the models that have one."""
    return "_forward" if hasattr(model, "_forward") else "forward"


def named_arguments(function: Callable[..., Any]) -> Callable[..., Fields]:
    """A function from the arguments of a call of `function` to all of them by name."""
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
