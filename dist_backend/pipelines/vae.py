"""Sending a diffusers VAE's two halves to the workers. Its slicing, tiling and blending stay its own."""

import functools
from collections.abc import Callable
from typing import Any

from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from torch import Tensor, nn

from .transformer import Weightless

# ("moments" or "decode", a tensor) -> the result
Transcode = Callable[[str, Tensor], Tensor]


class _Half(Weightless):
    def __init__(self, vae: Any, work: Callable[[Tensor], Tensor]) -> None:
        super().__init__(vae)
        self._work = work

    def forward(self, x: Tensor, **caches: Any) -> Tensor:
        return self._work(x).to(x.device)


def send_to_workers(vae: Any, transcode: Transcode) -> None:
    encode, decode = (functools.partial(transcode, entry) for entry in ("moments", "decode"))
    halves = _by_whole_videos(vae, encode, decode) if isinstance(vae, AutoencoderKLWan) else (encode, decode)
    vae.encoder, vae.decoder = [_Half(vae, half) for half in halves]
    vae.quant_conv, vae.post_quant_conv = nn.Identity(), nn.Identity()


def _by_whole_videos(
    vae: Any, encode: Callable[[Tensor], Tensor], decode: Callable[[Tensor], Tensor]
) -> tuple[Callable[[Tensor], Tensor], ...]:
    """Wan's loops take a few frames at a time. With the frames folded into the channels, they see one."""
    side = vae.config.patch_size or 1

    def folding(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda video, **options: method(video.flatten(1, 2)[:, :, None], **options)

    def unfolded(folded: Tensor, channels: int) -> Tensor:
        return folded[:, :, 0].unflatten(1, (channels, -1))

    vae._encode, vae._decode = folding(vae._encode), folding(vae._decode)
    return (
        lambda pixels: encode(unfolded(unpatchify(pixels, side), 3)),
        lambda latent: patchify(decode(unfolded(latent, vae.config.z_dim)), side),
    )
