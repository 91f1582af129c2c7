"""What the demo model reads and writes: a few words in, a small picture of a house out.

The model is a Wan 2.1 transformer with one frame and no VAE. Its "latent" is the picture itself,
with each 2x2 square of pixels folded into the channels.
"""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F

TIMES = ("day", "sunset", "night")
WALLS = ("red", "yellow", "blue", "white")
SIDES = ("left", "right")
BLANK = "blank"
WORDS = (*TIMES, *WALLS, *SIDES, BLANK)
NO_PROMPT = (BLANK,) * 3

PIXELS = 64
LATENT_SHAPE = (12, 1, PIXELS // 2, PIXELS // 2)
POSITION_CHANNELS = 12


def encode_prompt(words: Sequence[str]) -> torch.Tensor:
    """One token for each word: `[tokens, vocabulary]`."""
    return F.one_hot(torch.tensor([WORDS.index(word) for word in words]), len(WORDS)).float() * 4


def to_latent(pictures: torch.Tensor) -> torch.Tensor:
    """`[batch, 3, height, width]` in 0..1 to `[batch, *LATENT_SHAPE]`."""
    return F.pixel_unshuffle(pictures * 4 - 2, 2).unsqueeze(2)


def to_pictures(latent: torch.Tensor) -> torch.Tensor:
    return ((F.pixel_shuffle(latent.squeeze(2), 2) + 2) / 4).clamp(0, 1)


def with_positions(latent: torch.Tensor) -> torch.Tensor:
    """Append channels that say where each pixel is.

    Rope gives only relative positions, from which half an hour of training is too short to learn where the sky is.
    """
    return torch.cat(
        [latent, _position_channels(*latent.shape[-2:]).to(latent).expand(len(latent), -1, -1, -1, -1)], dim=1
    )


@functools.cache
def _position_channels(height: int, width: int) -> torch.Tensor:
    axes = torch.stack(torch.meshgrid(torch.linspace(0, 1, height), torch.linspace(0, 1, width), indexing="ij"))
    angles = torch.cat([axes * torch.pi * turns for turns in (1, 3, 7)])
    return torch.cat([angles.sin(), angles.cos()])[None, :, None]
