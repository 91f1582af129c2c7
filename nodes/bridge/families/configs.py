"""Which of ComfyUI's model classes each family stands for, and which values of their configs it can follow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class KnownConfig:
    """The keys of ComfyUI's `unet_config` that a family accounts for. Any other must have no effect on the model."""

    # Names in `comfy.supported_models`, with spaces between.
    classes: str
    # Keys that may have any value, because the family reads the same thing from the file. Spaces between.
    follows: str
    # Keys whose value is built into the family.
    assumes: Mapping[str, Any] = field(default_factory=dict)
    # Those of `assumes` that must be given, because ComfyUI's default is another value.
    needs: tuple[str, ...] = ()
    # Parts of the names of weights that belong to a feature which the family lacks, each with that feature.
    lacks: Mapping[str, str] = field(default_factory=dict)


_WAN_KEYS = "model_type dim ffn_dim in_dim out_dim text_dim text_len freq_dim num_heads num_layers eps"
_WAN = {
    "image_model": "wan2.1",
    "patch_size": (1, 2, 2),
    "window_size": (-1, -1),
    "qk_norm": True,
    "cross_attn_norm": True,
}
_FLUX_KEYS = "in_channels out_channels hidden_size context_in_dim num_heads depth depth_single_blocks vec_in_dim"
_FLUX_BLOCKS = {"axes_dim": [16, 56, 56], "mlp_ratio": 4.0, "qkv_bias": True}
_FLUX_ROPE = {"theta": 10000, "patch_size": 2, "txt_ids_dims": []}
_NOT_OVIS = {"yak_mlp": False, "txt_norm": False}
_FLUX_2 = {
    "image_model": "flux2",
    "axes_dim": [32, 32, 32, 32],
    "mlp_ratio": 3.0,
    "qkv_bias": False,
    "theta": 2000,
    "patch_size": 1,
    "txt_ids_dims": [3],
    "global_modulation": True,
    "mlp_silu_act": True,
    "ops_bias": False,
    "default_ref_method": "index",
    "ref_index_scale": 10.0,
}
_LTX_KEYS = (
    "in_channels num_layers num_attention_heads attention_head_dim cross_attention_dim caption_channels "
    "positional_embedding_max_pos causal_temporal_positioning vae_scale_factors use_middle_indices_grid "
    "timestep_scale_multiplier frequencies_precision"
)
_LTX_2_KEYS = (
    "audio_in_channels audio_num_attention_heads audio_attention_head_dim audio_cross_attention_dim "
    "audio_positional_embedding_max_pos av_ca_timestep_scale_multiplier connector_num_attention_heads "
    "connector_attention_head_dim audio_connector_num_attention_heads audio_connector_attention_head_dim "
    "connector_num_layers apply_gated_attention connector_apply_gated_attention caption_proj_before_connector "
    "caption_projection_first_linear cross_attention_adaln ff_bias audio_ff_bias use_keyframes_abs_pos_embedding"
)

