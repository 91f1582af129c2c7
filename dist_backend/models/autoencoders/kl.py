"""The VAE of Flux.1, Flux.2 and Stable Diffusion, under its original names or diffusers'."""

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.vae import Decoder, Encoder
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from ...weights.header import Header
from ...weights.keymap import KeyMap, Target, under, under_each
from .record import Autoencoder

_RESIDUAL = {"nin_shortcut": "conv_shortcut"}
_ATTENTION = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"}
_OLDER_ATTENTION = {"query": "q", "key": "k", "value": "v", "proj_attn": "proj_out"}
_STATISTICS_EPS = 1e-4


class Pointwise(nn.Module):
    """A linear layer whose weight is a 1x1 convolution in the original files, and a matrix in diffusers'."""

    def __init__(self, width: int, is_matrix: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty((width, width) if is_matrix else (width, width, 1, 1)))
        self.bias = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.flatten(1), self.bias)


class Attention(nn.Module):
    def __init__(self, width: int, has_matrices: bool) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width, eps=1e-6)
        self.q, self.k, self.v, self.proj_out = (Pointwise(width, has_matrices) for _ in range(4))

    def forward(self, x: Tensor, temb: None = None) -> Tensor:
        cells = self.norm(x).flatten(2).mT[:, None]
        out = F.scaled_dot_product_attention(self.q(cells), self.k(cells), self.v(cells))
        return x + self.proj_out(out).mT.reshape(x.shape)


def _levels(header: Header) -> int:
    return header.count("encoder.down") or header.count("encoder.down_blocks")


class KL(nn.Module):
    def __init__(self, header: Header) -> None:
        super().__init__()
        levels, (wide, channels) = _levels(header), header.shape("decoder.conv_in.weight")[:2]
        multiples, narrow = (1, 2, 4, 4)[:levels], header.shape("encoder.conv_in.weight")[0]
        self.encoder = Encoder(3, channels, ("DownEncoderBlock2D",) * levels, [narrow * each for each in multiples])
        self.decoder = Decoder(channels, 3, ("UpDecoderBlock2D",) * levels, [wide // 4 * each for each in multiples])
        has_matrices = not header.count("encoder.down")
        self.encoder.mid_block.attentions[0] = Attention(4 * narrow, has_matrices)
        self.decoder.mid_block.attentions[0] = Attention(wide, has_matrices)
        mixes = any(name.endswith("post_quant_conv.weight") for name in header.entries)
        self.quant_conv = nn.Conv2d(2 * channels, 2 * channels, 1) if mixes else nn.Identity()
        self.post_quant_conv = nn.Conv2d(channels, channels, 1) if mixes else nn.Identity()
        # Flux.2 folds each square of four cells into one, and standardises it.
        self._side = 2 if "bn.running_mean" in header.entries else 1
        self.latent_channels, self.scale = channels * self._side**2, 2 ** (levels - 1) * self._side
        if self._side > 1:
            self.mean, self.variance = (nn.Parameter(torch.empty(self.latent_channels)) for _ in range(2))

    def moments(self, pixels: Tensor) -> Tensor:
        return self.quant_conv(self.encoder(pixels))

    def encode(self, pixels: Tensor) -> Tensor:
        latent = self.moments(pixels).chunk(2, dim=1)[0]
        if self._side == 1:
            return latent
        return F.batch_norm(F.pixel_unshuffle(latent, self._side), self.mean, self.variance, eps=_STATISTICS_EPS)

    def decode(self, latent: Tensor) -> Tensor:
        if self._side > 1:
            latent = latent * (self.variance + _STATISTICS_EPS).sqrt()[:, None, None] + self.mean[:, None, None]
            latent = F.pixel_shuffle(latent, self._side)
        return self.decoder(self.post_quant_conv(latent))


def build(header: Header) -> tuple[KL, KeyMap]:
    levels, keys = _levels(header), dict[str, Target]({"bn.running_mean": "mean", "bn.running_var": "variance"})
    keys |= {"encoder.quant_conv": "quant_conv", "decoder.post_quant_conv": "post_quant_conv"}
    for half in ("encoder", "decoder"):
        keys |= under(f"{half}.mid_block.attentions.0", f"{half}.mid_block.attentions.0", _ATTENTION | _OLDER_ATTENTION)
        keys |= under(f"{half}.mid.block_1", f"{half}.mid_block.resnets.0", _RESIDUAL)
        keys |= under(f"{half}.mid.block_2", f"{half}.mid_block.resnets.1", _RESIDUAL)
        keys |= {f"{half}.mid.attn_1": f"{half}.mid_block.attentions.0", f"{half}.norm_out": f"{half}.conv_norm_out"}
    blocks = under_each({f"block.{at}": f"resnets.{at}" for at in range(3)}, _RESIDUAL)
    down, up = blocks | {"downsample": "downsamplers.0"}, blocks | {"upsample": "upsamplers.0"}
    for level in range(levels):
        keys |= under(f"encoder.down.{level}", f"encoder.down_blocks.{level}", down)
        keys |= under(f"decoder.up.{level}", f"decoder.up_blocks.{levels - 1 - level}", up)
    model = KL(header)
    for module in model.modules():
        if isinstance(module, nn.SiLU):
            module.inplace = True
    return model, keys


AUTOENCODER = Autoencoder("Flux and SD VAE", "decoder.conv_in.weight", build, ResnetBlock2D)
