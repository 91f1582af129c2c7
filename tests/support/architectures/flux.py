"""Flux and the image models built from its blocks."""

from .. import catalogue
from ..models import seeded
from .record import SIDES, SIDES_UNPATCHED, Architecture, pooled

WIDE = {"hidden_size": 768, "num_heads": 6}
NARROW = {"hidden_size": 96, "num_heads": 6, "axes_dim": [4, 6, 6]}
FLUX = catalogue.FLUX | WIDE
GUIDED = pooled(32) | {"guidance": 2.0}
PICTURE = (1, 16, *SIDES)
LONGCAT = {"guidance_embed": False, "vec_in_dim": None, "context_in_dim": 3584, "txt_ids_dims": [1, 2]}
HUNYUAN_IMAGE = catalogue.HUNYUAN | NARROW | {"vec_in_dim": None, "in_channels": 64, "out_channels": 64}

FLUX_LIKE = {
    "Flux": Architecture(
        "image", FLUX, PICTURE, GUIDED | {"reference_latents": [seeded("reference", 1, 16, 4, 6)]}, source="shapes"
    ),
    "FluxSchnell": Architecture("image", FLUX | {"guidance_embed": False}, PICTURE, pooled(32), source="shapes"),
    "FluxInpaint": Architecture(
        "image",
        FLUX | {"in_channels": 96},
        PICTURE,
        GUIDED | {"concat_latent_image": seeded("image", *PICTURE)},
        source="shapes",
    ),
    "Flux2": Architecture(
        "image",
        catalogue.FLUX_2 | WIDE,
        (1, 128, *SIDES_UNPATCHED),
        {"guidance": 2.0, "reference_latents": [seeded("reference", 1, 128, 2, 3)]},
        source="shapes",
    ),
    "Chroma": Architecture("image", catalogue.CHROMA | WIDE | {"out_dim": 768}, PICTURE, {"guidance": 2.0}),
    "LongCatImage": Architecture("image", FLUX | NARROW | LONGCAT, PICTURE, text=(8, 3584)),
    "HunyuanImage21": Architecture(
        "image",
        HUNYUAN_IMAGE | {"patch_size": [1, 1], "axes_dim": [8, 8], "byt5": True},
        (1, 64, *SIDES_UNPATCHED),
        {"conditioning_byt5small": seeded("glyphs", 1, 6, 1472), "guidance": 2.0},
    ),
    "HunyuanImage21Refiner": Architecture(
        "image",
        HUNYUAN_IMAGE | {"patch_size": [1, 1, 1], "in_channels": 128, "meanflow": True},
        (1, 64, 1, *SIDES_UNPATCHED),
        {"concat_latent_image": seeded("image", 1, 32, 1, *SIDES_UNPATCHED), "guidance": 2.0},
        is_empty=True,
    ),
}
