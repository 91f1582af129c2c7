"""Layers and checks that several families need."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import InputError
from ...weights.header import Header
from .tokens import token_count

MLP = {"0": "linear_1", "2": "linear_2"}


class Modulation(NamedTuple):
    """`values` is `[batch, timesteps, width]`. `rows` gives each token's timestep; without it, all have the first."""

    values: Tensor
    rows: Tensor | None = None

    def parts(self, count: int, layer: nn.Module | None = None) -> list["Modulation"]:
        values = self.values if layer is None else layer(F.silu(self.values))
        return [Modulation(each, self.rows) for each in values.chunk(count, dim=-1)]

    def spread(self) -> Tensor:
        if self.rows is None:
            return self.values if self.values.shape[1] == 1 else self.values[:, :1]
        return self.values[:, self.rows[0]]


def modulate(tokens: Tensor, shift: Modulation, scale: Modulation) -> Tensor:
    return torch.addcmul(shift.spread(), tokens, Modulation(1 + scale.values, scale.rows).spread())


def distinct(values: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """On `device`: the different values of a CPU tensor, and which of them each of its entries is.

    Finding them on a GPU would make the host wait to learn how many there are.
    """
    found, rows = values.unique(return_inverse=True)
    return found.to(device, non_blocking=True), rows.to(device, non_blocking=True)


def finite(tokens: Tensor) -> Tensor:
    """Replace the infinities and NaNs of an fp16 overflow. Called wherever ComfyUI does so."""
    return tokens.nan_to_num(0.0, 65504, -65504) if tokens.dtype == torch.float16 else tokens


class GateFirst(nn.Module):
    """diffusers' SwiGLU has the gate in the second half of its rows, and the files have it in the first."""

    def __init__(self, proj: nn.Linear) -> None:
        super().__init__()
        self.proj = proj

    def forward(self, hidden: Tensor) -> Tensor:
        gate, value = self.proj(hidden).chunk(2, dim=-1)
        return F.silu(gate).mul_(value)


class TokenEmbedding(nn.Module):
    """A convolution whose stride is its size, applied to tokens that are already patches."""

    def __init__(self, header: Header, name: str) -> None:
        super().__init__()
        shape = header.shape(f"{name}.weight")
        self.weight, self.channels = nn.Parameter(torch.empty(shape)), shape[1]
        self.bias = nn.Parameter(torch.empty(shape[0])) if f"{name}.bias" in header.entries else None

    def forward(self, latents: Tensor) -> Tensor:
        return F.linear(latents.to(self.weight.dtype), self.weight.flatten(1), self.bias).to(latents.dtype)


def keep_table(module: nn.Module, attribute: str, header: Header, name: str) -> None:
    """Register a buffer for the file's tensor `name`. The attribute is None if the file lacks that tensor."""
    entry = header.entries.get(name)
    module.register_buffer(attribute, None if entry is None else torch.empty(entry.shape))


def image_lengths(text: int) -> Callable[..., dict[str, int]]:
    """`Family.lengths` for an image model with one token for each 16 by 16 pixels, and that many of `text`."""
    return lambda model, width, height, frames: {"image": token_count(width, height, 16), "text": text}


def require_text(text: Tensor | None, width: int, family: str) -> Tensor:
    if text is None or text.ndim != 3 or text.shape[-1] != width:
        found = "missing" if text is None else f"of shape {list(text.shape)}"
        raise InputError(
            f"The prompt is {found}, but this {family} model reads tokens {width} wide. "
            f"Encode the prompt with {family}'s own text encoder."
        )
    return text


def require_latent(latent: Tensor, dims: int, channels: int, family: str) -> None:
    if latent.ndim != dims or latent.shape[1] != channels or latent.numel() == 0:
        raise InputError(
            f"The latent has shape {list(latent.shape)}, but this {family} model reads {dims} dims with {channels} "
            f"channels. Make the latent with {family}'s own VAE or empty-latent node."
        )


def require_pooled(pooled: Tensor | None, width: int, family: str) -> Tensor:
    if pooled is None or pooled.shape[-1] < width:
        raise InputError(
            f"The prompt has no pooled output of {width} values, which {family} reads. "
            f"Encode the prompt with all of {family}'s own text encoders."
        )
    return pooled[:, :width]
