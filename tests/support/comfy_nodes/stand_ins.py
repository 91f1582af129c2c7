"""Stand-ins for what stock nodes take from encoders, trainers and VAEs that ComfyUI builds only at full size."""

import os
from types import SimpleNamespace

import folder_paths
import torch

from .registry import node


@node({"name": "STRING"}, ("*",))
def TestValue(name):
    return (torch.load(os.path.join(folder_paths.get_input_directory(), name), weights_only=True),)


@node({"attributes": "*"}, ("*",))
def TestObject(attributes):
    return (SimpleNamespace(**attributes),)


@node({}, ("VAE",))
def TestAudioVae():
    """For LTX-2. Its latent is the waveform, cut into frames."""
    return (SimpleNamespace(encode=lambda waveform: waveform.reshape(1, 8, -1, 16)),)


@node({}, ("VAE",))
def TestSplatVae():
    """It has the sizes that TripoSplat's preview reads, and decodes nothing."""
    decoder = SimpleNamespace(gaussians_per_point=32, gs=SimpleNamespace(model_channels=64))
    return (SimpleNamespace(first_stage_model=decoder, vae_dtype=torch.float32),)
