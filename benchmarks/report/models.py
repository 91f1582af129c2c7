"""What the report times: the most used models at their real widths, in the formats and at the sizes of ComfyUI's
templates. All but Z-Image have fewer blocks than the real one, so that the files are quick to write.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

_DEPTHS = ("depth", "depth_single_blocks", "n_layers", "num_layers", "layers")
_ROTATED = {"convrot": True, "convrot_groupsize": 256}
# For each format: the `comfy_quant` record that ComfyUI reads, and comfy-kitchen's layout with its arguments.
QUANTISATIONS: dict[str, tuple[dict[str, Any], str, dict[str, Any]]] = {
    "fp8": ({"format": "float8_e4m3fn"}, "TensorCoreFP8Layout", {"scale": "recalculate"}),
    "int8": ({"format": "int8_tensorwise"} | _ROTATED, "TensorWiseINT8Layout", _ROTATED | {"per_channel": True}),
}


@dataclass(frozen=True)
class Model:
    # ComfyUI's class in `comfy.supported_models`, and what it is built from.
    kind: str
    config: Mapping[str, Any]
    # "bf16", "plain fp8", or the quantisation of the blocks' matrices: "fp8" or "int8".
    format: str
    # The prompt's tokens and width.
    text: tuple[int, int]
    latents: Sequence[Sequence[int]]
    lora_rank: int = 0
    pooled: int = 0
    config_in_header: bool = False
    is_video: bool = False
    # Entries of `config` that make it narrow, for the CPU.
    narrow: Mapping[str, Any] | None = None

    def tiny(self) -> "Model":
        config = {name: 1 if name in _DEPTHS else value for name, value in self.config.items()}
        config |= self.narrow or {}
        return replace(self, config=config, text=(8, self.text[1]), latents=[_tiny(self.latents[0]), *self.latents[1:]])


@dataclass(frozen=True)
class Vae:
    # The shapes of the weights from which ComfyUI detects this VAE.
    shapes: Mapping[str, Sequence[int]]
    latents: Sequence[Sequence[int]]

    def tiny(self) -> "Vae":
        return replace(self, latents=[_tiny(self.latents[0])])


def _tiny(shape: Sequence[int]) -> list[int]:
    return [*shape[:2], *(min(side, 2) for side in shape[2:-2]), 4, 8]


def _ltx_heads(prefix: str, size: int) -> dict[str, int]:
    return {f"{prefix}num_attention_heads": 32, f"{prefix}attention_head_dim": size}


_LTX = {
    "image_model": "ltxav",
    "num_layers": 12,
    "connector_num_layers": 1,
    "cross_attention_dim": 4096,
    "audio_cross_attention_dim": 2048,
    **_ltx_heads("", 128)
    | _ltx_heads("audio_", 64)
    | _ltx_heads("connector_", 128)
    | _ltx_heads("audio_connector_", 64),
    **dict.fromkeys(("apply_gated_attention", "connector_apply_gated_attention", "cross_attention_adaln"), True),
    **dict.fromkeys(("caption_proj_before_connector", "causal_temporal_positioning", "use_middle_indices_grid"), True),
    "caption_projection_first_linear": False,
    "rope_type": "split",
    "frequencies_precision": "float64",
    "av_ca_timestep_scale_multiplier": 1000.0,
}
_FLUX = {
    "image_model": "flux",
    "hidden_size": 3072,
    "num_heads": 24,
    "depth": 10,
    "depth_single_blocks": 19,
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "vec_in_dim": 768,
    "context_in_dim": 4096,
    "mlp_ratio": 4.0,
    "axes_dim": [16, 56, 56],
    "theta": 10000,
    "txt_ids_dims": [],
    "qkv_bias": True,
    "guidance_embed": True,
}
_Z_IMAGE = {
    "image_model": "lumina2",
    "dim": 3840,
    "n_heads": 30,
    "n_layers": 30,
    "in_channels": 16,
    "cap_feat_dim": 2560,
    "axes_dims": [32, 48, 48],
    "rope_theta": 256.0,
    "ffn_dim_multiplier": 8 / 3,
    "time_scale": 1000.0,
    "qk_norm": True,
    "z_image_modulation": True,
    "pad_tokens_multiple": 32,
}
_WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 8}
_MINIMAX = {"image_model": "minimax_h3", "num_layers": 12, "adaln_curve_grid": 1025, "time_embed_dim": 8}

# In the order that they are timed.
MODELS: dict[str, Model | Vae] = {
    "wan": Model(
        *("WAN21_T2V", _WAN, "fp8", (512, 4096), [(1, 16, 21, 60, 104)]),
        lora_rank=64,
        is_video=True,
        narrow={"dim": 256, "ffn_dim": 512, "num_heads": 2},
    ),
    "flux": Model(
        *("Flux", _FLUX, "fp8", (512, 4096), [(1, 16, 128, 128)]),
        pooled=768,
        narrow={"hidden_size": 256, "num_heads": 2},
    ),
    "minimax": Model(
        *("MiniMaxH3", _MINIMAX, "int8", (512, 5120), [(1, 24, 37, 30, 54), (1, 32, 2, 207)]),
        lora_rank=64,
        is_video=True,
    ),
    "ltx": Model(
        *("LTXAV", _LTX, "fp8", (1024, 6144), [(1, 128, 16, 22, 40), (1, 8, 126, 16)]),
        lora_rank=64,
        config_in_header=True,
        is_video=True,
    ),
    "z_image": Model("ZImage", _Z_IMAGE, "bf16", (128, 2560), [(1, 16, 128, 128)]),
    "qwen": Model(
        "QwenImage", {"image_model": "qwen_image", "num_layers": 15}, "plain fp8", (128, 3584), [(1, 16, 1, 166, 166)]
    ),
    "krea": Model("Krea2", {"image_model": "krea2", "layers": 10}, "fp8", (128, 12 * 2560), [(1, 16, 1, 128, 128)]),
    "wan_vae": Vae(
        {
            "decoder.middle.0.residual.0.gamma": (384, 1, 1, 1),
            "decoder.head.0.gamma": (96, 1, 1, 1),
            "decoder.head.2.weight": (3, 96, 3, 3, 3),
            "encoder.conv1.weight": (96, 3, 3, 3, 3),
        },
        [(1, 16, 21, 60, 104)],
    ),
    "flux_vae": Vae(
        {"decoder.conv_in.weight": (512, 16, 3, 3), "decoder.up.3.upsample.conv.weight": (512, 512, 3, 3)},
        [(1, 16, 128, 128)],
    ),
}
# The others are built only at their real widths, which takes a CPU minutes.
TINY = ("wan", "flux", "flux_vae")
