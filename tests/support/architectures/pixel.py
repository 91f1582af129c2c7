"""Image models that work on pixels."""

import torch

from .. import catalogue
from ..models import seeded
from .flux import NARROW
from .image import image
from .record import SIDES_UNPATCHED, token_ids

RADIANCE = catalogue.CHROMA | NARROW | {"image_model": "chroma_radiance", "out_dim": 96}
RADIANCE |= {
    "in_channels": 3,
    "out_channels": 3,
    "patch_size": 4,
    "nerf_hidden_size": 16,
    "nerf_mlp_ratio": 2,
    "nerf_depth": 2,
    "nerf_max_freqs": 4,
    "nerf_tile_size": 512,
    "nerf_final_head_type": "conv",
    "nerf_embedder_dtype": None,
    "use_x0": False,
    "use_sequential_txt_ids": False,
}
Z_PIXEL = catalogue.Z_IMAGE | {"image_model": "zimage_pixel", "dim": 288, "n_heads": 6, "axes_dims": [12, 18, 18]}
Z_PIXEL |= {"in_channels": 3, "patch_size": 4, "decoder_in_channels": 48, "decoder_hidden_size": 64}
Z_PIXEL |= {"decoder_num_res_blocks": 2}
PIXEL_DIT = {
    "image_model": "pixeldit_t2i",
    "num_groups": 6,
    "hidden_size": 96,
    "pixel_hidden_size": 8,
    "pixel_attn_hidden_size": 96,
    "pixel_num_groups": 6,
    "patch_depth": 2,
    "patch_size": 4,
    "txt_embed_dim": 64,
}
PID = PIXEL_DIT | {"image_model": "pid", "patch_size": 16, "lq_hidden_dim": 32, "lq_num_res_blocks": 2}
PID |= {"lq_interval": 1}
HIDREAM_O1 = {
    "image_model": "hidream_o1",
    "text_config_overrides": {
        "hidden_size": 48,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 12,
        "num_key_value_heads": 6,
        "head_dim": 16,
        "rope_dims": [4, 2, 2],
    },
    "vision_config_overrides": {"hidden_size": 48, "num_heads": 6, "intermediate_size": 96, "depth": 2},
}
# The token that the model replaces with the timestep.
TIME_TOKEN = torch.tensor([[151673]])


def pixels(patch):
    return (1, 3, *(side * patch for side in SIDES_UNPATCHED))


def prompt_ids(name):
    return {"text_input_ids": torch.cat([token_ids(name, 7), TIME_TOKEN], dim=1)}


PIXEL = {
    "ChromaRadiance": image(RADIANCE, pixels(4), {"guidance": 2.0}),
    "ZImagePixelSpace": image(Z_PIXEL, pixels(4), needs_fp32=True),
    "PixelDiTT2I": image(PIXEL_DIT, pixels(4), prefix="core."),
    "PiD": image(PID, pixels(16), {"lq_latent": seeded("low", 1, 16, 6, 7), "degrade_sigma": torch.tensor([0.1])}),
    "HiDreamO1": image(HIDREAM_O1, pixels(32), prompt_ids("positive"), negative=prompt_ids("negative")),
}
