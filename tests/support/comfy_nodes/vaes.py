"""ComfyUI's own VAE classes, made narrow here or by `narrow_vaes.py`."""

import copy
import json

import torch

from .registry import node, put, with_all_weights


def tiny_vae(kind, config="null"):
    from comfy.ldm.lightricks.vae import causal_video_autoencoder
    from comfy.ldm.models import autoencoder
    from comfy.ldm.wan import vae, vae2_2

    if kind == "wan21":
        return vae.WanVAE(dim=16, z_dim=16, temperal_downsample=[False, True, True])
    if kind == "wan22":
        return vae2_2.WanVAE(z_dim=48, temperal_downsample=[False, True, True])
    if kind.startswith("ltx"):
        return causal_video_autoencoder.VideoVAE(config=json.loads(config))
    if kind == "minimax":
        from comfy.ldm.minimax import vae as minimax

        return minimax.MiniMaxH3VideoVAE()
    if kind == "cogvideox":
        from comfy.ldm.cogvideo import vae as cogvideo

        return cogvideo.AutoencoderKLCogVideoX()
    if kind == "hunyuan15":
        sizes = {"in_channels": 3, "out_channels": 3, "z_channels": 32, "ffactor_spatial": 16, "ffactor_temporal": 4}
        halves = {
            f"{half.lower()}_config": {"target": f"comfy.ldm.hunyuan_video.vae_refiner.{half}", "params": sizes}
            for half in ("Encoder", "Decoder")
        }
        regularizer = {"target": "comfy.ldm.models.autoencoder.EmptyRegularizer"}
        return autoencoder.AutoencodingEngine(regularizer_config=regularizer, **halves)
    channels = {"flux": 16, "sd": 4, "hunyuan": 16}.get(kind, 32)
    sizes = {"double_z": True, "z_channels": channels, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128}
    sizes |= {"ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": [], "batch_norm_latent": channels == 32}
    if kind == "hunyuan":
        return autoencoder.AutoencoderKL(ddconfig=sizes | {"conv3d": True, "time_compress": 4}, embed_dim=channels)
    model = autoencoder.AutoencoderKL(ddconfig=sizes, decoder_ddconfig=sizes | {"ch": 32}, embed_dim=channels)
    if kind == "flux":
        del model.quant_conv, model.post_quant_conv
    return model


@node({"kind": "STRING", "config": "STRING", "name": "STRING"}, is_output=True)
def TestVaeLayout(kind, config, name):
    with torch.device("meta"), with_all_weights():
        return put(name, {key: list(value.shape) for key, value in tiny_vae(kind, config).state_dict().items()})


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


@node({"latent": "LATENT", "vae": "VAE"}, ("LATENT",))
def TestSeedGenerators(latent, vae):
    torch.manual_seed(0)
    return (latent,)
