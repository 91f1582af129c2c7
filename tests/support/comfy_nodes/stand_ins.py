"""Stand-ins for what stock nodes take from encoders, trainers and VAEs that ComfyUI builds only at full size."""

import copy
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


@node({"upscale_model": "UPSCALE_MODEL", "change": "STRING"}, ("UPSCALE_MODEL",))
def TestChangeUpscaler(upscale_model, change):
    changed = copy.copy(upscale_model)
    changed._model = module = copy.deepcopy(upscale_model.model)
    if patcher := getattr(changed, "patcher", None):
        changed.patcher = type(patcher)(module, patcher.load_device, patcher.offload_device)
    if change == "hook":
        module.register_forward_hook(lambda module, arguments, out: out.flip(-1))
    elif change == "setting":
        module.body[0].padding_mode = "reflect"
    else:
        module.body[0].weight.mul_(-1)
    return (changed,)
