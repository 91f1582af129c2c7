"""The tiny models and the conditioning on which a family's forward is compared with the installed ComfyUI's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Probe:
    # The name in `comfy.supported_models`, and its config besides what the family assumes.
    kind: str
    config: Mapping[str, Any]
    # The shape of the latent, or those of the video and the audio.
    shapes: tuple[tuple[int, ...], ...]
    conditioning: Mapping[str, Any] = field(default_factory=dict)
    text_width: int = 64
    # Whether a noise mask holds back the first frame, as a start image does.
    is_masked: bool = False


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _references(channels: int, *frames: int) -> dict[str, Any]:
    return {"reference_latents": [noise(1, channels, *frames, *sides) for sides in ((6, 7), (3, 10))]}


def _clip_vision(width: int) -> dict[str, Any]:
    tokens = noise(1, 3, width)
    return {"clip_vision_output": SimpleNamespace(penultimate_hidden_states=tokens, last_hidden_state=tokens)}


def _ltx_guide() -> dict[str, Any]:
    """The latent's last frame is a guide for its ninth."""
    starts = torch.cartesian_prod(torch.tensor([9]), torch.arange(5) * 32, torch.arange(7) * 32).T
    guide = {"pre_filter_count": 35, "strength": 0.7, "pixel_mask": None, "latent_shape": [1, 5, 7]}
    places = torch.stack([starts, starts + torch.tensor([[8], [32], [32]])], dim=-1)[None]
    return {"keyframe_idxs": places, "guide_attention_entries": [guide]}


_PICTURE, _STILL, _VIDEO = ((1, 16, 9, 14),), ((1, 16, 1, 9, 14),), ((1, 16, 3, 10, 14),)
_TEXT_MASK = {"attention_mask": torch.tensor([[1, 1, 1, 1, 0, 0, 0]])}
_FROM_IMAGE = {"concat_latent_image": noise(*_VIDEO[0])}

