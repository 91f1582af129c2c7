"""The VAEs that workers can run. Nothing here knows of ranks."""

from dataclasses import replace

import torch
from torch import nn

from ...weights.header import Header
from ...weights.keymap import Rows, map_rows
from . import kl, ltx, minimax_h3, wan
from .record import Autoencoder


def detect(header: Header) -> Autoencoder:
    for each in (wan.AUTOENCODER, wan.UNDER_DIFFUSERS_NAMES, kl.AUTOENCODER, minimax_h3.AUTOENCODER, ltx.AUTOENCODER):
        if each.marker in header.entries:
            return each
    raise header.error("has no VAE that Parallel DiT can split. Use the stock loader.")


def build_on_meta(header: Header) -> tuple[Autoencoder, nn.Module, dict[str, tuple[Rows, ...]]]:
    """The kind of VAE, its model with no weights, and where in the file each weight is."""
    kind = detect(header)
    header = replace(header, entries={key: each for key, each in header.entries.items() if key.startswith(kind.parts)})
    try:
        with torch.device("meta"):
            module, keys = kind.build(header)
    except (ValueError, LookupError, ArithmeticError) as error:
        raise header.error(f"has sizes that no {kind.name} has ({error}). Use the stock loader.") from error
    return kind, module, map_rows(header, keys, {name: tuple(each.shape) for name, each in module.state_dict().items()})
