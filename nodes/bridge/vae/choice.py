"""Which VAEs the workers can run, and in which way."""

import logging
from collections.abc import Sequence

import comfy.sd
from torch import nn

from ....dist_backend.errors import InputError
from ....dist_backend.planning.config import ParallelConfig
from ....dist_backend.pool import ModelSpec
from ....dist_backend.weights.header import short_name
from ....dist_backend.weights.safetensors_file import read_safetensors
from .parallel_vae import ParallelVAE
from .video_vae import MiniMaxVAE


def parallel_vae(
    stock: comfy.sd.VAE, path: str, prefixes: Sequence[str], config: ParallelConfig | None
) -> comfy.sd.VAE:
    """Move `stock`, which was read from `path`, to the workers. A VAE that they cannot run is returned as it is."""
    inner = stock.first_stage_model
    if inner is None:
        # A checkpoint with no VAE. Stock reports that when it is used.
        return stock
    has_convolutions = any(isinstance(each, nn.Conv2d | nn.Conv3d) for each in inner.modules())
    if not has_convolutions or stock.latent_dim < 2 or stock.extra_1d_channel is not None:
        return _as_stock(stock, path, "has no convolutions over a picture's rows to share out")
    try:
        spec = ModelSpec(path, read_safetensors(path).stamp, stock.vae_dtype, stock.vae_dtype)
    except (InputError, OSError):
        # A pickle, or a preview VAE that stock puts together from several files.
        return _as_stock(stock, path, "is not from one safetensors file in the vae or checkpoints folder")
    kind = MiniMaxVAE if type(inner).__module__ == "comfy.ldm.minimax.vae" else ParallelVAE
    return kind(stock, spec, prefixes, config)


def _as_stock(stock: comfy.sd.VAE, path: str, reason: str) -> comfy.sd.VAE:
    logging.warning("Parallel DiT: the VAE in %s runs as stock, on one device: it %s.", short_name(path), reason)
    return stock
