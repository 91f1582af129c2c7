"""Models of shapes and splats."""

import torch

from ..models import seeded
from .record import Architecture

HUNYUAN = {"image_model": "hunyuan3d2", "context_in_dim": 64, "hidden_size": 96, "num_heads": 6}
HUNYUAN |= {"depth": 2, "depth_single_blocks": 2}
HUNYUAN_21 = {"image_model": "hunyuan3d2_1", "context_dim": 64, "hidden_size": 96, "num_heads": 6, "depth": 5}
HUNYUAN_21 |= {"num_moe_layers": 2, "num_experts": 4, "guidance_cond_proj_dim": None}
TRIPO = {"image_model": "triposplat", "q_token_length": 107, "model_channels": 144, "cond_channels": 64}
TRIPO |= {"num_blocks": 2, "num_heads": 6, "num_head_channels": 24}
TRELLIS = {"image_model": "trellis2", "resolution": 64, "model_channels": 144, "cond_channels": 64, "num_blocks": 2}
TRELLIS |= {"mlp_ratio": 2}
# `[batch index, x, y, z]` of each voxel that is occupied.
VOXELS = torch.cartesian_prod(torch.tensor([0]), *[torch.arange(5)] * 3).int()
SHAPE_STAGE = {
    "embeds": seeded("features", 1, 7, 64),
    "trellis2_generation_mode": "shape_generation",
    "trellis2_coords": VOXELS,
    "trellis2_coord_counts": torch.tensor([len(VOXELS)]),
}

THREE_D = {
    "Hunyuan3Dv2": Architecture("3d", HUNYUAN | {"guidance_embed": True}, (1, 64, 107), {"guidance": 2.0}),
    # ComfyUI knows it by its depth.
    "Hunyuan3Dv2mini": Architecture("3d", HUNYUAN | {"depth": 8}, (1, 64, 107)),
    # With the token that it puts first, there are 107.
    "Hunyuan3Dv2_1": Architecture("3d", HUNYUAN_21, (1, 64, 106)),
    "TripoSplat": Architecture(
        "3d",
        TRIPO,
        [(1, 107, 16), (1, 1, 5)],
        {"reference_latents": [seeded("reference", 1, 128, 2, 3)]},
        text=(11, 64),
    ),
    "Trellis2": Architecture(
        "3d", TRELLIS, (1, 32, len(VOXELS), 1), SHAPE_STAGE, {"embeds": seeded("no features", 1, 7, 64)}
    ),
}
