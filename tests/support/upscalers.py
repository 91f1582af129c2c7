"""Tiny upscale models, and a prompt that runs one."""

import torch
from safetensors.torch import save_file

from .cases import Case
from .models import weight
from .workflow import STOCK, Workflow


def model_file(server, kind="compact"):
    from spandrel.architectures import ESRGAN, Compact

    path = server.folder / "models" / "upscale_models" / {"compact": "compact.safetensors", "esrgan": "old é.pth"}[kind]
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        sizes = {"compact": {"num_feat": 8, "num_conv": 2, "upscale": 2}}
        model = Compact.Compact(**sizes[kind]) if kind in sizes else ESRGAN.ESRGAN(num_filters=4, num_blocks=1, scale=1)
        tensors = {name: weight(name, each.shape) / 2 for name, each in model.state_dict().items()}
        (save_file if kind == "compact" else torch.save)(tensors, path)
    return path.name


def queue(server, config, shape, kind="compact", change=None):
    flow = Workflow(server, Case("wan_t2v", 1, (shape,)), STOCK)
    model = flow.add("UpscaleModelLoader", model_name=model_file(server, kind))
    model = flow.add("TestChangeUpscaler", upscale_model=model, change=change) if change else model
    link = {"config": flow.add_config(config)} if config else {}
    node = "ImageUpscaleWithModel" if config is STOCK else "ParallelDiTImageUpscale"
    image = flow.add(node, upscale_model=model, image=flow.add("TestAsImage", latent=flow.latent), **link)
    flow.latent = flow.add("TestAsLatent", image=image)
    return flow.queue()
