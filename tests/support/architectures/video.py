"""Video models other than Wan's."""

from .. import catalogue
from ..cases import all_but_first_frame
from ..models import seeded
from .record import FRAMES, FRAMES_UNPATCHED, TEXT_MASK, Architecture, pooled

CLIP = (1, 16, *FRAMES)
FIRST_FRAME_GIVEN = all_but_first_frame(1, 1, *FRAMES)
FROM_IMAGE = {"concat_latent_image": seeded("image", *CLIP), "concat_mask": FIRST_FRAME_GIVEN}
WIDE = {"hidden_size": 768, "num_heads": 6}
HUNYUAN = catalogue.HUNYUAN | WIDE
HUNYUAN_TEXT = pooled(768) | {"guidance": 2.0}
HUNYUAN_15_CLIP = (1, 32, *FRAMES_UNPATCHED)
HUNYUAN_15_TEXT = {"pooled_output": None, "conditioning_byt5small": seeded("glyphs", 1, 6, 1472)}
LTX_HEADS = {"num_attention_heads": 6, "cross_attention_dim": 96}
LTX_AV = catalogue.TINY_LTX | LTX_HEADS | {"image_model": "ltxav", "connector_num_layers": 2}
LTX_AV |= {"audio_num_attention_heads": 6, "audio_cross_attention_dim": 96}
LTX_AV |= {"connector_num_attention_heads": 6, "audio_connector_num_attention_heads": 6}
LTX_CLIP = (1, 128, *FRAMES_UNPATCHED)
MINIMAX = catalogue.MINIMAX | {"num_attention_heads": 6, "token_refiner_num_layers": 2}
COG = catalogue.COG | {"num_attention_heads": 6}
# Its first noise level is so high that the sampler's own rounding from there would near the tolerance.
COG_OPTIONS = {"source": "shapes", "sampling": {"denoise": 0.6}, "needs_fp32": True}
MOCHI = {
    "image_model": "mochi_preview",
    "depth": 3,
    "num_heads": 6,
    "hidden_size_x": 96,
    "hidden_size_y": 48,
    # ComfyUI insists on a feed-forward 12,288 wide.
    "mlp_ratio_x": 128.0,
    "learn_sigma": False,
    "in_channels": 12,
    "qk_norm": True,
    "qkv_bias": False,
    "out_bias": True,
    "posenc_preserve_area": True,
    "timestep_scale": 1000.0,
    "use_t5": True,
    "t5_feat_dim": 64,
}
COSMOS_SIZES = {
    "max_img_h": 32,
    "max_img_w": 32,
    "max_frames": 16,
    "in_channels": 16,
    "out_channels": 16,
    "patch_spatial": 2,
    "patch_temporal": 1,
    "model_channels": 144,
    "num_heads": 6,
    "num_blocks": 2,
    "crossattn_emb_channels": 64,
    "pos_emb_cls": "rope3d",
    "use_adaln_lora": True,
    "adaln_lora_dim": 32,
}
COSMOS = COSMOS_SIZES | {
    "image_model": "cosmos",
    "block_x_format": "THWBD",
    "affline_emb_norm": True,
    "extra_per_block_abs_pos_emb": True,
    "extra_per_block_abs_pos_emb_type": "learnable",
}
PREDICT_2 = COSMOS_SIZES | {
    "image_model": "cosmos_predict2",
    "pos_emb_learnable": True,
    "rope_enable_fps_modulation": False,
}
KANDINSKY = {
    "image_model": "kandinsky5",
    "in_text_dim": 64,
    "in_text_dim2": 32,
    "time_dim": 32,
    "model_dim": 96,
    "ff_dim": 192,
    "num_visual_blocks": 2,
    "axes_dims": [4, 6, 6],
}
# ComfyUI knows this model by its 32nd block.
SEEDVR = {"image_model": "seedvr2", "num_layers": 32, "vid_dim": 72, "heads": 6, "head_dim": 12, "rope_dim": 12}
SEEDVR |= {"txt_in_dim": 64, "norm_eps": 1e-5, "mlp_type": "swiglu", "expand_ratio": 1, "vid_out_norm": True}


def video(config, latent=CLIP, extras=None, **more):
    return Architecture("video", config, latent, extras or {}, **more)


VIDEO = {
    "HunyuanVideo": video(HUNYUAN, CLIP, HUNYUAN_TEXT, source="shapes"),
    "HunyuanVideoI2V": video(HUNYUAN | {"in_channels": 33}, CLIP, HUNYUAN_TEXT | FROM_IMAGE, source="shapes"),
    "HunyuanVideoSkyreelsI2V": video(HUNYUAN | {"in_channels": 32}, CLIP, HUNYUAN_TEXT | FROM_IMAGE, source="shapes"),
    "HunyuanVideo15": video(
        catalogue.HUNYUAN_15 | WIDE,
        HUNYUAN_15_CLIP,
        HUNYUAN_15_TEXT | {"clip_vision_output": seeded("clip", 1, 6, 1152)},
        source="shapes",
    ),
    "HunyuanVideo15_SR_Distilled": video(
        catalogue.HUNYUAN_SR | WIDE,
        HUNYUAN_15_CLIP,
        HUNYUAN_15_TEXT | {"concat_latent_image": seeded("low", 1, 66, *FRAMES_UNPATCHED)},
        source="shapes",
    ),
    "LTXV": video(catalogue.LTX_VIDEO | catalogue.TINY_LTX_VIDEO | LTX_HEADS, LTX_CLIP, TEXT_MASK, source="header"),
    "LTXAV": video(
        LTX_AV,
        [LTX_CLIP, (1, 8, 13, 16)],
        {"unprocessed_ltxav_embeds": True, "frame_rate": 24},
        text=(7, 192),
        mask=[all_but_first_frame(1, 1, *FRAMES_UNPATCHED, first=0.3)],
        source="header",
    ),
    "MiniMaxH3": video(MINIMAX, [(1, 24, 7, 10, 10), (1, 32, 2, 11)], source="shapes"),
    "CogVideoX_T2V": video(COG, **COG_OPTIONS),
    "CogVideoX_I2V": video(COG | {"in_channels": 32}, CLIP, FROM_IMAGE, **COG_OPTIONS),
    "CogVideoX_Inpaint": video(COG | {"in_channels": 48}, CLIP, FROM_IMAGE, **COG_OPTIONS),
    "GenmoMochi": video(MOCHI, (1, 12, *FRAMES), TEXT_MASK),
    "CosmosT2V": video(COSMOS),
    "CosmosI2V": video(COSMOS | {"in_channels": 17}, mask=[FIRST_FRAME_GIVEN]),
    "CosmosI2VPredict2": video(PREDICT_2 | {"in_channels": 17}, mask=[FIRST_FRAME_GIVEN]),
    "Kandinsky5": video(KANDINSKY, CLIP, pooled(32)),
    "SeedVR2": video(SEEDVR, CLIP, {"condition": seeded("low", 1, 17, *FRAMES)}),
}
