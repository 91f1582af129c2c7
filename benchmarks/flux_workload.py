"""A step shaped like Flux.1's at 1024 x 1024, cut to one block of each kind."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from einops import rearrange

from .workloads import Workload

_POOLED = 768


@dataclass(frozen=True)
class FluxWorkload(Workload):
    def __str__(self) -> str:
        return (
            f"Flux, {self.blocks} double and {self.blocks} single block(s), {self.heads} heads of 128, "
            f"{self.tokens:,} image and {self.text_tokens} text tokens, {self.dtype}"
        )

    def write_model(self, path: Path, quantised: str | None = None) -> Path:
        torch.manual_seed(0)
        sizes = {"num_layers": self.blocks, "num_single_layers": self.blocks, "num_attention_heads": self.heads}
        torch.nn.Module.to(FluxTransformer2DModel(**sizes), self.torch_dtype).save_pretrained(path)
        return path

    def inputs(self, device: str = "cpu") -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        latent, timestep, text = super().inputs(device)
        return latent[:, :, 0], timestep / 1000, text

    def read_model(self, path: str) -> torch.nn.Module:
        return FluxTransformer2DModel.from_pretrained(path, torch_dtype=self.torch_dtype, local_files_only=True)

    def folder_of(self, path: Path) -> Path:
        return path

    def arguments(self, latent: torch.Tensor, timestep: torch.Tensor, text: torch.Tensor) -> dict[str, Any]:
        positions = torch.cartesian_prod(*(torch.arange(float(each), device=latent.device) for each in self.grid))
        return {
            "hidden_states": rearrange(latent, "b c (h y) (w x) -> b (h w) (c y x)", y=2, x=2),
            "encoder_hidden_states": text,
            "pooled_projections": text.new_zeros(len(text), _POOLED),
            "timestep": timestep,
            "img_ids": positions,
            "txt_ids": timestep.new_zeros(text.shape[1], 3),
        }


FLUX_WORKLOADS = {
    "reference": FluxWorkload(24, 12288, 1, (1, 64, 64)),
    "real": FluxWorkload(24, 12288, 12, (1, 64, 64), dtype="bfloat16"),
    "tiny": FluxWorkload(2, 1024, 1, (1, 8, 8), text_tokens=8),
}
