"""The step that is measured: one forward of a Wan-shaped model with random weights."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file, save_file

from ..dist_backend.weights.wan_names import own_name
from .report.models import QUANTISATIONS

TEXT_WIDTH = 4096


@dataclass(frozen=True)
class Workload:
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

    def _shapes(self) -> dict[str, torch.Size]:
        with torch.device("meta"):
            parameters = self.plain_model().state_dict()
        return {own_name(name): weight.shape for name, weight in parameters.items()}

    def _block_matrices(self) -> dict[str, torch.Size]:
        return {name: shape for name, shape in self._shapes().items() if name.startswith("blocks.") and len(shape) == 2}

    @property
    def block_bytes(self) -> int:
        values = sum(shape.numel() for name, shape in self._shapes().items() if name.startswith("blocks.0."))
        return values * self.torch_dtype.itemsize

    def write_model(self, path: Path, quantised: str | None = None) -> Path:
        """`quantised` is a key of `QUANTISATIONS`, for the blocks' matrices."""
        torch.manual_seed(0)
        weights = {own_name(name): weight for name, weight in self.plain_model().state_dict().items()}
        tensors = {name: weight.to(self.torch_dtype) for name, weight in weights.items()}
        if quantised:
            from comfy_kitchen.tensor import QuantizedTensor

            mark, layout, options = QUANTISATIONS[quantised]
            for name in self._block_matrices():
                tensors |= QuantizedTensor.from_float(weights[name], layout, **options).state_dict(name)
                tensors[name.replace(".weight", ".comfy_quant")] = torch.tensor(list(json.dumps(mark).encode())).byte()
        save_file(tensors, path)
        return path

    def read_model(self, path: str) -> Any:
        """Load the file as plain diffusers would, with the same layers kept in fp32."""
        model = self.plain_model()
        stored = load_file(path)
        model.load_state_dict({name: stored[own_name(name)] for name in model.state_dict()})
        for name, parameter in model.named_parameters():
            if not any(kept in name.split(".") for kept in model._keep_in_fp32_modules):
                parameter.data = parameter.data.to(self.torch_dtype)
        return model

    def folder_of(self, path: Path) -> Path:
        """The same model as diffusers saves it. It is written beside the file, at first use."""
        if not (folder := path.with_suffix("")).exists():
            self.read_model(str(path)).save_pretrained(folder)
        return folder

    def arguments(self, latent: torch.Tensor, timestep: torch.Tensor, text: torch.Tensor) -> dict[str, Any]:
        """Those of diffusers' forward."""
        return {"hidden_states": latent, "timestep": timestep, "encoder_hidden_states": text}

    def plain_forward(self, model: Any, *inputs: torch.Tensor) -> torch.Tensor:
        return model(*self.arguments(*inputs).values(), return_dict=False)[0]

    def lora(self, rank: int) -> dict[str, torch.Tensor]:
        """A random LoRA for every matrix of every block."""
        tensors = {}
        for name, (rows, columns) in self._block_matrices().items():
            layer = f"diffusion_model.{name.removesuffix('.weight')}"
            tensors[f"{layer}.lora_A.weight"] = torch.randn(rank, columns, dtype=torch.bfloat16) / columns
            tensors[f"{layer}.lora_B.weight"] = torch.randn(rows, rank, dtype=torch.bfloat16)
        return tensors

    def inputs(self, device: str = "cpu") -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The latent, the timestep and the text."""
        generator = torch.Generator().manual_seed(1)
        frames, rows, columns = self.grid
        shapes = (1, 16, frames, 2 * rows, 2 * columns), (1, self.text_tokens, TEXT_WIDTH)
        latent, text = (torch.randn(shape, generator=generator).to(device, self.torch_dtype) for shape in shapes)
        return latent, torch.tensor([500.0], device=device), text


# The speed workload, and the smaller of the two memory workloads. The larger has ten times its frames.
WORKLOADS = {
    # Wan 1.3B cut to two blocks.
    "reference": (Workload(12, 8960, 2, (4, 32, 32)), Workload(4, 2048, 1, (2, 32, 32))),
    # Wan 1.3B whole, at 832 x 480 and 81 frames.
    "real": (
        Workload(12, 8960, 30, (21, 30, 52), dtype="bfloat16"),
        Workload(12, 8960, 2, (4, 30, 52), dtype="bfloat16"),
    ),
    # Only shows that the benchmark runs.
    "tiny": (Workload(2, 256, 1, (1, 8, 8), text_tokens=8), Workload(2, 256, 1, (1, 8, 8), text_tokens=8)),
}
WEIGHT_WORKLOADS = {
    # A file of 2.2 GB.
    "reference": Workload(10, 7680, 16, (4, 32, 32)),
    "real": WORKLOADS["real"][0],
    "tiny": Workload(2, 256, 2, (1, 8, 8), text_tokens=8),
}
PIPELINE_WORKLOADS = {
    # Half as wide as Wan 1.3B, so that 20 steps take about a minute.
    "reference": Workload(6, 4480, 8, (2, 32, 24), text_tokens=128),
    "real": replace(WORKLOADS["real"][0], blocks=8),
    "tiny": WEIGHT_WORKLOADS["tiny"],
}
# The largest of the planner's sizes.
PLANNER_WORKLOADS = {
    "reference": Workload(6, 3072, 2, (2, 32, 32), text_tokens=16),
    "real": replace(WORKLOADS["real"][0], blocks=4),
    "tiny": Workload(2, 256, 1, (1, 16, 16), text_tokens=8),
}
