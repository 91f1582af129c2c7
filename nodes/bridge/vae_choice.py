"""Which VAEs the workers can run, and in which way."""

import logging
from collections.abc import Sequence
from typing import Any

import comfy.sd

from ...dist_backend.config import ParallelConfig
from ...dist_backend.errors import InputError
from ...dist_backend.pool import ModelSpec
from ...dist_backend.weights.files import read_part
from ...dist_backend.weights.header import Header, short_name
from .vae import ParallelVAE
from .video_vae import LtxVAE, MiniMaxVAE

# By ComfyUI's class for the decoder.
_KINDS: dict[str, Any] = {
    "comfy.ldm.wan.vae.Decoder3d": ParallelVAE,
    "comfy.ldm.wan.vae2_2.Decoder3d": ParallelVAE,
    "comfy.ldm.modules.diffusionmodules.model.Decoder": ParallelVAE,
    "comfy.ldm.minimax.vae.ViT3DDecoder": MiniMaxVAE,
    "comfy.ldm.lightricks.vae.causal_video_autoencoder.Decoder": LtxVAE,
}


def parallel_vae(
    stock: comfy.sd.VAE, path: str, prefixes: Sequence[str], config: ParallelConfig | None
) -> comfy.sd.VAE:
    """`stock`, which was read from `path`, on the workers. One that they cannot run is returned as it is."""
    inner = stock.first_stage_model
    if inner is None:
        # A checkpoint with no VAE. Stock reports that when it is used.
        return stock
    decoder = type(getattr(inner, "decoder", None))
    kind = _KINDS.get(f"{decoder.__module__}.{decoder.__name__}")
    for prefix in prefixes if kind else ():
        try:
            header = read_part(path, prefix)
        except InputError:
            # Stock has read it, so it is a pickle.
            break
        if kind and _suits(kind, inner, header):
            if kind is LtxVAE:
                logging.info("Parallel DiT: LTX's VAE runs on the workers under VAE Decode (Tiled), and else as stock.")
            return kind(stock, ModelSpec(path, header.stamp, stock.vae_dtype, stock.vae_dtype, vae=prefix), config)
    logging.warning(
        "Parallel DiT: the VAE in %s runs as stock, on one device. It can split those of Wan, Qwen-Image, Flux, "
        "Flux.2, SD, MiniMax H3 and LTX-2.0 to 2.3, from unquantised safetensors files.",
        short_name(path),
    )
    return stock


def _suits(kind: type, inner: Any, header: Header) -> bool:
    if any(name.endswith(".comfy_quant") for name in header.entries) or "_quantization_metadata" in header.metadata:
        return False
    if kind is LtxVAE and not _is_plain_ltx(header.settings("vae")):
        return False
    # Stock renames the weights of a picture VAE that has diffusers' names, or whose last layers are inside its halves.
    return set(inner.state_dict()) <= set(header.entries) or (
        "decoder.conv_in.weight" in header.entries and "encoder.conv_in.weight" in header.entries
    )


def _is_plain_ltx(config: dict[str, Any]) -> bool:
    """LTX-Video's decoders add random noise, or have blocks of other kinds."""
    known = ("res_x", "compress_time", "compress_space", "compress_all")
    is_plain = all(
        kind in known and not (isinstance(sizes, dict) and sizes.get("inject_noise"))
        for kind, sizes in config.get("decoder_blocks", [("none", 0)])
    )
    return is_plain and config.get("norm_layer") == "pixel_norm" and not config.get("timestep_conditioning")
