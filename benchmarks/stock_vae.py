"""For `parallel-dit bench`: stock ComfyUI's VAE. `stock_vae.py Wan|Flux encode|decode SETUP` also writes its file."""

import os
import sys

import torch
from safetensors.torch import save_file

from comfyui_parallel_dit.benchmarks.stock_comfyui import start_comfyui
from comfyui_parallel_dit.dist_backend.bench.rival import Forward, Setup, serve
from comfyui_parallel_dit.dist_backend.bench.vae import vae_input

_WAN_WIDTH = 96


def write(kind: str, setup: Setup) -> None:
    import comfy.sd

    # Enough for ComfyUI to know which VAE to build.
    width = _WAN_WIDTH
    marks: dict[str, tuple[int, ...]]
    if kind == "Wan":
        marks = {"decoder.middle.0.residual.0.gamma": (4 * width, 1, 1, 1), "decoder.head.0.gamma": (width, 1, 1, 1)}
        marks |= {"encoder.conv1.weight": (width, 3, 3, 3, 3), "decoder.head.2.weight": (3, width, 3, 3, 3)}
    else:
        marks = {"decoder.conv_in.weight": (512, 16, 3, 3), "decoder.up.3.upsample.conv.weight": (512, 512, 3, 3)}
    weights = comfy.sd.VAE({name: torch.zeros(shape) for name, shape in marks.items()}).get_sd()
    torch.manual_seed(0)
    save_file({name: torch.randn(each.shape) / each[0].numel() ** 0.5 for name, each in weights.items()}, setup.path)


def load(setup: Setup) -> Forward:
    kind, entry = sys.argv[1:3]
    start_comfyui(setup)
    import comfy.model_management
    import comfy.sd
    import comfy.utils

    if not os.path.exists(setup.path):
        write(kind, setup)
    vae = comfy.sd.VAE(comfy.utils.load_torch_file(setup.path), dtype=setup.job.torch_dtype)
    comfy.model_management.load_models_gpu([vae.patcher], force_full_load=True)
    tensor = vae_input(setup.job, kind, entry)
    return lambda *unused: getattr(vae.first_stage_model, entry)(tensor.to(setup.device))


if __name__ == "__main__":
    serve(load)
