"""The decoder of MiniMax H3's video VAE: a transformer over one tile. ComfyUI cuts the tiles and blends them.

diffusers' class has separate q, k and v layers. The files interleave them head by head, which no run of rows describes.
"""

import math

import comfy_kitchen as kitchen
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ...weights.header import Header
from ...weights.keymap import KeyMap, under
from .record import Autoencoder

_HEAD = 64
# How many of a head's columns rope rotates.
_ROTATED = 48
_EPS = 1e-5
_BLOCK = {"attn.to_qkv": "to_qkv", "attn.to_out": "to_out", "ff.w1": "w1", "ff.w2": "w2"}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width, _EPS), nn.RMSNorm(width, _EPS)
        self.scale1, self.scale2 = nn.Parameter(torch.empty(width)), nn.Parameter(torch.empty(width))
        self.to_qkv, self.to_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.w1, self.w2 = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor, rope: Tensor) -> Tensor:
        q, k, v = self.to_qkv(self.norm1(hidden)).unflatten(2, (-1, 3, _HEAD)).unbind(3)
        q, k = (F.rms_norm(each, (_HEAD,), eps=_EPS) for each in (q, k))
        q[..., :_ROTATED], k[..., :_ROTATED] = kitchen.apply_rope_split_half(q[..., :_ROTATED], k[..., :_ROTATED], rope)
        out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        hidden = torch.addcmul(hidden, self.to_out(out.nan_to_num_().transpose(1, 2).flatten(2)), self.scale1)
        gate, value = self.w1(self.norm2(hidden)).chunk(2, dim=-1)
        return torch.addcmul(hidden, self.w2(F.silu(gate).mul_(value)), self.scale2)


def _rope(latent: Tensor, others: int) -> Tensor:
    """Positions run from -1 to 1 along each side. The `others` tokens are at the centre."""
    sides = latent.shape[2:]
    axes = (2 * (torch.arange(0.5, side, device=latent.device, dtype=latent.dtype) / side) - 1 for side in sides)
    positions = F.pad(torch.cartesian_prod(*axes), (0, 0, 0, others)).float()
    speeds = 100.0 ** -torch.arange(0, 1, 6 / _ROTATED, device=latent.device)
    angles = (2 * math.pi * positions[..., None] * speeds).flatten(1)
    matrices = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], dim=-1)
    return matrices.unflatten(-1, (2, 2))[None, :, None].to(latent.dtype)


class Decoder(nn.Module):
    scale = 16

    def __init__(self, header: Header) -> None:
        super().__init__()
        width, self.latent_channels = header.shape("decoder.x_embedder.weight")
        self.post_quant_conv = nn.Conv3d(self.latent_channels, self.latent_channels, 1)
        self.x_embedder, self.proj_out = nn.Linear(self.latent_channels, width), nn.Linear(width, 3 * 4 * self.scale**2)
        self.register_tokens = nn.Parameter(torch.empty(header.shape("decoder.register_tokens")))
        self.mask_token, self.norm_out = nn.Parameter(torch.empty(1, 1, width)), nn.LayerNorm(width, _EPS)
        self.blocks = nn.ModuleList(Block(width) for _ in range(header.count("decoder.transformer_blocks")))

    def decode(self, latent: Tensor) -> Tensor:
        tokens = self.x_embedder(self.post_quant_conv(latent).flatten(2).mT)
        others = F.pad(self.register_tokens, (0, 0, 0, 1)).expand(len(tokens), -1, -1)
        hidden, rope = torch.cat([tokens, others], dim=1), _rope(latent, others.shape[1])
        for block in self.blocks:
            hidden = block(hidden, rope)
        sizes = {"f": latent.shape[2], "h": latent.shape[3], "c": 3, "y": self.scale, "x": self.scale}
        pixels = self.proj_out(self.norm_out(hidden[:, : tokens.shape[1]]))
        return rearrange(pixels, "b (f h w) (c t y x) -> b c (f t) (h y) (w x)", **sizes)


def build(header: Header) -> tuple[Decoder, KeyMap]:
    own = {f"decoder.{name}": name for name in ("x_embedder", "proj_out", "register_tokens", "mask_token", "norm_out")}
    return Decoder(header), own | under("decoder.transformer_blocks.*", "blocks.*", _BLOCK)


AUTOENCODER = Autoencoder(
    "MiniMax H3 decoder", "decoder.transformer_blocks.0.scale1", build, Block, ("decoder.", "post_quant_conv.")
)
