"""The VAE of Flux.1 and of Stable Diffusion."""

import torch.nn.functional as F
from diffusers.models.autoencoders.vae import Decoder, Encoder
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from ..weights.header import Header
from ..weights.keymap import KeyMap, Target, under
from .record import Autoencoder

_RESIDUAL = {"nin_shortcut": "conv_shortcut"}


class Attention(nn.Module):
    """The files keep these four layers as convolutions, where diffusers has matrices."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width, eps=1e-6)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(width, width, 1) for _ in range(4))

    def forward(self, x: Tensor, temb: None = None) -> Tensor:
        normed = self.norm(x)
        q, k, v = (layer(normed).flatten(2).mT.contiguous()[:, None] for layer in (self.q, self.k, self.v))
        return x + self.proj_out(F.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape))


class KL(nn.Module):
    def __init__(self, header: Header) -> None:
        super().__init__()
        levels, channels = header.count("encoder.down"), header.shape("decoder.conv_in.weight")[1]
        multiples, self.scale = (1, 2, 4, 4)[:levels], 2 ** (levels - 1)
        narrow, wide = header.shape("encoder.conv_in.weight")[0], header.shape("decoder.conv_in.weight")[0]
        self.encoder = Encoder(3, channels, ("DownEncoderBlock2D",) * levels, [narrow * each for each in multiples])
        self.decoder = Decoder(channels, 3, ("UpDecoderBlock2D",) * levels, [wide // 4 * each for each in multiples])
        self.encoder.mid_block.attentions[0] = Attention(4 * narrow)
        self.decoder.mid_block.attentions[0] = Attention(wide)
        self.latent_channels = channels
        mixes = "post_quant_conv.weight" in header.entries
        self.quant_conv = nn.Conv2d(2 * channels, 2 * channels, 1) if mixes else nn.Identity()
        self.post_quant_conv = nn.Conv2d(channels, channels, 1) if mixes else nn.Identity()

    def encode(self, pixels: Tensor) -> Tensor:
        return self.quant_conv(self.encoder(pixels)).chunk(2, dim=1)[0]

    def decode(self, latent: Tensor) -> Tensor:
        return self.decoder(self.post_quant_conv(latent))


def build(header: Header) -> tuple[KL, KeyMap]:
    levels, keys = header.count("encoder.down"), dict[str, Target]()
    for half in ("encoder", "decoder"):
        keys |= under(f"{half}.mid.block_1", f"{half}.mid_block.resnets.0", _RESIDUAL)
        keys |= under(f"{half}.mid.block_2", f"{half}.mid_block.resnets.1", _RESIDUAL)
        keys |= {f"{half}.mid.attn_1": f"{half}.mid_block.attentions.0", f"{half}.norm_out": f"{half}.conv_norm_out"}
    blocks = {
        name: target for at in range(3) for name, target in under(f"block.{at}", f"resnets.{at}", _RESIDUAL).items()
    }
    for level in range(levels):
        keys |= under(
            f"encoder.down.{level}", f"encoder.down_blocks.{level}", blocks | {"downsample": "downsamplers.0"}
        )
        keys |= under(
            f"decoder.up.{level}", f"decoder.up_blocks.{levels - 1 - level}", blocks | {"upsample": "upsamplers.0"}
        )
    model = KL(header)
    for module in model.modules():
        if isinstance(module, nn.SiLU):
            module.inplace = True
    return model, keys


AUTOENCODER = Autoencoder("Flux and SD VAE", "decoder.mid.block_1.conv1.weight", build, ResnetBlock2D)
