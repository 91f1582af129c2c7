"""Reading a model's parameters from its file, one at a time."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from safetensors import SafetensorError, safe_open

from .header import Header
from .keymap import Rows


def read_parameters(header: Header, rows: Mapping[str, Sequence[Rows]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each parameter as the file stores it. A tensor may be a view of the mapped file: copy it to keep it."""
    try:
        with safe_open(header.path, framework="pt") as file:
            for name, parts in rows.items():
                pieces = [file.get_slice(header.prefix + part.source)[part.start : part.stop] for part in parts]
                yield name, pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    except SafetensorError as error:
        raise header.error(f"is damaged ({error}). Download the file again.") from None
