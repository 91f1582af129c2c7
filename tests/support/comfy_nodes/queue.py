"""For the tests of queued prompts."""

import os
import time
from unittest import mock

import comfy.sd
import folder_paths
import torch

from .patches.common import UNDO
from .registry import node, put


@node({"name": "STRING"}, is_output=True)
def TestHoldQueue(name):
    """Until that file is among the inputs."""
    while not os.path.exists(os.path.join(folder_paths.get_input_directory(), name)):
        time.sleep(0.01)
    return ()


@node({"latent": "LATENT"}, ("LATENT",))
def TestAddGlobalNoise(latent):
    return ({"samples": latent["samples"] + torch.randn(latent["samples"].shape)},)


@node({"latent": "LATENT", "model": "MODEL", "name": "STRING"}, is_output=True)
def TestHalveWeightAfter(latent, model, name):
    model.model.diffusion_model.head.head.weight.data.mul_(0.5)
    return put(name, None)


@node({"clip": "CLIP", "name": "STRING"}, ("CLIP",))
def TestHoldClip(clip, name):
    TestHoldQueue(name)
    return (clip,)


ENCODINGS = []


@node({"name": "STRING"}, is_output=True)
def TestCountEncodings(name):
    def encode(*args, real=comfy.sd.CLIP.encode_from_tokens, **kwargs):
        ENCODINGS.append(None)
        return real(*args, **kwargs)

    ENCODINGS.clear()
    UNDO.enter_context(mock.patch.object(comfy.sd.CLIP, "encode_from_tokens", encode))
    return put(name, None)


@node({"name": "STRING"}, is_output=True)
def TestEncodings(name):
    return put(name, len(ENCODINGS))
