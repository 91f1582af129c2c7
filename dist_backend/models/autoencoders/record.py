"""What a VAE declares.

Its model has `encode` and `decode`, from tensor to tensor, `latent_channels`, and `scale`: the pixels along a side
of one latent cell. Rows may reach each other only through convolutions, zero padding, group norms and attention.
A model that is given only whole tiles to decode is free of that rule, and needs no `encode` or `scale`.
One that diffusers' pipelines use also has `moments`: the latent's mean and log variance, along the channels.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from ...weights.header import Header
from ...weights.keymap import KeyMap

_USUAL_PARTS = ("encoder.", "decoder.", "conv1.", "conv2.", "quant_conv.", "post_quant_conv.", "bn.running_")


@dataclass(frozen=True)
class Autoencoder:
    name: str
    # A file has this VAE if it has this weight.
    marker: str
    # Called on the meta device.
    build: Callable[[Header], tuple[nn.Module, KeyMap]]
    # A cancel is noticed before each module of this class.
    block: type
    # The beginnings of its weights' names. Files from training also hold a loss and its running averages.
    parts: tuple[str, ...] = _USUAL_PARTS
