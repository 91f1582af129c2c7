"""Tiny VAEs in a server, and workflows that only encode or decode."""

import torch
from safetensors.torch import save_file

from .cases import Case
from .models import vae_weight
from .workflow import STOCK, Workflow


def write(server, kind):
    path = server.folder / "models" / "vae" / f"{kind}.safetensors"
    if not path.exists():
        layout = server.ask("TestVaeLayout", kind=kind)
        tensors = {name: vae_weight(name, shape).half() for name, shape in layout.items()}
        # As files straight from training have.
        save_file(tensors | {"model_ema.decay": torch.ones(1)}, path)
    return path.name


def queue(server, file, config, node, shape, **options):
    """`config` is as for `Workflow`. The input is a latent of that shape, or an image."""
    flow = Workflow(server, Case("wan_t2v", 1, (shape,)), STOCK)
    if "wan22" in file:
        vae = flow.add("TestNarrowWan22Loader", vae_name=file)
        vae = vae if config is STOCK else flow.add("TestMakeParallel", vae=vae, vae_name=file)
    else:
        link = {"config": flow.add("ParallelDiTConfig", devices="cpu", **config)} if config else {}
        vae = flow.add("VAELoader" if config is STOCK else "ParallelDiTVAELoader", vae_name=file, **link)
    if "Decode" in node:
        flow.latent = flow.add("TestAsLatent", image=flow.add(node, samples=flow.latent, vae=vae, **options))
    else:
        flow.latent = flow.add(node, pixels=flow.add("TestAsImage", latent=flow.latent), vae=vae, **options)
    return flow.queue()
