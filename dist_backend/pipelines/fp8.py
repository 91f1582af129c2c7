"""A T5 encoder's matrices in 8 bits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FP8 = torch.float8_e4m3fn


class Fp8Linear(nn.Module):
    """An fp8 layer with a scale for each row. T5's weights exceed fp8's range, and diffusers' casting has no scales."""

    packed: Tensor
    scale: Tensor

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight, limit = layer.weight.detach().float(), torch.finfo(_FP8).max
        scale = (weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-2) / limit).to(layer.weight.dtype)
        # As bytes, so that a change of the model's dtype leaves them alone.
        self.register_buffer("packed", (weight / scale.float()).clamp(-limit, limit).to(_FP8).view(torch.uint8))
        self.register_buffer("scale", scale)
        # T5 casts its activations to this dtype.
        self.weight, self.bias = nn.Parameter(layer.weight.new_empty(0), requires_grad=False), layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.packed.view(_FP8).to(x.dtype) * self.scale.to(x.dtype), self.bias)


def to_fp8(encoder: Any) -> None:
    for name in [name for name, each in encoder.named_modules() if isinstance(each, nn.Linear)]:
        encoder.set_submodule(name, Fp8Linear(encoder.get_submodule(name)))