# By the name of the family's record.
KNOWN_CONFIGS = {
    "MiniMax H3": KnownConfig(
        "MiniMaxH3",
        "hidden_size ffn_hidden_size num_layers token_refiner_num_layers num_attention_heads attention_head_dim "
        "text_dim adaln_curve_grid timestep_input_dim time_embed_hidden_size time_embed_dim rope_inv_freq_len "
        "norm_eps qk_norm_eps final_norm_eps sigma_shift_video sigma_shift_audio",
        {"image_model": "minimax_h3", "latents_dim": 24, "audio_latents_dim": 32}
        | {"gate_compress": False, "pdd_steps": 1},
        lacks={"to_gate_compress": "gated compression"},
    ),
    "LTX-2": KnownConfig(
        "LTXAV",
        f"{_LTX_KEYS} {_LTX_2_KEYS}",
        {"image_model": "ltxav", "rope_type": "split", "positional_embedding_theta": 10000.0},
        needs=("rope_type",),
    ),
    "LTX-Video": KnownConfig(
        "LTXV",
        f"{_LTX_KEYS} positional_embedding_theta",
        {"image_model": "ltxv", "rope_type": "interleaved", "use_keyframes_abs_pos_embedding": False},
    ),
    "Z-Image": KnownConfig(
        "ZImage",
        "dim n_heads n_kv_heads n_layers cap_feat_dim ffn_dim_multiplier axes_lens allow_fp16",
        {"image_model": "lumina2", "in_channels": 16, "patch_size": 2, "qk_norm": True, "z_image_modulation": True}
        | {"axes_dims": [32, 48, 48], "rope_theta": 256.0, "time_scale": 1000.0, "pad_tokens_multiple": 32},
    ),
    "Wan": KnownConfig(
        "WAN21_T2V WAN21_I2V WAN22_T2V WAN21_FunControl2V WAN21_Camera WAN22_Camera",
        f"{_WAN_KEYS} flf_pos_embed_token_number in_dim_ref_conv",
        _WAN,
    ),
    "Wan VACE": KnownConfig("WAN21_Vace", f"{_WAN_KEYS} vace_layers vace_in_dim", _WAN),
    "Wan Animate": KnownConfig("WAN22_Animate", _WAN_KEYS, _WAN),
    "Qwen-Image": KnownConfig(
        "QwenImage",
        "in_channels num_layers num_attention_heads joint_attention_dim default_ref_method use_additional_t_cond",
        {"image_model": "qwen_image"},
    ),
    "Qwen-Image 2.1": KnownConfig(
        "QwenImage21",
        "in_channels out_channels num_layers num_attention_heads context_in_dim mlp_ratio fused_mlp",
        {"image_model": "qwen_image21", "attention_head_dim": 128},
    ),
    "Krea 2": KnownConfig(
        "Krea2",
        # The last two are a U-Net's, which this class inherits and its model ignores.
        "features channels layers multiplier heads kvheads txtlayers txtdim txtheads txtkvheads "
        "num_heads num_head_channels",
        {"image_model": "krea2", "patch": 2},
    ),
    "Flux.2": KnownConfig("Flux2", f"{_FLUX_KEYS} guidance_embed", _FLUX_2 | _NOT_OVIS),
    "Flux.1": KnownConfig(
        "Flux FluxSchnell FluxInpaint",
        f"{_FLUX_KEYS} guidance_embed",
        {"image_model": "flux"} | _FLUX_BLOCKS | _FLUX_ROPE | _NOT_OVIS,
    ),
    "Chroma": KnownConfig(
        "Chroma",
        f"{_FLUX_KEYS} out_dim hidden_dim n_layers",
        {"image_model": "chroma", "in_dim": 64} | _FLUX_BLOCKS | _FLUX_ROPE,
    ),
    "HunyuanVideo": KnownConfig(
        "HunyuanVideo HunyuanVideoI2V HunyuanVideoSkyreelsI2V HunyuanVideo15 HunyuanVideo15_SR_Distilled",
        f"{_FLUX_KEYS} patch_size guidance_embed byt5 meanflow meanflow_sum use_cond_type_embedding vision_in_dim",
        {"image_model": "hunyuan_video", "theta": 256} | _FLUX_BLOCKS,
    ),
    "SD3": KnownConfig(
        "SD3",
        "depth adm_in_channels context_embedder_config num_patches pos_embed_max_size x_block_self_attn_layers",
        {"in_channels": 16, "out_channels": 16, "patch_size": 2, "qk_norm": "rms"}
        | {"input_size": None, "pos_embed_scaling_factor": None},
    ),
    "CogVideoX": KnownConfig(
        "CogVideoX_T2V CogVideoX_I2V CogVideoX_Inpaint",
        "in_channels num_layers num_attention_heads time_embed_dim text_embed_dim ofs_embed_dim patch_size_t "
        "use_learned_positional_embeddings use_rotary_positional_embeddings",
        {"image_model": "cogvideox", "attention_head_dim": 64, "patch_size": 2},
    ),
    "PixArt": KnownConfig(
        "PixArtAlpha PixArtSigma",
        "image_model hidden_size depth caption_channels model_max_length micro_condition input_size pe_interpolation",
        {"in_channels": 4, "patch_size": 2, "num_heads": 16},
    ),
}
FAMILY_OF_CLASS = {name: family for family, known in KNOWN_CONFIGS.items() for name in known.classes.split()}
