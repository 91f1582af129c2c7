"""Tiny seeded transformers of diffusers, on which the backend is tested. The oracle is diffusers in this process."""

import functools

import diffusers
import torch

from comfyui_parallel_dit.dist_backend.pipelines.folder_model import FolderModel
from comfyui_parallel_dit.dist_backend.pool.engine_session import Shortcuts

from .cases import distance
from .models import seeded, weight

# A run's latent drifts by more at some steps than at others.
DRIFT = (0, 0.002, 0.004, 0.5, 0.502, 0.504)


def wan_inputs(batch=2, frames=3, height=10, width=14, text=5):
    return {
        "hidden_states": seeded("x", batch, 16, frames, height, width),
        "timestep": torch.linspace(500, 900, batch),
        "encoder_hidden_states": seeded("text", batch, text, 64),
    }


def flux_inputs(batch=2, height=7, width=11, text=17):
    return {
        "hidden_states": seeded("x", batch, height * width, 64),
        "encoder_hidden_states": seeded("text", batch, text, 64),
        "pooled_projections": seeded("pooled", batch, 32),
        "timestep": torch.linspace(0.5, 0.9, batch),
        "img_ids": torch.cartesian_prod(*(torch.arange(float(each)) for each in (1, height, width))),
        "txt_ids": torch.zeros(text, 3),
    }


def sd3_inputs():
    return {
        "hidden_states": seeded("x", 2, 16, 14, 22),
        "encoder_hidden_states": seeded("text", 2, 7, 64),
        "pooled_projections": seeded("pooled", 2, 32),
        "timestep": torch.tensor([500.0, 900.0]),
    }


_WAN = {"num_attention_heads": 2, "ffn_dim": 512, "num_layers": 2, "text_dim": 64, "rope_max_seq_len": 128}
_FLUX = {"num_attention_heads": 2, "num_layers": 2, "num_single_layers": 2}
_SD3 = {"num_attention_heads": 5, "attention_head_dim": 32, "num_layers": 3, "caption_projection_dim": 160}
_PROMPT = {"joint_attention_dim": 64, "pooled_projection_dim": 32}
# No count of tokens divides by 2, 3 or 4.
TINY = {
    "wan": ("WanTransformer3DModel", _WAN, wan_inputs),
    "flux": ("FluxTransformer2DModel", _FLUX | _PROMPT, flux_inputs),
    "sd3": (
        "SD3Transformer2DModel",
        _SD3 | _PROMPT | {"pos_embed_max_size": 16, "qk_norm": "rms_norm", "dual_attention_layers": (0,)},
        sd3_inputs,
    ),
}


def drifted(inputs, amount):
    latent = inputs["hidden_states"]
    return inputs | {"hidden_states": latent + amount * seeded("drift", *latent.shape).to(latent.dtype)}


def cast(inputs, dtype):
    return {name: each.to(dtype) if "states" in name or "pooled" in name else each for name, each in inputs.items()}


class Tiny:
    def __init__(self, name, folder, variant="", **changes):
        """Another `variant` has other values, and the `changes` are to its config."""
        kind, config, inputs = TINY[name]
        self.folder, self.inputs, self._kind = folder, inputs(), getattr(diffusers, kind)
        model = self._kind(**config | changes)
        for key, each in model.named_parameters():
            each.data = weight(variant + key, each.shape)
        model.save_pretrained(folder)
        self.bytes = sum(each.nbytes for each in model.state_dict().values())
        self.on = functools.cache(lambda pool, dtype=torch.float32: FolderModel(pool, folder, dtype))

    def load(self, dtype=torch.float32):
        return self._kind.from_pretrained(self.folder, torch_dtype=dtype).eval()

    @torch.inference_mode()
    def plain(self, inputs=None, dtype=torch.float32):
        return self.load(dtype)(**cast(inputs or self.inputs, dtype), return_dict=False)[0]

    @functools.cached_property
    def expected(self):
        return self.plain()

    def job(self, pool, inputs=None, step=0, approximations=None, name="prompt"):
        return self.on(pool).job(inputs or self.inputs, Shortcuts(name, step, approximations))

    def step(self, pool, plan, *job):
        """One call of a run, which goes on. It takes the arguments of `job`."""
        return self.on(pool).call_each(plan, [self.job(pool, *job)])[0]

    def call(self, pool, plan, inputs=None):
        """One exact call, which keeps nothing for another."""
        return self.on(pool).call(plan, inputs or self.inputs)

    def run(self, pool, plan, inputs=None, approximations=lambda step: None, drift=DRIFT):
        """Every step's output."""
        inputs = inputs or self.inputs
        try:
            return [self.step(pool, plan, drifted(inputs, by), at, approximations(at)) for at, by in enumerate(drift)]
        finally:
            self.on(pool).end_run()

    def error(self, pool, plan):
        """Of two steps with the same inputs. The second replays recorded blocks, and has the true stale keys."""
        return distance(self.run(pool, plan, drift=(0, 0)), [self.expected] * 2)

    def left_out(self, pool):
        return self.on(pool).client.left_out
