"""Image models that work on a VAE's latent, other than Flux's relatives."""

import torch

from .. import catalogue
from ..models import seeded
from .record import SIDES, SIDES_UNPATCHED, TEXT_MASK, Architecture, pooled, token_ids
from .video import KANDINSKY, PREDICT_2

PICTURE = (1, 16, *SIDES)
STILL = (1, 16, 1, *SIDES)
FOUR_CHANNELS = (1, 4, *SIDES)
PACKED = (1, 128, *SIDES_UNPATCHED)
REFERENCE = {"reference_latents": [seeded("reference", 1, 16, 4, 6)]}
STILL_REFERENCE = {"reference_latents": [seeded("reference", 1, 16, 1, 4, 6)]}
# A head's 16 channels, by axis of position.
AXES = [4, 6, 6]
# Its depth sets the width and the heads.
SD3 = catalogue.sd3(6, 64, 32, 16, 1) | {"num_blocks": 3}
AURA = {"cond_seq_dim": 2048, "dim": 96, "global_conddim": 96, "n_heads": 6, "n_double_layers": 2, "n_layers": 4}
# PixArt divides by zero on a smaller latent.
PIXART_LATENT = (1, 4, 34, 38)
HUNYUAN_DIT = {"image_model": "hydit", "hidden_size": 96, "num_heads": 6, "depth": 6, "text_states_dim": 64}
HUNYUAN_DIT |= {"text_states_dim_t5": 32, "text_len": 8, "text_len_t5": 5}
MT5 = {"conditioning_mt5xl": seeded("mt5", 1, 5, 32), "attention_mask_mt5xl": torch.tensor([[1, 1, 1, 0, 0]])}
LUMINA = {"image_model": "lumina2", "in_channels": 16, "dim": 96, "n_heads": 6, "n_kv_heads": 2, "n_layers": 2}
LUMINA |= {"cap_feat_dim": 64, "qk_norm": True, "axes_dims": AXES, "multiple_of": 32}
HIDREAM = {
    "image_model": "hidream",
    "patch_size": 2,
    "in_channels": 16,
    "num_layers": 2,
    "num_single_layers": 2,
    "attention_head_dim": 16,
    "num_attention_heads": 6,
    "caption_channels": [64, 64],
    "text_emb_dim": 32,
    "axes_dims_rope": [8, 4, 4],
    "llama_layers": [0, 1, 2, 2],
}
# These count the text's tokens by its mask. Stock fails on one with padding when CFG makes a batch of two.
NO_PADDING = {"attention_mask": torch.ones(1, 8, dtype=torch.long)}
OMNIGEN_SIZES = {"hidden_size": 96, "num_layers": 2, "num_attention_heads": 6, "num_kv_heads": 2, "multiple_of": 32}
OMNIGEN_SIZES |= {"axes_dim_rope": AXES, "timestep_scale": 1000.0}
OMNIGEN = OMNIGEN_SIZES | {"image_model": "omnigen2", "text_feat_dim": 64}
BOOGU = OMNIGEN_SIZES | {"image_model": "boogu", "instruction_feat_dim": 64, "num_double_stream_layers": 2}
HEADS = {"num_layers": 2, "num_attention_heads": 6, "attention_head_dim": 16}
MAGE = HEADS | {"image_model": "mage_flow", "axes_dims_rope": AXES}
LENS = HEADS | {"image_model": "lens", "axes_dims_rope": AXES, "enc_hidden_dim": 32, "selected_layer_index": [0, 1]}
IDEOGRAM = HEADS | {"image_model": "ideogram4", "intermediate_size": 192, "adaln_dim": 32, "llm_features_dim": 64}
IDEOGRAM |= {"mrope_section": [4, 2, 2]}
JOY = {"image_model": "joyimage", "hidden_size": 96, "num_attention_heads": 6, "num_layers": 2, "text_dim": 64}
JOY |= {"rope_dim_list": AXES}
ERNIE = {"image_model": "ernie", "hidden_size": 96, "num_attention_heads": 6, "num_layers": 2, "ffn_hidden_size": 192}
ERNIE |= {"text_in_dim": 64, "rope_axes_dim": AXES}
# Its text adapter has no settings, and is most of the file.
ANIMA = PREDICT_2 | {"image_model": "anima", "crossattn_emb_channels": 1024}
T5_TOKENS = {"t5xxl_ids": token_ids("t5", 5)[0], "t5xxl_weights": torch.ones(5)}


def image(config, latent=PICTURE, extras=None, **more):
    return Architecture("image", config, latent, extras or {}, **more)


IMAGE = {
    "SD3": image(SD3, PICTURE, pooled(32)),
    "AuraFlow": image(AURA, FOUR_CHANNELS, text=(6, 2048)),
    "PixArtAlpha": image(
        catalogue.PIXART | catalogue.PIXART_ALPHA,
        PIXART_LATENT,
        {"width": 304, "height": 272},
        extra_weights={"pos_embed": [1, 4096, 192]},
    ),
    "PixArtSigma": image(catalogue.PIXART, PIXART_LATENT),
    "HunyuanDiT": image(HUNYUAN_DIT, FOUR_CHANNELS, TEXT_MASK | MT5),
    "HunyuanDiT1": image(
        HUNYUAN_DIT | {"image_model": "hydit1", "size_cond": True, "use_style_cond": True},
        FOUR_CHANNELS,
        TEXT_MASK | MT5,
    ),
    "Lumina2": image(LUMINA),
    "ZImage": image(catalogue.Z_IMAGE | {"dim": 768, "n_heads": 6}),
    "HiDream": image(HIDREAM, PICTURE, pooled(32) | {"conditioning_llama3": seeded("llama", 1, 3, 5, 64)}),
    "Omnigen2": image(OMNIGEN, PICTURE, REFERENCE | NO_PADDING),
    "Boogu": image(BOOGU, PICTURE, REFERENCE | NO_PADDING),
    "QwenImage": image(catalogue.QWEN | {"num_attention_heads": 6}, STILL, STILL_REFERENCE),
    "MageFlow": image(MAGE, PACKED, text=(8, 2560)),
    "Lens": image(LENS, PACKED, TEXT_MASK),
    "JoyImage": image(JOY, STILL, {"reference_latents": [seeded("reference", *STILL)]}, text=(7, 64)),
    "Ideogram4": image(IDEOGRAM, PACKED),
    "Krea2": image(catalogue.KREA, STILL, text=(8, 192)),
    "ErnieImage": image(ERNIE, PACKED),
    "Kandinsky5Image": image(KANDINSKY | {"visual_embed_dim": 64}, PICTURE, pooled(32)),
    "CosmosT2IPredict2": image(PREDICT_2, STILL),
    "Anima": image(ANIMA, STILL, T5_TOKENS, text=(7, 1024)),
}
