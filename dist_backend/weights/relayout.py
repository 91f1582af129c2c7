"""Presenting weights that have diffusers' names as if they were in the model's original layout.

A fused tensor is then a list of runs of bytes in the real files. Detection, LoRAs and sharding need know no more.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .header import Header, Stored, Weight, cut
from .keymap import KeyMap, in_file_layout, rename


@dataclass(frozen=True)
class DiffusersLayout:
    # A file is in this layout if it has all these weights.
    markers: tuple[str, ...]
    # diffusers' names -> those of the family's model, where it has moved a module.
    moved: KeyMap = field(default_factory=dict)
    # Entries of config.json that cannot be told from the shapes, each with the only value that is supported.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    # Entries of config.json that the original layout keeps, under the same name, in its header.
    carried: tuple[str, ...] = ()
    # Suffixes of the names of weights that published folders have, and that diffusers does not read either.
    dropped: tuple[str, ...] = ()


def relayout(header: Header, layout: DiffusersLayout, keys: KeyMap) -> Header:
    config = header.settings("folder")
    for name, value in layout.fixed.items():
        if config.get(name, value) != value:
            raise header.error(f"has {name} = {config[name]} in its config.json, and only {value} is supported.")
    kept = {name: weight for name, weight in header.entries.items() if not name.endswith(layout.dropped)}
    named = {rename(name, layout.moved)[0]: weight for name, weight in kept.items()}
    entries = {name: _fuse(header, name, *found) for name, found in in_file_layout(named, keys).items()}
    settings = {name: config[name] for name in layout.carried if name in config}
    described = {"config": json.dumps({"transformer": settings, "folder": config})}
    return replace(header, entries=entries, metadata=header.metadata | described)


def _fuse(header: Header, name: str, found: list[Weight | None], swapped: bool) -> Weight:
    parts = [part for part in found if part is not None]
    if len(parts) < len(found):
        raise header.error(f"lacks some of the weights that make up {name}. Use a complete copy of the model.")
    if len(parts) == 1 and not swapped:
        return parts[0]
    kinds = {(part.data.dtype, part.shape[1:], part.format, part.options.get("type")) for part in parts}
    if len(kinds) > 1 or any(part.scales or not part.shape for part in parts):
        raise header.error(
            f"has the parts of {name} under diffusers' names, with separate scales or types. "
            "Use a file of this model in its original layout."
        )
    first, rows = parts[0], sum(part.shape[0] for part in parts)
    extents = tuple(extent for part in parts for extent in part.data.extents)
    if swapped:
        size = first.data.size
        extents = (*cut(extents, size // 2, size), *cut(extents, 0, size // 2))
    data = Stored(first.data.dtype, (sum(part.data.shape[0] for part in parts), *first.data.shape[1:]), extents)
    return replace(first, shape=(rows, *first.shape[1:]), data=data)
