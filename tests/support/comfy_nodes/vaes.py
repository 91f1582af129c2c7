"""ComfyUI's own VAE classes, made narrow."""

import copy
import functools
import json
import sys
from unittest import mock

import folder_paths
import torch

from .registry import from_the_pack, node, put, with_all_weights


def tiny_vae(kind, config="null"):
    from comfy.ldm.lightricks.vae import causal_video_autoencoder
    from comfy.ldm.models import autoencoder
    from comfy.ldm.wan import vae, vae2_2

    if kind == "wan21":
        return vae.WanVAE(dim=16, z_dim=16, temperal_downsample=[False, True, True])
    if kind == "wan22":
        return vae2_2.WanVAE(dim=16, dec_dim=32, z_dim=48, temperal_downsample=[False, True, True])
    if kind.startswith("ltx"):
        return causal_video_autoencoder.VideoVAE(config=json.loads(config))
    if kind == "minimax":
        from comfy.ldm.minimax import vae as minimax

        with mock.patch.object(minimax, "ViT3DDecoder", functools.partial(minimax.ViT3DDecoder, num_layers=2, heads=2)):
            return minimax.MiniMaxH3VideoVAE(ch=32, ch_mult=(1,) * 6, tile_size=64, tile_overlap_min=16)
    channels = {"flux": 16, "sd": 4}.get(kind, 32)
    sizes = {"double_z": True, "z_channels": channels, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128}
    sizes |= {"ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": [], "batch_norm_latent": channels == 32}
    model = autoencoder.AutoencoderKL(ddconfig=sizes, decoder_ddconfig=sizes | {"ch": 32}, embed_dim=channels)
    if kind == "flux":
        del model.quant_conv, model.post_quant_conv
    return model


@node({"kind": "STRING", "config": "STRING", "name": "STRING"}, is_output=True)
def TestVaeLayout(kind, config, name):
    with torch.device("meta"), with_all_weights():
        return put(name, {key: list(value.shape) for key, value in tiny_vae(kind, config).state_dict().items()})


@node({"vae_name": "STRING"}, ("VAE",))
def TestNarrowVaeLoader(vae_name):
    """`VAELoader` builds these two only at their full size, of 0.7 and 2.6 billion weights."""
    kind = vae_name.partition(".")[0]
    narrow = tiny_vae(kind)
    with mock.patch(f"{type(narrow).__module__}.{type(narrow).__name__}", lambda **sizes: narrow):
        return sys.modules["nodes"].VAELoader().load_vae(vae_name)


@node({"vae": "VAE", "vae_name": "STRING", "config": "PARALLEL_DIT_CONFIG"}, ("VAE",))
def TestMakeParallel(vae, vae_name, config):
    path = folder_paths.get_full_path("vae", vae_name)
    return (from_the_pack("nodes.bridge.vae_choice").parallel_vae(vae, path, [""], config),)


@node({"vae": "VAE", "change": "STRING"}, ("VAE",))
def TestChangeVae(vae, change):
    vae = copy.deepcopy(vae) if change == "copy" else vae
    layers = [each for each in vae.first_stage_model.decoder.modules() if isinstance(each, torch.nn.Conv2d)]
    assert layers and vae.get_sd() and vae.patcher.model_size()
    for layer in layers if change in ("circular", "copy") else ():
        layer.padding_mode = "circular"
    if change == "weight":
        layers[-1].weight.data[0, :8] *= -1
    if change == "hook":
        layers[0].register_forward_hook(lambda module, args, out: out.flip(-1))
    return (vae,)