_WAN = {"dim": 256, "ffn_dim": 256, "num_heads": 2, "num_layers": 2, "text_dim": 64}
_VACE = {"vace_frames": [noise(1, 32, 3, 10, 14)], "vace_mask": [noise(1, 64, 3, 10, 14)], "vace_strength": [0.8]}
_FLUX = {"in_channels": 16, "out_channels": 16, "hidden_size": 256, "num_heads": 2, "context_in_dim": 64}
_FLUX |= {"depth": 2, "depth_single_blocks": 2}
_HUNYUAN = _FLUX | {"vec_in_dim": 768, "patch_size": [1, 2, 2], "guidance_embed": True, "vision_in_dim": None}
_HUNYUAN |= dict.fromkeys(("byt5", "meanflow", "meanflow_sum", "use_cond_type_embedding"), False)
_HUNYUAN_SR = _HUNYUAN | {"in_channels": 98, "out_channels": 32, "patch_size": [1, 1, 1], "depth_single_blocks": 0}
_HUNYUAN_SR |= {"vec_in_dim": None, "guidance_embed": False, "vision_in_dim": 1152}
_HUNYUAN_SR |= dict.fromkeys(("byt5", "meanflow", "meanflow_sum", "use_cond_type_embedding"), True)
_MINIMAX = {"hidden_size": 96, "ffn_hidden_size": 160, "num_layers": 2, "token_refiner_num_layers": 1, "text_dim": 64}
_MINIMAX |= {"num_attention_heads": 2, "attention_head_dim": 32, "rope_inv_freq_len": 4, "time_embed_dim": 8}
_MINIMAX_SHAPES = ((1, 24, 2, 9, 10), (1, 32, 2, 11))
_LTX: dict[str, Any] = {"num_layers": 2, "num_attention_heads": 3, "attention_head_dim": 16, "cross_attention_dim": 48}
_LTX |= {"caption_channels": 48, "causal_temporal_positioning": True}
_LTX_2 = _LTX | {"audio_num_attention_heads": 3, "audio_attention_head_dim": 16, "audio_cross_attention_dim": 48}
_LTX_2 |= {"connector_num_attention_heads": 3, "connector_attention_head_dim": 16, "connector_num_layers": 1}
_LTX_2 |= {"use_middle_indices_grid": True, "frequencies_precision": "float64", "av_ca_timestep_scale_multiplier": 1e3}
_LTX_23 = _LTX_2 | {"apply_gated_attention": True, "connector_apply_gated_attention": True}
_LTX_23 |= {"caption_proj_before_connector": True, "cross_attention_adaln": True}
_LTX_SHAPES = ((1, 128, 3, 5, 7), (1, 8, 13, 16))
_UNPROCESSED = {"unprocessed_ltxav_embeds": True}
_QWEN = {"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 64}
_COG = {"num_layers": 2, "num_attention_heads": 2, "time_embed_dim": 32, "text_embed_dim": 64}
_COG |= {"use_rotary_positional_embeddings": True}
_SD3_TEXT = {"target": "torch.nn.Linear", "params": {"in_features": 64, "out_features": 128}}

# By the name of the family's record.
PROBES = {
    "MiniMax H3": (
        Probe(
            "MiniMaxH3",
            _MINIMAX | {"adaln_curve_grid": 17},
            _MINIMAX_SHAPES,
            {"minimax_keyframes": [{"resolved_frame_index": 0, "latent": noise(1, 24, 1, 10, 10)}]},
            is_masked=True,
        ),
        Probe(
            "MiniMaxH3",
            _MINIMAX | {"time_embed_hidden_size": 48},
            _MINIMAX_SHAPES,
            {"minimax_refs": [{"kind": "image", "latent_h": 4, "latent_w": 6, "latent": noise(1, 24, 1, 4, 6)}]},
        ),
    ),
    "LTX-2": (
        Probe("LTXAV", _LTX_2, _LTX_SHAPES, _UNPROCESSED, 48),
        Probe("LTXAV", _LTX_23, _LTX_SHAPES, _UNPROCESSED | _ltx_guide(), 48, is_masked=True),
    ),
    "LTX-Video": (Probe("LTXV", _LTX, _LTX_SHAPES[:1], _TEXT_MASK | _ltx_guide(), 48, is_masked=True),),
    "Z-Image": (
        Probe(
            "ZImage",
            {"dim": 256, "n_heads": 2, "n_layers": 2, "cap_feat_dim": 64, "ffn_dim_multiplier": 1.0},
            _PICTURE,
        ),
    ),
    "Wan": (
        Probe("WAN21_I2V", _WAN | {"model_type": "i2v", "in_dim": 36}, _VIDEO, _FROM_IMAGE | _clip_vision(1280)),
        Probe(
            "WAN22_T2V",
            _WAN | {"in_dim": 48, "out_dim": 48, "in_dim_ref_conv": 48},
            ((1, 48, 3, 10, 14),),
            is_masked=True,
        ),
        Probe(
            "WAN22_Camera",
            _WAN | {"model_type": "camera_2.2", "in_dim": 36},
            ((1, 16, 1, 6, 10),),
            {"camera_conditions": noise(1, 24, 1, 48, 80)},
        ),
    ),
    "Wan VACE": (Probe("WAN21_Vace", _WAN | {"vace_layers": 1, "vace_in_dim": 96}, _VIDEO, _VACE),),
    "Wan Animate": (
        Probe(
            "WAN22_Animate",
            _WAN | {"in_dim": 36, "num_layers": 5},
            _VIDEO,
            {"pose_video_latent": noise(1, 16, 1, 10, 14), "face_video_pixels": noise(1, 3, 1, 512, 512)},
        ),
    ),
    "Qwen-Image": (
        Probe("QwenImage", _QWEN, _STILL, _TEXT_MASK | _references(16, 1)),
        Probe("QwenImage", _QWEN | {"default_ref_method": "index_timestep_zero"}, _STILL, _references(16, 1)),
    ),
    "Qwen-Image 2.1": (
        Probe(
            "QwenImage21",
            {"num_layers": 2, "num_attention_heads": 2, "context_in_dim": 64},
            ((1, 64, 5, 7),),
            _references(64) | {"image_slots": [2, 4]},
        ),
    ),
    "Krea 2": (
        Probe(
            "Krea2",
            {"features": 256, "heads": 2, "kvheads": 1, "layers": 2, "multiplier": 1}
            | {"txtlayers": 3, "txtdim": 64, "txtheads": 2, "txtkvheads": 2},
            _STILL,
            _references(16, 1) | {"reference_latents_method": "index_timestep_zero"},
            192,
        ),
    ),
    "Flux.2": (
        Probe(
            "Flux2",
            _FLUX | {"in_channels": 128, "out_channels": 128, "vec_in_dim": None, "guidance_embed": True},
            ((1, 128, 5, 7),),
            _references(128),
        ),
    ),
    "Flux.1": (
        Probe(
            "Flux",
            _FLUX | {"vec_in_dim": 32, "guidance_embed": True},
            _PICTURE,
            _references(16) | {"pooled_output": noise(1, 32)},
        ),
    ),
    "Chroma": (
        Probe(
            "Chroma",
            _FLUX
            | {"in_channels": 64, "out_channels": 64, "vec_in_dim": None}
            | {"out_dim": 256, "hidden_dim": 96, "n_layers": 2},
            _PICTURE,
        ),
    ),
    "HunyuanVideo": (
        Probe("HunyuanVideo", _HUNYUAN, _VIDEO, _TEXT_MASK | {"pooled_output": noise(1, 768)}),
        Probe(
            "HunyuanVideo15_SR_Distilled",
            _HUNYUAN_SR,
            ((1, 32, 3, 5, 7),),
            _clip_vision(1152)
            | {"pooled_output": None, "conditioning_byt5small": noise(1, 3, 1472)}
            | {"concat_latent_image": noise(1, 66, 3, 5, 7)},
        ),
    ),
    "SD3": (
        Probe(
            "SD3",
            {"depth": 2, "adm_in_channels": 32, "context_embedder_config": _SD3_TEXT}
            | {"num_patches": 144, "pos_embed_max_size": 12, "x_block_self_attn_layers": [0]},
            _PICTURE,
            {"pooled_output": noise(1, 32)},
        ),
    ),
    "CogVideoX": (
        Probe("CogVideoX_T2V", _COG, _VIDEO),
        Probe("CogVideoX_I2V", _COG | {"in_channels": 32, "patch_size_t": 2, "ofs_embed_dim": 32}, _VIDEO, _FROM_IMAGE),
    ),
    "PixArt": (
        Probe(
            "PixArtAlpha",
            {"hidden_size": 192, "depth": 2, "caption_channels": 64, "micro_condition": True},
            ((1, 4, 30, 38),),
            {"width": 304, "height": 240},
        ),
    ),
}
