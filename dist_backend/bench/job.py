"""The step that is measured: one forward of a Wan-shaped model with random weights."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import save_file

from ..families.wan import KEYS
from ..weights.keymap import in_file_layout

TEXT_WIDTH = 4096


@dataclass(frozen=True)
class Job:
    heads: int
    feed_forward: int
    blocks: int
    # Frames, rows and columns of tokens.
    grid: tuple[int, int, int]
    text_tokens: int = 512
    dtype: str = "float32"

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def __str__(self) -> str:
        return (
            f"Wan, {self.blocks} block(s), {self.heads} heads of 128, feed-forward {self.feed_forward:,}, "
            f"{self.tokens:,} video and {self.text_tokens} text tokens, {self.dtype}"
        )

    def plain_model(self) -> WanTransformer3DModel:
        return WanTransformer3DModel(num_attention_heads=self.heads, ffn_dim=self.feed_forward, num_layers=self.blocks)

    def write_model(self, path: Path) -> Path:
        torch.manual_seed(0)
        weights = in_file_layout(self.plain_model().state_dict(), KEYS)
        save_file({name: weight.to(self.torch_dtype) for name, weight in weights.items()}, path)
        return path

    def inputs(self, device: str = "cpu") -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The latent, the timestep and the text."""
        generator = torch.Generator().manual_seed(1)
        frames, rows, columns = self.grid
        shapes = (1, 16, frames, 2 * rows, 2 * columns), (1, self.text_tokens, TEXT_WIDTH)
        latent, text = (torch.randn(shape, generator=generator).to(device, self.torch_dtype) for shape in shapes)
        return latent, torch.tensor([500.0], device=device), text


# The speed job, and the smaller of the two memory jobs. The larger has ten times its frames.
JOBS = {
    # Wan 1.3B cut to two blocks.
    "reference": (Job(12, 8960, 2, (4, 32, 32)), Job(4, 2048, 1, (2, 32, 32))),
    # Wan 1.3B whole, at 832 x 480 and 81 frames.
    "real": (Job(12, 8960, 30, (21, 30, 52), dtype="bfloat16"), Job(12, 8960, 2, (4, 30, 52), dtype="bfloat16")),
    # Only shows that the benchmark runs.
    "tiny": (Job(2, 256, 1, (1, 8, 8), text_tokens=8), Job(2, 256, 1, (1, 8, 8), text_tokens=8)),
}
