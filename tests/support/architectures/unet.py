"""U-Nets, which are shared out by rows."""

from ..models import seeded
from .record import SIDES, Architecture, pooled

# ComfyUI knows SD 1.5 by its width and its text's. It reads the rest from the file.
SD_15 = {
    "image_size": 32,
    "use_spatial_transformer": True,
    "legacy": False,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 320,
    "context_dim": 768,
    "num_res_blocks": [1],
    "channel_mult": [1],
    "transformer_depth": [1],
    "transformer_depth_output": [0, 1],
    "transformer_depth_middle": -1,
}

SDXL = SD_15 | {"context_dim": 2048, "num_classes": "sequential", "adm_in_channels": 2816}
SDXL |= {"use_linear_in_transformer": True, "use_temporal_attention": False}
# Its batch rows are the frames of one video, which its layers mix.
SVD = SDXL | {"in_channels": 8, "context_dim": 1024, "adm_in_channels": 768, "merge_strategy": "learned_with_images"}
SVD |= dict.fromkeys(
    ("use_temporal_attention", "use_temporal_resblock", "extra_ff_mix_layer", "use_spatial_context"), True
)
SVD |= {"merge_factor": 0.0, "video_kernel_size": [3, 1, 1]}
CASCADE = {"c_cond": 64, "c_hidden": [64, 64], "nhead": [4, 4], "blocks": [[1, 1], [1, 1]]}
CASCADE_C = CASCADE | {"stable_cascade_stage": "c", "c_clip_text": 64, "c_clip_text_pooled": 64}
CASCADE_B = CASCADE | {"stable_cascade_stage": "b", "c_clip": 64, "level_config": ["CT", "CTA"]}
CASCADE_B |= {"block_repeat": [[1, 1], [2, 2]]}
LATENT = (1, 4, *(side // 2 for side in SIDES))

UNET = {
    "SD15": Architecture("unet", SD_15, LATENT, text=(7, 768), source="shapes"),
    "SDXL": Architecture("unet", SDXL, LATENT, pooled(1280), text=(7, 2048)),
    "SVD_img2vid": Architecture("unet", SVD, (3, *LATENT[1:]), text=(1, 1024)),
    "Stable_Cascade_C": Architecture("unet", CASCADE_C, (1, 16, *LATENT[2:]), pooled(64)),
    "Stable_Cascade_B": Architecture(
        "unet", CASCADE_B, (1, 4, *SIDES), pooled(64) | {"stable_cascade_prior": seeded("prior", 1, 16, 3, 4)}
    ),
}
