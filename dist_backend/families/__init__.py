"""One record for each model family. Nothing here knows of ranks."""

import importlib

from ..weights.header import Header
from ..weights.relayout import relayout
from .record import Family

# Each module has a `FAMILY`. They import diffusers, which takes seconds, so they are loaded on demand.
_MODULES = ("wan", "flux", "minimax_h3", "ltx2")


def all_families() -> list[Family]:
    return [importlib.import_module(f"{__name__}.{module}").FAMILY for module in _MODULES]


def in_original_layout(header: Header) -> Header:
    """`header`, translated if it has diffusers' names for a family that has others in its own files."""
    # Of the original layouts only LTX's has these too. Other files need not wait for diffusers to be imported.
    if "proj_out.weight" not in header.entries or "patchify_proj.weight" in header.entries:
        return header
    families = [(family, family.diffusers) for family in all_families() if family.diffusers]
    for family, layout in families:
        if all(marker in header.entries for marker in layout.markers):
            return relayout(header, layout, family.keys)
    raise header.error(
        f"has diffusers' names for its weights, which Parallel DiT reads only for "
        f"{' and '.join(family.name for family, _ in families)}. Use the model's single file, or the stock loader."
    )


def detect(header: Header) -> Family:
    families = all_families()
    for family in families:
        if all(marker in header.entries for marker in family.markers):
            return family
    names = ", ".join(family.name for family in families)
    raise header.error(f"is not a model that Parallel DiT supports ({names}). Use the stock loader.")
