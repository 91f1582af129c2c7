"""The VAEs that workers can run. Nothing here knows of ranks."""

from ..weights.header import Header
from . import kl, ltx, minimax_h3, wan
from .record import Autoencoder


def detect(header: Header) -> Autoencoder:
    for each in (wan.AUTOENCODER, wan.UNDER_DIFFUSERS_NAMES, kl.AUTOENCODER, minimax_h3.AUTOENCODER, ltx.AUTOENCODER):
        if each.marker in header.entries:
            return each
    raise header.error("has no VAE that Parallel DiT can split. Use the stock loader.")
