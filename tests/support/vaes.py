"""Tiny VAEs in a server, and workflows that only encode or decode."""

import json

import torch
from safetensors.torch import save_file

from .cases import Case
from .models import vae_weight
from .workflow import STOCK, Workflow


def _ltx(*blocks, **more):
    halves = {"encoder_blocks": [["compress_all", 1]] * 3, "decoder_blocks": [["res_x", 1], *blocks, ["res_x", 2]]}
    sizes = {"encoder_base_channels": 8, "decoder_base_channels": 8, "latent_channels": 128, "patch_size": 4}
    return {"dims": 3, "norm_layer": "pixel_norm", "latent_log_var": "uniform"} | halves | sizes | more


CONFIGS = {
    "ltx20": _ltx(*[["compress_all", {"residual": True, "multiplier": 2}]] * 3),
    "ltx23": _ltx(
        *([f"compress_{what}", {"multiplier": 1 + (what != "all")}] for what in ("space", "time", "all", "all")),
        spatial_padding_mode="zeros",
    ),
    "ltx_noisy": _ltx(*[["compress_all", 1]] * 3, ["res_x", {"num_layers": 1, "inject_noise": True}]),
}


def layout_of(server, kind):
    if kind != "flux2_diffusers":
        return server.ask("TestVaeLayout", kind=kind, config=json.dumps(CONFIGS.get(kind)))
    from diffusers import AutoencoderKLFlux2

    with torch.device("meta"):
        model = AutoencoderKLFlux2(decoder_block_out_channels=(32, 64, 128, 128))
    return {name: each.shape for name, each in model.state_dict().items()}


def write(server, kind):
    path = server.folder / "models" / "vae" / f"{kind}.safetensors"
    if not path.exists():
        tensors = {name: vae_weight(name, shape).half() for name, shape in layout_of(server, kind).items() if shape}
        header = {"config": json.dumps({"vae": CONFIGS[kind]})} if kind in CONFIGS else None
        # As files straight from training have.
        save_file(tensors | {"model_ema.decay": torch.ones(1)}, path, header)
    return path.name


def queue(server, file, config, node, shape, change=None, **options):
    """`config` is as for `Workflow`. The input is a latent of that shape, or an image."""
    flow = Workflow(server, Case("wan_t2v", 1, (shape,)), STOCK)
    link = {"config": flow.add_config(config)} if config else {}
    vae = flow.add("VAELoader" if config is STOCK else "ParallelDiTVAELoader", vae_name=file, **link)
    # A decoder may draw noise, from where the sampler has left the generators.
    flow.latent = flow.add("TestSeedGenerators", latent=flow.latent, vae=vae)
    if change:
        vae = flow.add("TestChangeVae", vae=vae, change=change)
    if "Decode" in node:
        flow.latent = flow.add("TestAsLatent", image=flow.add(node, samples=flow.latent, vae=vae, **options))
    else:
        flow.latent = flow.add(node, pixels=flow.add("TestAsImage", latent=flow.latent), vae=vae, **options)
    return flow.queue()
