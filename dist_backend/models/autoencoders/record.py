"""What a VAE declares.

Its model has `encode` and `decode`, from tensor to tensor, `latent_channels`, and `scale`: the pixels along a side
of one latent cell. Workers each take a band of rows, so only convolutions, zero padding, group norms and attention
may mix rows. A model that only decodes whole tiles is free of that rule, and needs no `encode` or `scale`.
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
    # Makes the model, and the table from the file's names to its own. Called on the meta device.
    build: Callable[[Header], tuple[nn.Module, KeyMap]]
    # The worker checks for a cancel before each module of this class.
    block: type
    # The prefixes of its weights' names. Files from training also hold a loss and its running averages.
    parts: tuple[str, ...] = _USUAL_PARTS
