"""What may cross from ComfyUI's call to the workers, for each family. Anything not listed is refused by name."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...dist_backend.families.record import CHANGING
from .jobs import FAST_ATTENTION, STEP_CACHES
from .remote import refusal

Fields = dict[str, Any]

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
    "keyframe_idxs": "LTXVAddGuide",
    "optimized_attention_override": "an attention backend node",
    "patches": "a model patch",
    "patches_replace": "a node that replaces blocks, such as SkipLayerGuidanceDiT",
    "rope_options": "ScaleROPE",
}


def _unchanged(model: Any, fields: Fields, options: Fields) -> Fields:
    return fields


@dataclass(frozen=True)
class Crossing:
    # Arguments of the model's `_forward` to send, besides x, timestep and context.
    fields: tuple[str, ...]
    # Arguments that ComfyUI has already turned into something else.
    spent: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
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
        options = given.pop("transformer_options", {})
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
        inputs = self.translate(model, {"context": None} | given, options)
        return (
            {name: value for name, value in inputs.items() if name in CHANGING},
            {name: value for name, value in inputs.items() if name not in CHANGING},
        )


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_empty, value.values()))
    return value is None or (isinstance(value, list) and not value)


def _describe(kind: str, name: str, value: Any) -> str:
    keys = f" [{', '.join(map(str, value))}]" if name.startswith("patches") and isinstance(value, dict) else ""
    return f"{kind} {name}{keys}" + (f" (from {_SOURCES[name]})" if name in _SOURCES else "")


def _ltx_inputs(model: Any, fields: Fields, options: Fields) -> Fields:
    x, timestep = fields.pop("x"), [fields.pop("timestep"), fields.pop("a_timestep")]
    return fields | {"x": x if isinstance(x, list) else [x], "timestep": timestep}


_MINIMAX_SHIFTS = ("minimax_h3_sigma_shift_video", "minimax_h3_sigma_shift_audio")
_MINIMAX_PAYLOAD = (
    "audio_cond_noise_aug",
    "audio_scale",
    "cond_audio_latents",
    "cond_video_latents",
    "keyframes",
    "layout",
    "refs",
    "seed",
    "text_token_tags",
    "visual_cond_noise_aug",
)


def _minimax_inputs(model: Any, fields: Fields, options: Fields) -> Fields:
    """The sequence's layout and the noised keyframes need no weights, so ComfyUI's own helpers make them."""
    from comfy.ldm.minimax.model import PackedLayout

    x, payload = fields.pop("x"), fields.pop("minimax_payload", {})
    if unknown := [f"the conditioning {name}" for name in payload if name not in _MINIMAX_PAYLOAD]:
        raise refusal(unknown)
    video, audio = x[0], x[1]
    frames, height, width = video.shape[2:]
    sizes = (fields["context"].shape[1], frames, height + height % 2, width + width % 2, audio.shape[-1])
    layout = payload.get("layout")
    if layout is None or layout.signature != sizes:
        layout = PackedLayout(*sizes, keyframes=payload.get("keyframes"), refs=payload.get("refs"))
    given = {
        "video": model._cond_video_rows(payload, video.device),
        "audio": model._cond_audio_rows(payload, video.device),
    }
    times = {"video": payload.get("visual_cond_noise_aug"), "audio": payload.get("audio_cond_noise_aug")}
    defaults = (model.sigma_shift_video, model.sigma_shift_audio)
    return fields | {
        "video": video,
        "audio": audio,
        "shifts": [float(options.get(name, default)) for name, default in zip(_MINIMAX_SHIFTS, defaults, strict=True)],
        "positions": layout.position_ids.float(),
        "segments": layout.segments,
        "given": {stream: rows for stream, rows in given.items() if rows is not None},
        "given_times": {stream: time for stream, time in times.items() if time is not None},
        "text_tags": payload.get("text_token_tags"),
    }


_WAN = Crossing(fields=("clip_fea",), spent=("denoise_mask",))
_FLUX = Crossing(fields=("y", "guidance", "ref_latents", "ref_latents_method"))
# By the name of ComfyUI's class for the model in `comfy.supported_models`.
CROSSINGS = {
    "WAN21_T2V": _WAN,
    "WAN21_I2V": _WAN,
    "WAN22_T2V": _WAN,
    "Flux": _FLUX,
    "FluxSchnell": _FLUX,
    "FluxInpaint": _FLUX,
    "MiniMaxH3": Crossing(
        fields=("minimax_payload", "denoise_mask", "audio_denoise_mask"),
        options=_MINIMAX_SHIFTS,
        translate=_minimax_inputs,
        entry_points=("preprocess_text_embeds",),
        helpers=("_cond_video_rows", "_cond_audio_rows", "sigma_shift_video", "sigma_shift_audio"),
    ),
    "LTXAV": Crossing(
        fields=("a_timestep", "frame_rate", "attention_mask"),
        spent=("denoise_mask", "audio_denoise_mask"),
        translate=_ltx_inputs,
        # In 0.27 the audio reads the video before, and not after, the video has read the audio.
        since=(0, 33),
        entry_points=("preprocess_text_embeds",),
    ),
}


def named_arguments(function: Callable[..., Any]) -> Callable[..., Fields]:
    """A function from the arguments of a call of `function` to all of them by name."""
    signature = inspect.signature(function)
    rest = [name for name, each in signature.parameters.items() if each.kind is each.VAR_KEYWORD]

    def bind(*args: Any, **kwargs: Any) -> Fields:
        arguments = signature.bind(*args, **kwargs).arguments
        for name in rest:
            arguments.update(arguments.pop(name, {}))
        return arguments

    return bind
