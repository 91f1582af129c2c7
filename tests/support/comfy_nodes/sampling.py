"""Guiders and noise of the kinds that other packs have."""

import json
from unittest import mock

import comfy.samplers
import torch

from .patches.common import UNDO
from .registry import from_the_pack, node, put


class GuiderWithMemory(comfy.samplers.CFGGuider):
    """A shallow copy would share its list."""

    def sample(self, *args, **kwargs):
        self.seen.clear()
        return super().sample(*args, **kwargs)

    def predict_noise(self, *args, **kwargs):
        self.seen.append(super().predict_noise(*args, **kwargs))
        return sum(self.seen) / len(self.seen)


@node({"model": "MODEL", "positive": "CONDITIONING", "negative": "CONDITIONING"}, ("GUIDER",))
def TestGuiderWithMemory(model, positive, negative):
    guider = GuiderWithMemory(model)
    guider.set_conds(positive, negative)
    guider.seen = []
    return (guider,)


class FixedNoise:
    seed = 0

    def generate_noise(self, latent):
        return torch.randn(latent["samples"].shape, generator=torch.Generator().manual_seed(3))


@node({}, ("NOISE",))
def TestFixedNoise():
    return (FixedNoise(),)


@node({"speeds": "STRING", "name": "STRING"}, is_output=True)
def TestSetSpeeds(speeds, name):
    """As if the workers had been found to have these speeds, until the patches are undone."""
    balancer = from_the_pack("dist_backend.pool.balance").LoadBalancer
    UNDO.enter_context(mock.patch.object(balancer, "speeds", lambda *arguments: json.loads(speeds)))
    return put(name, None)
