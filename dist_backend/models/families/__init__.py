"""One record for each model family. Nothing here knows of ranks."""

import importlib
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import nn

from ...errors import InputError
from ...weights.files import read_header
from ...weights.formats import require_known
from ...weights.header import Header
from ...weights.keymap import Rows, map_rows
from ...weights.relayout import relayout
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
    "qwen_image21",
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
# A file with diffusers' names has one of these. A file with original names that does so has one of `_ORIGINAL` too.
_LAST_LAYERS = ("proj_out.weight", "all_final_layer.2-1.linear.weight")
_ORIGINAL = ("patchify_proj.weight", "txt_norm.weight", "txt_in.text_norm.weight", "blocks.0.norm1.linear.weight")


def all_families() -> list[Family]:
    return [importlib.import_module(f"{__name__}.{module}").FAMILY for module in _MODULES]


def in_original_layout(header: Header) -> Header:
    """`header` under the names of its family's original files, if it has diffusers' names instead."""
    # Other files need not wait for diffusers to be imported.
    if header.entries.keys().isdisjoint(_LAST_LAYERS) or any(name in header.entries for name in _ORIGINAL):
        return header
    families = [(family, family.diffusers) for family in all_families() if family.diffusers]
    for family, layout in families:
        if all(marker in header.entries for marker in layout.markers):
            return relayout(header, layout, {**family.keys, **family.more_keys(header)})
    raise header.unsupported(
        f"has diffusers' names for its weights, which Parallel DiT reads only for "
        f"{', '.join(family.name for family, _ in families)}. Use the model's single file, or the stock loader.",
        "a model under diffusers' names",
    )


def read_model(path: str, spare: Collection[str] = ()) -> Header:
    """The model's header in its original layout, less the `spare` tensors, which may be named as in either layout."""
    if not spare:
        return in_original_layout(read_header(path))
    whole = read_header(path)
    header = in_original_layout(whole.without(spare)).without(spare)
    # These hold no weights, but say which variant the file is.
    unused = detect(header).unused
    signs = {name: weight for name, weight in whole.entries.items() if name in spare and name.startswith(unused)}
    return replace(header, entries=header.entries | signs)


def detect(header: Header) -> Family:
    families = all_families()
    for family in families:
        if all(marker in header.entries for marker in family.markers):
            return family
    names = ", ".join(family.name for family in families)
    raise header.unsupported(
        f"is not a model that Parallel DiT supports ({names}). Use the stock loader.", "a model that has no family"
    )


def build_on_meta(header: Header) -> tuple[Family, nn.Module, dict[str, tuple[Rows, ...]]]:
    """The family, its model with no weights, and where in the file each weight is."""
    require_known(header)
    family = detect(header)
    try:
        with torch.device("meta"):
            module = family.build(header)
        family = replace(family, keys={**family.keys, **family.more_keys(header)})
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise header.unsupported(
            f"has sizes that no {family.name} model has ({error}). Use the stock loader."
        ) from error
    shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    return family, module, map_rows(header, family.keys, shapes, family.unused)
