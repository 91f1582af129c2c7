"""The tiny models that the tests use, and a few at their real widths."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Model:
    # The `unet_config` from which ComfyUI builds its class.
    config: dict
    dtype: torch.dtype = torch.float32
    prefix: str = ""
    # What the file's header says under `config.transformer`.
    settings: dict | None = None
    # Flux's own files call a norm's gain `scale`, and ComfyUI's repackaged ones `weight`.
    gain: str = "weight"
    # For a model whose width ComfyUI fixes, its class in `comfy.supported_models`. The file then carries `config`.
    narrowed: str | None = None
    # Tensors of the file that ComfyUI's class lacks.
    extras: dict | None = None


WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 2}
NARROW_TEXT = {"text_dim": 64}
WAN_I2V = WAN | NARROW_TEXT | {"model_type": "i2v", "in_dim": 36}
FLUX = {
    "image_model": "flux",
    "in_channels": 16,
    "out_channels": 16,
    "vec_in_dim": 32,
    "context_in_dim": 64,
    "hidden_size": 256,
    "mlp_ratio": 4.0,
    "num_heads": 2,
    "depth": 2,
    "depth_single_blocks": 2,
    "axes_dim": [16, 56, 56],
    "theta": 10000,
    "patch_size": 2,
    "qkv_bias": True,
    "guidance_embed": True,
    "txt_ids_dims": [],
}
MINIMAX = {
    "image_model": "minimax_h3",
    "hidden_size": 96,
    "num_layers": 2,
    "token_refiner_num_layers": 1,
    "num_attention_heads": 5,
    "attention_head_dim": 32,
    "ffn_hidden_size": 160,
    "text_dim": 64,
    "rope_inv_freq_len": 4,
    "time_embed_hidden_size": 48,
    "time_embed_dim": 8,
}
LTX_23 = {
    "num_attention_heads": 32,
    "attention_head_dim": 128,
    "cross_attention_dim": 4096,
    "audio_num_attention_heads": 32,
    "audio_attention_head_dim": 64,
    "audio_cross_attention_dim": 2048,
    "connector_num_attention_heads": 32,
    "connector_attention_head_dim": 128,
    "audio_connector_num_attention_heads": 32,
    "audio_connector_attention_head_dim": 64,
    "connector_num_layers": 8,
    "num_layers": 48,
    "apply_gated_attention": True,
    "connector_apply_gated_attention": True,
    "caption_proj_before_connector": True,
    "caption_projection_first_linear": False,
    "cross_attention_adaln": True,
    "causal_temporal_positioning": True,
    "use_middle_indices_grid": True,
    "rope_type": "split",
    "frequencies_precision": "float64",
    "av_ca_timestep_scale_multiplier": 1000.0,
}
TINY_LTX = LTX_23 | {
    "num_attention_heads": 5,
    "attention_head_dim": 16,
    "cross_attention_dim": 80,
    "audio_num_attention_heads": 3,
    "audio_attention_head_dim": 16,
    "audio_cross_attention_dim": 48,
    "connector_num_attention_heads": 5,
    "connector_attention_head_dim": 16,
    "audio_connector_num_attention_heads": 3,
    "audio_connector_attention_head_dim": 16,
    "connector_num_layers": 1,
    "num_layers": 2,
}

LTX_20 = LTX_23 | {
    "apply_gated_attention": False,
    "connector_apply_gated_attention": False,
    "caption_proj_before_connector": False,
    "cross_attention_adaln": False,
    "connector_num_layers": 2,
    "connector_num_attention_heads": 30,
    "audio_connector_num_attention_heads": 30,
    "audio_connector_attention_head_dim": 128,
}
TINY_LTX_20 = TINY_LTX | {name: False for name, value in LTX_20.items() if value is False}
TINY_LTX_20 |= {"caption_channels": 48, "connector_num_attention_heads": 3}
LTX_25 = {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}
TINY_LTX_25 = TINY_LTX | LTX_25 | {"caption_projection_first_linear": True, "caption_channels": 40}
TINY_LTX_VIDEO = {"num_attention_heads": 5, "attention_head_dim": 16, "cross_attention_dim": 80, "caption_channels": 64}
LTX_VIDEO = {"image_model": "ltxv", "num_layers": 2}
FLUX_2 = FLUX | {
    "image_model": "flux2",
    "in_channels": 128,
    "out_channels": 128,
    "vec_in_dim": None,
    "mlp_ratio": 3.0,
    "axes_dim": [32] * 4,
    "theta": 2000,
    "patch_size": 1,
    "qkv_bias": False,
    "txt_ids_dims": [3],
    "global_modulation": True,
    "mlp_silu_act": True,
    "ops_bias": False,
}
CHROMA = {name: value for name, value in FLUX.items() if name != "guidance_embed"} | {
    "image_model": "chroma",
    "in_channels": 64,
    "out_channels": 64,
    "vec_in_dim": None,
    "in_dim": 64,
    "out_dim": 256,
    "hidden_dim": 96,
    "n_layers": 2,
}
QWEN = {"image_model": "qwen_image", "num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 64}
QWEN_21 = {"image_model": "qwen_image21", "num_layers": 3, "num_attention_heads": 2, "context_in_dim": 64}
KREA = {"image_model": "krea2", "features": 768, "heads": 6, "kvheads": 3, "layers": 2, "multiplier": 1}
KREA |= {"txtlayers": 3, "txtdim": 64, "txtheads": 2, "txtkvheads": 2}
Z_IMAGE = {
    "image_model": "lumina2",
    "in_channels": 16,
    "dim": 256,
    "n_heads": 2,
    "n_layers": 2,
    "cap_feat_dim": 64,
    "qk_norm": True,
    "axes_dims": [32, 48, 48],
    "rope_theta": 256.0,
    "ffn_dim_multiplier": 1.5,
    "z_image_modulation": True,
    "time_scale": 1000.0,
    "pad_tokens_multiple": 32,
}
HUNYUAN = {name: value for name, value in FLUX.items() if name != "txt_ids_dims"} | {
    "image_model": "hunyuan_video",
    "vec_in_dim": 768,
    "theta": 256,
    "patch_size": [1, 2, 2],
    "byt5": False,
    "meanflow": False,
    "meanflow_sum": False,
    "use_cond_type_embedding": False,
    "vision_in_dim": None,
}
HUNYUAN_15 = HUNYUAN | {
    "in_channels": 65,
    "out_channels": 32,
    "vec_in_dim": None,
    "patch_size": [1, 1, 1],
    "depth_single_blocks": 0,
    "guidance_embed": False,
    "byt5": True,
    "meanflow_sum": True,
    "use_cond_type_embedding": True,
    "vision_in_dim": 1152,
}
HUNYUAN_SR = HUNYUAN_15 | {"in_channels": 98, "meanflow": True}
COG = {
    "image_model": "cogvideox",
    "num_attention_heads": 3,
    "num_layers": 2,
    "time_embed_dim": 32,
    "text_embed_dim": 64,
}
COG |= {"use_rotary_positional_embeddings": True}
COG_15 = {"patch_size_t": 2, "in_channels": 32}
COG_LEARNED = {"in_channels": 32, "use_rotary_positional_embeddings": False, "use_learned_positional_embeddings": True}
PIXART = {
    "image_model": "pixart_sigma",
    "hidden_size": 192,
    "depth": 2,
    "caption_channels": 64,
    "micro_condition": False,
}
PIXART_ALPHA = {"image_model": "pixart_alpha", "micro_condition": True, "input_size": 128, "pe_interpolation": 2}


def sd3(depth, text, pooled, side, dual):
    linear = {"target": "torch.nn.Linear", "params": {"in_features": text, "out_features": 64 * depth}}
    return {
        "in_channels": 16,
        "patch_size": 2,
        "depth": depth,
        "input_size": None,
        "adm_in_channels": pooled,
        "context_embedder_config": linear,
        "num_patches": side**2,
        "pos_embed_max_size": side,
        "pos_embed_scaling_factor": None,
        "qk_norm": "rms",
        "x_block_self_attn_layers": list(range(dual)),
    }


MODELS = {
    "wan_t2v": Model(WAN),
    "wan21_i2v": Model(WAN_I2V, torch.float16, "model.diffusion_model.", NARROW_TEXT),
    "wan21_flf": Model(WAN_I2V | {"flf_pos_embed_token_number": 6}, settings=NARROW_TEXT),
    "wan22_i2v": Model(WAN | NARROW_TEXT | {"in_dim": 36}, torch.bfloat16, "model.model.", NARROW_TEXT),
    "wan22_5b": Model(WAN | NARROW_TEXT | {"in_dim": 48, "out_dim": 48}, torch.float16, "net.", NARROW_TEXT),
    "flux_dev": Model(FLUX, torch.bfloat16, gain="scale"),
    "flux_schnell": Model(FLUX | {"guidance_embed": False}, prefix="model.diffusion_model."),
    "flux_fill": Model(FLUX | {"in_channels": 96}, torch.bfloat16),
    "minimax_pruned": Model(MINIMAX | {"adaln_curve_grid": 17}),
    "minimax_full": Model(MINIMAX, torch.bfloat16),
    "ltx23": Model({"image_model": "ltxav"} | TINY_LTX, torch.bfloat16, "model.diffusion_model.", TINY_LTX),
    "minimax_wide": Model(
        MINIMAX | {"adaln_curve_grid": 17, "hidden_size": 256, "num_attention_heads": 8, "ffn_hidden_size": 256}
    ),
    "ltx20": Model({"image_model": "ltxav"} | TINY_LTX_20, settings=TINY_LTX_20),
    "ltx25": Model({"image_model": "ltxav"} | TINY_LTX_25, settings=TINY_LTX_25),
    "ltx_video": Model(LTX_VIDEO | TINY_LTX_VIDEO, settings=TINY_LTX_VIDEO),
    "wan_fun": Model(WAN | NARROW_TEXT | {"in_dim": 52, "in_dim_ref_conv": 16}, settings=NARROW_TEXT),
    "wan_camera": Model(WAN | NARROW_TEXT | {"model_type": "camera_2.2", "in_dim": 36}, settings=NARROW_TEXT),
    "wan_vace": Model(
        WAN | NARROW_TEXT | {"model_type": "vace", "num_layers": 4, "vace_layers": 2, "vace_in_dim": 96},
        settings=NARROW_TEXT,
    ),
    "wan_animate": Model(WAN_I2V | {"model_type": "animate", "num_layers": 5}, torch.float16, settings=NARROW_TEXT),
    "flux2": Model(FLUX_2, torch.bfloat16, gain="scale"),
    "flux2_klein": Model(FLUX_2 | {"guidance_embed": False}),
    "chroma": Model(CHROMA, narrowed="Chroma"),
    "qwen": Model(QWEN, torch.bfloat16, narrowed="QwenImage"),
    "qwen_2511": Model(QWEN | {"default_ref_method": "index_timestep_zero"}, narrowed="QwenImage"),
    "qwen_layered": Model(
        QWEN | {"use_additional_t_cond": True, "default_ref_method": "negative_index"}, narrowed="QwenImage"
    ),
    "qwen21": Model(QWEN_21, torch.bfloat16),
    "qwen21_unfused": Model(QWEN_21 | {"num_layers": 2, "num_attention_heads": 3, "mlp_ratio": 1, "fused_mlp": False}),
    "krea2": Model(KREA, torch.bfloat16, narrowed="Krea2"),
    "z_image": Model(Z_IMAGE, torch.bfloat16, narrowed="ZImage"),
    "z_image_deep": Model(Z_IMAGE | {"n_layers": 16}, torch.bfloat16, narrowed="ZImage"),
    "hunyuan": Model(HUNYUAN, prefix="model.model.", gain="scale"),
    "hunyuan_15": Model(HUNYUAN_15, torch.float16),
    "hunyuan_sr": Model(HUNYUAN_SR, torch.float16),
    "sd35": Model(sd3(3, 64, 32, 12, 1), torch.float16, "model.diffusion_model."),
    "cogvideox": Model(COG),
    "cogvideox_15": Model(COG | COG_15 | {"ofs_embed_dim": 32}),
    "cogvideox_learned": Model(COG | COG_LEARNED, torch.float16),
    "pixart_sigma": Model(PIXART, narrowed="PixArtSigma"),
    "pixart_alpha": Model(PIXART | PIXART_ALPHA, narrowed="PixArtAlpha", extras={"pos_embed": [1, 4096, 192]}),
}

FLUX_DEV = {"hidden_size": 3072, "num_heads": 24, "depth": 19, "depth_single_blocks": 38, "context_in_dim": 4096}
PIXART_XL = PIXART | {"hidden_size": 1152, "depth": 28, "caption_channels": 4096}


# At their real widths.
REAL = {
    "chroma": Model(CHROMA | FLUX_DEV | {"out_dim": 3072, "hidden_dim": 5120, "n_layers": 5}),
    "qwen_2511": Model({"image_model": "qwen_image", "default_ref_method": "index_timestep_zero"}),
    "krea2": Model({"image_model": "krea2"}),
    "z_image": Model(
        Z_IMAGE | {"dim": 3840, "n_heads": 30, "n_layers": 30, "cap_feat_dim": 2560, "ffn_dim_multiplier": 8 / 3}
    ),
    "pixart_sigma": Model(PIXART_XL),
}
