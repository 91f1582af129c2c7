"""One record for each model family. Nothing here knows of ranks."""

import importlib

from ..weights.header import Header
from ..weights.relayout import relayout
from .record import Family

# Each module has a `FAMILY`. They import diffusers, which takes seconds, so they are loaded on demand.
# A variant comes before the family whose markers it shares.
_MODULES = (
    "minimax_h3",
    "ltx2",
    "z_image",
    "wan_vace",
    "wan_animate",
    "wan",
    "qwen_image",
    "krea2",
    "flux2",
    "flux",
    "hunyuan_video",
    "sd3",
    "chroma",
    "ltx_video",
    "cogvideox",
    "pixart",
)
# The original layouts that have a `proj_out`, as all of diffusers' do, each have one of these too.
_ORIGINAL = ("patchify_proj.weight", "txt_norm.weight", "blocks.0.norm1.linear.weight")


def all_families() -> list[Family]:
    return [importlib.import_module(f"{__name__}.{module}").FAMILY for module in _MODULES]


def in_original_layout(header: Header) -> Header:
    """`header`, translated if it has diffusers' names for a family that has others in its own files."""
    # Other files need not wait for diffusers to be imported.
    if "proj_out.weight" not in header.entries or any(name in header.entries for name in _ORIGINAL):
        return header
    families = [(family, family.diffusers) for family in all_families() if family.diffusers]
    for family, layout in families:
        if all(marker in header.entries for marker in layout.markers):
            return relayout(header, layout, family.keys)
    raise header.error(
        f"has diffusers' names for its weights, which Parallel DiT reads only for "
        f"{', '.join(family.name for family, _ in families)}. Use the model's single file, or the stock loader."
    )


def detect(header: Header) -> Family:
    families = all_families()
    for family in families:
        if all(marker in header.entries for marker in family.markers):
            return family
    names = ", ".join(family.name for family in families)
    raise header.error(f"is not a model that Parallel DiT supports ({names}). Use the stock loader.")
