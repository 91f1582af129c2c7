"""The contender "stock ComfyUI" of `parallel-dit bench`: the model that `UNETLoader` would load.

`comfyui.stock [RANK] SETUP`. With a rank, every matrix of the blocks has a LoRA.
"""

import sys

import torch

from ..checkout import find_comfyui
from ..rival import ABSENT, Forward, Setup, serve

_DTYPE_FLAGS = {"float32": "--fp32-unet", "bfloat16": "--bf16-unet"}


def comfyui_flags(dtype: str, device: str) -> list[str]:
    # With --cpu, ComfyUI defaults to a slower attention than it uses on GPUs. The flag selects the faster one.
    return ["--use-pytorch-cross-attention", _DTYPE_FLAGS[dtype], *["--cpu"] * (device == "cpu")]


def start_comfyui(setup: Setup) -> None:
    comfyui = find_comfyui()
    if comfyui is None:
        sys.exit(ABSENT)
    sys.path.insert(0, str(comfyui))
    sys.argv[1:] = comfyui_flags(setup.workload.dtype, setup.device)
    import comfy.options

    comfy.options.enable_args_parsing()


def load(setup: Setup) -> Forward:
    ranks = sys.argv[1:-1]
    start_comfyui(setup)
    import comfy.model_management
    import comfy.sd

    patcher = comfy.sd.load_diffusion_model(setup.path)
    for rank in ranks:
        patcher = comfy.sd.load_lora_for_models(patcher, None, setup.workload.lora(int(rank)), 1.0, 0)[0]
    comfy.model_management.load_models_gpu([patcher], force_full_load=True)

    def forward(latent: torch.Tensor, timestep: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return patcher.model.diffusion_model(latent, timestep, text, transformer_options={})

    return forward


if __name__ == "__main__":
    serve(load)
