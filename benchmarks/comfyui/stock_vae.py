"""Times stock ComfyUI's VAE. Its arguments are `Wan|Flux encode|decode SETUP`.

It also writes the VAE's file, and beside it what our workers need to build the same.
"""

import os
import sys

import torch
from safetensors.torch import save_file

from ..report.models import MODELS, Vae
from ..rival import Forward, Setup, serve
from ..sections.vae import RECIPE, vae_input
from .stock import start_comfyui


def write(kind: str, setup: Setup) -> None:
    import comfy.sd

    vae = MODELS[f"{kind.lower()}_vae"]
    assert isinstance(vae, Vae)
    weights = comfy.sd.VAE({name: torch.zeros(shape) for name, shape in vae.shapes.items()}).get_sd()
    torch.manual_seed(0)
    save_file({name: torch.randn(each.shape) / each[0].numel() ** 0.5 for name, each in weights.items()}, setup.path)


def load(setup: Setup) -> Forward:
    kind, entry = sys.argv[1:3]
    start_comfyui(setup)
    import comfy.model_management
    import comfy.sd
    import comfy.utils

    from ...nodes.native.host import own_settings
    from ...nodes.native.plain_data import vae_recipe

    if not os.path.exists(setup.path):
        write(kind, setup)
    vae = comfy.sd.VAE(comfy.utils.load_torch_file(setup.path), dtype=setup.workload.torch_dtype)
    torch.save((own_settings(), vae_recipe(vae, [""])), setup.path + RECIPE)
    comfy.model_management.load_models_gpu([vae.patcher], force_full_load=True)
    tensor = vae_input(setup.workload, kind, entry)
    return lambda *unused: getattr(vae.first_stage_model, entry)(tensor.to(setup.device))


if __name__ == "__main__":
    serve(load)
