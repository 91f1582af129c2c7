"""How attention's tensors travel: as they are, or rounded to 8 bits with a scale for each token and head."""

from dataclasses import dataclass

import torch
from torch import Tensor

_SCALE_BYTES = 4


@dataclass(frozen=True)
class WireFormat:
    in_8_bits: bool = False

    def pack(self, tensor: Tensor) -> Tensor:
        if not self.in_8_bits:
            return tensor
        scale = (tensor.abs().amax(-1, keepdim=True).float() / 127).clamp_(min=torch.finfo(torch.float32).tiny)
        scale_bytes = scale.flatten().view(torch.int8).view(*scale.shape[:-1], _SCALE_BYTES)
        return torch.cat([(tensor / scale).round_().to(torch.int8), scale_bytes], dim=-1)

    def new_packed(self, like: Tensor) -> Tensor:
        """An empty tensor of the shape and dtype that `pack` would give for `like`."""
        if not self.in_8_bits:
            return like.new_empty(like.shape)
        return like.new_empty(*like.shape[:-1], like.shape[-1] + _SCALE_BYTES, dtype=torch.int8)

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        if not self.in_8_bits:
            return packed
        scale = packed.new_empty(*packed.shape[:-1], 1, dtype=torch.float32)
        scale.view(torch.int8).copy_(packed[..., -_SCALE_BYTES:])
        return (packed[..., :-_SCALE_BYTES] * scale).to(dtype)


EXACT = WireFormat()
