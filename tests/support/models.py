"""Tiny seeded checkpoints in the layouts of the real files.

The names and shapes in `recorded/*.json` come from ComfyUI's own classes. `tests/record.py` writes them.
"""

import json
import math
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from comfyui_parallel_dit.dist_backend.weights.header import Header, Stored, Weight

RECORDED = Path(__file__).parents[1] / "recorded"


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
}


def seeded(name, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def weight(name, shape):
    """Scaled so that attention is far from uniform: with the usual small weights, a wrong split goes unseen."""
    noise = seeded(name, *shape)
    if name.endswith("inv_freq"):
        return 1 / (3 + noise.abs()) ** torch.arange(shape[0])
    if name.endswith("bias"):
        return noise * 0.1
    if len(shape) == 1:
        is_query_or_key = any(part in name for part in ("norm_q", "norm_k", "q_norm", "k_norm", "query_", "key_"))
        return noise * 0.1 + (1.4 if is_query_or_key else 1)
    return noise / math.sqrt(math.prod(shape[1:])) if name.endswith("weight") else noise * 0.3


def vae_weight(name, shape):
    if name.endswith("gamma"):
        return seeded(name, *shape) * 0.1 + 1
    # So that few pixels are clamped, which would hide an error.
    return weight(name, shape) * (0.3 if name.startswith(("decoder.conv_out", "decoder.head")) else 1)


def weights(name, variant=""):
    """The model's tensors by their names in its file. Another `variant` has other values."""
    model, tensors = MODELS[name], {}
    for key, shape in json.loads((RECORDED / f"{name}.json").read_text()).items():
        in_file = key.replace("_norm.weight", f"_norm.{model.gain}")
        tensors[model.prefix + in_file] = weight(variant + key, shape).to(model.dtype)
    return tensors


def metadata(settings):
    return {"config": json.dumps({"transformer": settings})} if settings else {}


def write_model(name, path, tensors=None):
    save_file(weights(name) if tensors is None else tensors, path, metadata(MODELS[name].settings) or None)
    return path


def header_of(shapes, metadata=None):
    """The header of a file that need not exist."""
    entries = {name: Weight.plain(Stored(torch.float32, tuple(shape))) for name, shape in shapes.items()}
    return Header("model.safetensors", "", entries, metadata or {})
