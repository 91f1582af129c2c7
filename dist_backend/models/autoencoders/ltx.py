"""The convolutional decoder of LTX-2's video VAE, for whole tiles.

A file lists its own blocks, in any order. diffusers' class is built for a few fixed orders.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ...weights.header import Header
from ...weights.keymap import KeyMap
from .record import Autoencoder

_STRIDES = {"compress_time": (2, 1, 1), "compress_space": (1, 2, 2), "compress_all": (2, 2, 2)}


def _activated(x: Tensor) -> Tensor:
    return F.silu(x / (x.square().mean(dim=1, keepdim=True) + 1e-8).sqrt_(), inplace=True)


class Conv(nn.Module):
    """A 3D convolution that pads in time by repeating the first and the last frame."""

    def __init__(self, shape: tuple[int, ...], config: Mapping[str, Any]) -> None:
        super().__init__()
        mode = config.get("spatial_padding_mode", "reflect")
        self.conv = nn.Conv3d(shape[1], shape[0], 3, padding=(0, 1, 1), padding_mode=mode)
        self._is_causal = config.get("causal_decoder", False)

    def forward(self, x: Tensor) -> Tensor:
        first, last = x[:, :, :1], x[:, :, -1:]
        return self.conv(torch.cat([first, first, x] if self._is_causal else [first, x, last], dim=2))


class Residual(nn.Module):
    def __init__(self, conv: Callable[[str], Conv], name: str) -> None:
        super().__init__()
        self.conv1, self.conv2 = conv(f"{name}.conv1"), conv(f"{name}.conv2")

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(_activated(self.conv1(_activated(x)))).add_(x)


class Upsample(nn.Module):
    def __init__(self, conv: Conv, stride: tuple[int, int, int], has_shortcut: bool) -> None:
        super().__init__()
        self.conv, self._stride, self._has_shortcut = conv, dict(zip("tyx", stride, strict=True)), has_shortcut

    def forward(self, x: Tensor) -> Tensor:
        out = self._spread(self.conv(x))
        if self._has_shortcut:
            shortcut = self._spread(x)
            out += shortcut.repeat(1, out.shape[1] // shortcut.shape[1], 1, 1, 1)
        return out[:, :, self._stride["t"] - 1 :]

    def _spread(self, x: Tensor) -> Tensor:
        return rearrange(x, "b (c t y x) f h w -> b c (f t) (h y) (w x)", **self._stride)


class Decoder(nn.Module):
    def __init__(self, header: Header) -> None:
        super().__init__()
        config = header.settings("vae")

        def conv(name: str) -> Conv:
            return Conv(header.shape(f"decoder.{name}.conv.weight"), config)

        self.conv_in, self.conv_out, self.up_blocks = conv("conv_in"), conv("conv_out"), nn.Sequential()
        for number, (kind, sizes) in enumerate(reversed(config["decoder_blocks"])):
            if kind == "res_x":
                stack = f"up_blocks.{number}.res_blocks"
                blocks = (Residual(conv, f"{stack}.{at}") for at in range(header.count(f"decoder.{stack}")))
                self.up_blocks.append(nn.Sequential(OrderedDict(res_blocks=nn.Sequential(*blocks))))
            else:
                has_shortcut = kind == "compress_all" and isinstance(sizes, dict) and sizes.get("residual", False)
                self.up_blocks.append(Upsample(conv(f"up_blocks.{number}.conv"), _STRIDES[kind], has_shortcut))
        self.latent_channels, self._patch = self.conv_in.conv.in_channels, config.get("patch_size", 1)
        self.mean, self.deviation = (nn.Parameter(torch.empty(self.latent_channels)) for _ in range(2))

    def decode(self, latent: Tensor) -> Tensor:
        latent = torch.addcmul(self.mean[:, None, None, None], latent, self.deviation[:, None, None, None])
        pixels = self.conv_out(_activated(self.up_blocks(self.conv_in(latent))))
        return rearrange(pixels, "b (c x y) f h w -> b c f (h y) (w x)", x=self._patch, y=self._patch)


_STATISTICS = {"per_channel_statistics.mean-of-means": "mean", "per_channel_statistics.std-of-means": "deviation"}


def build(header: Header) -> tuple[Decoder, KeyMap]:
    return Decoder(header), _STATISTICS | {f"decoder.{name}": name for name in ("conv_in", "conv_out", "up_blocks")}


AUTOENCODER = Autoencoder(
    "LTX-2 decoder", "decoder.up_blocks.0.res_blocks.0.conv1.conv.weight", build, Residual, ("decoder.", *_STATISTICS)
)
