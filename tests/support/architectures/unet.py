"""One U-Net, which no engine splits."""

from .record import SIDES, Architecture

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

UNET = {"SD15": Architecture("unet", SD_15, (1, 4, *(side // 2 for side in SIDES)), text=(7, 768), source="shapes")}
