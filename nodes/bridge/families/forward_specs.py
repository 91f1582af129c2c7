"""The `ForwardSpec` of each of ComfyUI's models: which parts of a call are sent to the workers."""

from dataclasses import replace
from typing import Any

import torch

from ....dist_backend.errors import InputError
from ..compat import refusal
from ..files.mapped_weights import stock_dtype
from ..jobs import FAST_ATTENTION
from .controlnets import qwen_control, z_image_control
from .forward_spec import ForwardSpec
from .stock_options import Fields, control_residuals, nag, scaled_rope, skipped_blocks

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


def _ltx_video_inputs(model: Any, fields: Fields, options: Fields) -> Fields:
    """Translate LTX's guides, whose tokens follow the video's. A negative mask marks a sparse guide's padding."""
    mask, positions, guides = (fields.pop(name, None) for name in _LTX_GUIDES)
    if positions is None or not positions.shape[2]:
        return fields
    count, each_frame = positions.shape[2], None if mask is None else mask.shape[-2:].numel()
    if not each_frame or count % each_frame or (guides and sum(each["pre_filter_count"] for each in guides) != count):
        raise InputError("The guides were added to another latent than this one. Use LTXVCropGuides before upscaling.")
    is_kept = ~(mask[0] < 0).any(dim=0).flatten()
    fields |= {"kept": is_kept.nonzero()[:, 0], "guide_places": positions[:, :, is_kept[-count:]].float()}
    weights, parts = [], is_kept[-count:].split([each["pre_filter_count"] for each in guides]) if guides else ()
    for guide, part in zip(guides or (), parts, strict=True):
        weight = torch.ones(1, int(part.sum()), device=mask.device)
        if guide.get("pixel_mask") is not None and guide.get("latent_shape") is not None:
            pixels = guide["pixel_mask"].to(weight)
            weight = model._downsample_mask_to_latent(pixels, *guide["latent_shape"])[:1, : weight.shape[1]]
        weights.append(weight * guide["strength"])
    if any((each != 1).any() for each in weights):
        fields["guide_weights"] = torch.cat(weights, dim=1)
    return fields


def _ltx_inputs(model: Any, fields: Fields, options: Fields) -> Fields:
    x, timestep = fields.pop("x"), [fields.pop("timestep"), fields.pop("a_timestep")]
    if "ref_audio" in fields:
        fields["ref_audio"] = fields["ref_audio"]["tokens"]
    return _ltx_video_inputs(model, fields, options) | {"x": x if isinstance(x, list) else [x], "timestep": timestep}


def _hunyuan_inputs(model: Any, fields: Fields, options: Fields) -> Fields:
    """A mean-flow model is also told where the step will end."""
    if model.time_r_in is not None and not fields.get("disable_time_r"):
        schedule = options["sample_sigmas"]
        for step in (schedule == options["sigmas"][0]).nonzero()[:1, 0]:
            fields["next_sigma"] = schedule[step + 1]
    fields.pop("disable_time_r", None)
    return fields


def _cogvideox_inputs(model: Any, fields: Fields, options: Fields) -> Fields:
    weight = model.patch_embed.proj.weight
    if not weight.is_meta and stock_dtype(weight) != fields["x"].dtype:
        raise refusal(["a patch embedding that ComfyUI computes in its weights' dtype, and not in the model's"])
    return fields


def _qwen_image21_inputs(model: Any, fields: Fields, options: Fields) -> Fields:
    """The workers cache the prefix in their own way, which is exact, as stock's is unless it is asked to round."""
    if (dtype := options.get(_QWEN_CACHE, {}).get("dtype", "default")) != "default":
        raise refusal([f"a cache in {dtype} (from QwenImage21Cache)"])
    if options.get(FAST_ATTENTION):
        raise refusal(["fast attention on Qwen-Image 2.1"])
    return fields


