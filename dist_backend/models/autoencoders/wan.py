"""The VAEs of Wan 2.1 and 2.2."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_wan as layers
from torch import Tensor, nn

from ...weights.header import Header
from ...weights.keymap import KeyMap, Target, under
from .record import Autoencoder

_MOST_SLOTS = 64
_IN_DIFFUSERS = "decoder.mid_block.resnets.0.norm1.gamma"
_RESIDUAL = {
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}
_HALF = {
    "conv1": "conv_in",
    **under("middle.0", "mid_block.resnets.0", _RESIDUAL),
    "middle.1": "mid_block.attentions.0",
    **under("middle.2", "mid_block.resnets.1", _RESIDUAL),
    "head.0": "norm_out",
    "head.2": "conv_out",
}


def _convolve(conv: Any, x: Tensor, earlier: Tensor | None = None) -> Tensor:
    """A causal convolution. diffusers' pads a copy of every input, and convolves two zero frames before a picture."""
    columns, _, rows, _, frames, _ = conv._padding
    weight = conv.weight
    if frames and earlier is not None:
        x, frames = torch.cat([earlier, x], dim=2), frames - earlier.shape[2]
    if frames and x.shape[2] == 1:
        weight = weight[:, :, frames:]
    elif frames:
        x = F.pad(x, (0, 0, 0, 0, frames, 0))
    return F.conv3d(x, weight, conv.bias, conv.stride, (0, rows, columns))


def _normalise(norm: Any, x: Tensor) -> Tensor:
    """An RMS norm that allocates one tensor of its input's size, where diffusers' allocates four."""
    squares = x.float().square().sum(dim=1, keepdim=True)
    return (x * (norm.scale / squares.sqrt_().clamp_(min=1e-12)).to(x.dtype)).mul_(norm.gamma)


class _FrameCache:
    """The last frames that each causal layer has seen, as diffusers' layers keep them: in slots, in order of use."""

    def __init__(self, is_video: bool) -> None:
        self._slots: list[Any] | None = [None] * _MOST_SLOTS if is_video else None
        self._next = [0]

    def run(self, steps: Sequence[nn.Module], x: Tensor, **options: Any) -> Tensor:
        self._next[0] = 0
        for step in steps:
            if isinstance(step, layers.WanCausalConv3d) and self._slots:
                (at,), self._next[0] = self._next, self._next[0] + 1
                earlier = self._slots[at]
                alone = earlier is None or x.shape[2] > 1
                self._slots[at] = x[:, :, -2:] if alone else torch.cat([earlier[:, :, -1:], x], dim=2)
                x = step(x, earlier)
            elif isinstance(step, layers.WanResidualUpBlock):
                x = step(x, self._slots, self._next, **options)
            elif isinstance(step, layers.WanCausalConv3d | layers.WanRMS_norm | nn.SiLU):
                x = step(x)
            else:
                x = step(x, self._slots, self._next)
        return x


class WanVae(layers.AutoencoderKLWan):
    """Has its own loops: diffusers' take four frames at once at full size, and clamp tiles before blending."""

    @property
    def scale(self) -> int:
        return 8 * self.config.patch_size

    @property
    def latent_channels(self) -> int:
        return self.config.z_dim

    def encode(self, pixels: Tensor) -> Tensor:
        return self.moments(pixels).chunk(2, dim=1)[0]

    def moments(self, pixels: Tensor) -> Tensor:
        half, frames = self.encoder, (pixels.shape[2] + 3) // 4
        steps = [half.conv_in, *half.down_blocks, half.mid_block, half.norm_out, half.nonlinearity, half.conv_out]
        # The layers at full size, which come before any that halves the frames.
        large = 2 if self.config.is_residual else 4
        pixels, parts = layers.patchify(pixels.contiguous(), self.config.patch_size), []
        first, rest = _FrameCache(frames > 1), _FrameCache(frames > 1)
        for at in range(frames):
            pairs = pixels[:, :, max(0, 4 * at - 3) : 4 * at + 1].split(2, dim=2)
            parts.append(rest.run(steps[large:], torch.cat([first.run(steps[:large], each) for each in pairs], dim=2)))
        return self.quant_conv(torch.cat(parts, dim=2))

    def decode(self, latent: Tensor) -> Tensor:
        half, parts = self.decoder, []
        steps = [half.conv_in, half.mid_block, *half.up_blocks, half.norm_out, half.nonlinearity, half.conv_out]
        first, rest = _FrameCache(latent.shape[2] > 1), _FrameCache(latent.shape[2] > 1)
        for at, frame in enumerate(self.post_quant_conv(latent).split(1, dim=2)):
            # By then, the frames have been doubled twice.
            pairs = first.run(steps[:4], frame, first_chunk=at == 0).split(2, dim=2)
            parts += [rest.run(steps[4:], each, first_chunk=at == 0) for each in pairs]
        return layers.unpatchify(torch.cat(parts, dim=2), self.config.patch_size)


def _keys(nested: bool) -> KeyMap:
    """Wan 2.1 numbers each half's layers straight through, and Wan 2.2 by level."""
    keys: dict[str, Target] = {"conv1": "quant_conv", "conv2": "post_quant_conv"}
    keys |= under("encoder", "encoder", _HALF) | under("decoder", "decoder", _HALF)
    for level in range(4):
        for at, name in enumerate(("resnets.0", "resnets.1", "downsampler")):
            source, target = (f"{level}.downsamples.{at}", f"{level}.{name}") if nested else (f"{3 * level + at}",) * 2
            keys |= under(f"encoder.downsamples.{source}", f"encoder.down_blocks.{target}", _RESIDUAL)
        for at, name in enumerate(("resnets.0", "resnets.1", "resnets.2", "upsampler" if nested else "upsamplers.0")):
            source = f"{level}.upsamples.{at}" if nested else f"{4 * level + at}"
            keys |= under(f"decoder.upsamples.{source}", f"decoder.up_blocks.{level}.{name}", _RESIDUAL)
    return keys


def build(header: Header) -> tuple[WanVae, KeyMap]:
    by_level = ("decoder.upsamples.0.upsamples.", "decoder.up_blocks.0.upsampler.")
    nested = any(name.startswith(by_level) for name in header.entries)
    if is_diffusers := _IN_DIFFUSERS in header.entries:
        ends = "encoder.conv_in", "decoder.conv_out", "post_quant_conv"
    else:
        ends = "encoder.conv1", "decoder.head.2", "conv2"
    (width, channels), (out_channels, out_width), (latent, _) = (header.shape(f"{name}.weight")[:2] for name in ends)
    model = WanVae(
        base_dim=width,
        decoder_base_dim=out_width,
        z_dim=latent,
        is_residual=nested,
        in_channels=channels,
        out_channels=out_channels,
        patch_size=2 if nested else 1,
    )
    for module in model.modules():
        if isinstance(module, layers.WanCausalConv3d):
            module.forward = functools.partial(_convolve, module)
        elif isinstance(module, layers.WanRMS_norm):
            module.forward = functools.partial(_normalise, module)
        elif isinstance(module, nn.SiLU):
            module.inplace = True
    return model, {} if is_diffusers else _keys(nested)


AUTOENCODER = Autoencoder("Wan VAE", "decoder.middle.0.residual.0.gamma", build, layers.WanResidualBlock)
UNDER_DIFFUSERS_NAMES = replace(AUTOENCODER, marker=_IN_DIFFUSERS)
