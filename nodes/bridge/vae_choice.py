"""Which VAEs the workers can run, and in which way."""

import logging
from collections.abc import Sequence
from typing import Any

import comfy.sd

from ...dist_backend.errors import InputError
from ...dist_backend.planning.config import ParallelConfig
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
_QUANTISED_SUFFIXES = (".comfy_quant", ".weight_scale", ".scale_weight")
_PARTS = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.")


def parallel_vae(
    stock: comfy.sd.VAE, path: str, prefixes: Sequence[str], config: ParallelConfig | None
) -> comfy.sd.VAE:
    """Move `stock`, which was read from `path`, to the workers. A VAE that they cannot run is returned as it is."""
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
            # Stock could read this file and we cannot, so it is a pickle.
            break
        if kind and _suits(kind, inner, header):
            if kind is LtxVAE:
                logging.info("Parallel DiT: LTX's VAE runs on the workers under VAE Decode (Tiled), and else as stock.")
            spare = header.entries.keys() - inner.state_dict() if _has_own_names(inner, header) else ()
            spec = ModelSpec(path, header.stamp, stock.vae_dtype, stock.vae_dtype, vae=prefix, spare=spare)
            return kind(stock, spec, config)
    logging.warning(
        "Parallel DiT: the VAE in %s runs as stock, on one device. It can split those of Wan, Qwen-Image, Flux, "
        "Flux.2, SD, MiniMax H3 and LTX-2.0 to 2.3, from unquantised safetensors files.",
        short_name(path),
    )
    return stock


def _suits(kind: type, inner: Any, header: Header) -> bool:
    # A checkpoint's list of quantised layers may name only its transformer's, so the VAE's own tensors decide.
    if any(name.endswith(_QUANTISED_SUFFIXES) for name in header.entries):
        return False
    if kind is LtxVAE and not _is_plain_ltx(header.settings("vae")):
        return False
    if _has_own_names(inner, header):
        return True
    # Stock renames the weights of a picture VAE that has diffusers' names, or whose last layers are inside its halves.
    # Which of those are spare is then not known, so there must be none.
    counts = {sum(name.startswith(_PARTS) for name in names) for names in (inner.state_dict(), header.entries)}
    return len(counts) == 1 and {"decoder.conv_in.weight", "encoder.conv_in.weight"} <= header.entries.keys()


def _has_own_names(inner: Any, header: Header) -> bool:
    return inner.state_dict().keys() <= header.entries.keys()


def _is_plain_ltx(config: dict[str, Any]) -> bool:
    """Whether the workers can run this decoder. LTX-Video's add random noise, or have blocks of other kinds."""
    known = ("res_x", "compress_time", "compress_space", "compress_all")
    for kind, sizes in config.get("decoder_blocks", [("none", 0)]):
        if kind not in known or (isinstance(sizes, dict) and sizes.get("inject_noise")):
            return False
    return config.get("norm_layer") == "pixel_norm" and not config.get("timestep_conditioning")
