"""One record for each model family. Nothing here knows of ranks."""

import importlib

from ..weights.header import Header
from .record import Family

# Each module has a `FAMILY`. They import diffusers, which takes seconds, so they are loaded on demand.
_MODULES = ("wan", "flux", "minimax_h3", "ltx2")


def all_families() -> list[Family]:
    return [importlib.import_module(f"{__name__}.{module}").FAMILY for module in _MODULES]


def detect(header: Header) -> Family:
    families = all_families()
    for family in families:
        if all(marker in header.entries for marker in family.markers):
            return family
    names = ", ".join(family.name for family in families)
    raise header.error(f"is not a model that Parallel DiT supports ({names}). Use the stock loader.")