_QWEN_CACHE = "qwen_image21_cache"
_REFERENCES = ("ref_latents", "ref_latents_method")
_LTX_GUIDES = ("denoise_mask", "keyframe_idxs", "guide_attention_entries")
_IN_FLUX_BLOCKS = (skipped_blocks, control_residuals, nag)
_WAN = ForwardSpec(
    fields=("clip_fea", "time_dim_concat", "reference_latent", "context_latents"),
    spent=("denoise_mask",),
    extractors=(skipped_blocks, scaled_rope),
)
# ComfyUI passes these Wan variants a reference latent, which they do not read.
_WAN_VARIANT = replace(_WAN, spent=(*_WAN.spent, "reference_latent"))
_WAN_CAMERA = replace(_WAN_VARIANT, fields=("clip_fea", "camera_conditions"))
_FLUX = ForwardSpec(
    fields=("y", "guidance", *_REFERENCES), extractors=(*_IN_FLUX_BLOCKS, scaled_rope), not_with={"yak_mlp": "Ovis"}
)
_HUNYUAN = ForwardSpec(
    fields=(
        "y",
        "guidance",
        "attention_mask",
        "txt_byt5",
        "clip_fea",
        "guiding_frame_index",
        "ref_latent",
        "disable_time_r",
    ),
    extractors=(skipped_blocks, nag),
    translate=_hunyuan_inputs,
    helpers=("time_r_in",),
)
_LTX_VIDEO = ForwardSpec(
    fields=("frame_rate", "attention_mask", *_LTX_GUIDES),
    extractors=(skipped_blocks,),
    translate=_ltx_video_inputs,
    helpers=("_downsample_mask_to_latent",),
    since=(0, 33),
)
# By the name of ComfyUI's class for the model in `comfy.supported_models`.
FORWARD_SPECS = {
    "MiniMaxH3": ForwardSpec(
        fields=("minimax_payload", "denoise_mask", "audio_denoise_mask"),
        options=_MINIMAX_SHIFTS,
        extractors=(skipped_blocks,),
        translate=_minimax_inputs,
        entry_points=("preprocess_text_embeds",),
        helpers=("_cond_video_rows", "_cond_audio_rows", "sigma_shift_video", "sigma_shift_audio"),
    ),
    "LTXAV": replace(
        _LTX_VIDEO,
        fields=(*_LTX_VIDEO.fields, "a_timestep", "ref_audio"),
        spent=("audio_denoise_mask",),
        translate=_ltx_inputs,
        # In 0.27 the audio reads the video before, and not after, the video has read the audio.
        since=(0, 33),
        entry_points=("preprocess_text_embeds",),
    ),
    "LTXV": _LTX_VIDEO,
    "ZImage": ForwardSpec(
        fields=(),
        # ComfyUI's model reads none of these.
        spent=("num_tokens", "attention_mask", "clip_text_pooled"),
        extractors=(scaled_rope, z_image_control),
        not_with={"siglip_feat_dim": "Z-Image Omni"},
    ),
    **dict.fromkeys(("WAN21_T2V", "WAN21_I2V", "WAN22_T2V", "WAN21_FunControl2V"), _WAN),
    **dict.fromkeys(("WAN21_Camera", "WAN22_Camera"), _WAN_CAMERA),
    "WAN21_Vace": replace(_WAN_VARIANT, fields=("clip_fea", "vace_context", "vace_strength")),
    "WAN22_Animate": replace(_WAN_VARIANT, fields=("clip_fea", "pose_latents", "face_pixel_values")),
    "QwenImage": ForwardSpec(
        fields=("attention_mask", *_REFERENCES), extractors=(skipped_blocks, control_residuals, qwen_control)
    ),
    "QwenImage21": ForwardSpec(
        fields=("ref_latents", "image_slots"),
        # ComfyUI's model reads neither of the first two.
        spent=("attention_mask", "ref_latents_method", "prefix_cache"),
        options=(_QWEN_CACHE,),
        extractors=(skipped_blocks,),
        translate=_qwen_image21_inputs,
    ),
    "Krea2": ForwardSpec(fields=_REFERENCES, extractors=(nag,), since=(0, 33)),
    "Flux2": replace(_FLUX, fields=("guidance", *_REFERENCES), spent=("y",)),
    **dict.fromkeys(("Flux", "FluxSchnell", "FluxInpaint"), _FLUX),
    **dict.fromkeys(("HunyuanVideo", "HunyuanVideoI2V", "HunyuanVideoSkyreelsI2V"), _HUNYUAN),
    **dict.fromkeys(("HunyuanVideo15", "HunyuanVideo15_SR_Distilled"), _HUNYUAN),
    "SD3": ForwardSpec(fields=("y",), extractors=(skipped_blocks, control_residuals)),
    "Chroma": ForwardSpec(fields=("guidance",), spent=("y", *_REFERENCES), extractors=_IN_FLUX_BLOCKS),
    **dict.fromkeys(
        ("CogVideoX_T2V", "CogVideoX_I2V", "CogVideoX_Inpaint"),
        ForwardSpec(fields=("ofs",), translate=_cogvideox_inputs),
    ),
    **dict.fromkeys(("PixArtAlpha", "PixArtSigma"), ForwardSpec(fields=("c_size", "c_ar"))),
}
