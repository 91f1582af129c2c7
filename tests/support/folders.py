"""The tiny models as diffusers saves them. Its own converters and classes do the work."""

import functools
import re

import torch
from diffusers import FluxTransformer2DModel, SD3Transformer2DModel, WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

from .models import weight, weights


def write_wan_folder(folder):
    """The same model as `wan21_flf`."""
    sizes = {"num_attention_heads": 2, "ffn_dim": 512, "num_layers": 2, "text_dim": 64, "in_channels": 36}
    model = WanTransformer3DModel(**sizes, image_dim=1280, added_kv_proj_dim=256, pos_embed_seq_len=6)
    tensors = convert_wan_transformer_to_diffusers(weights("wan21_flf"))
    tensors["condition_embedder.image_embedder.pos_embed"] = tensors.pop("img_emb.emb_pos")
    model.load_state_dict(tensors)
    model.save_pretrained(folder, max_shard_size="4MB")
    return folder


def write_flux_folder(folder, max_shard_size):
    sizes = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 64}
    model = FluxTransformer2DModel(**sizes, pooled_projection_dim=32, guidance_embeds=True)
    model.load_state_dict({name: weight(name, tensor.shape) for name, tensor in model.state_dict().items()})
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def sd3_in_diffusers_names():
    sizes = {"num_layers": 3, "num_attention_heads": 3, "caption_projection_dim": 192, "pos_embed_max_size": 12}
    model = SD3Transformer2DModel(
        **sizes, joint_attention_dim=64, pooled_projection_dim=32, qk_norm="rms_norm", dual_attention_layers=(0,)
    )
    return {name: weight(name, tensor.shape) for name, tensor in model.state_dict().items()}


def z_image_in_diffusers_names(tensors):
    """The Fun ControlNet's files have these names too."""
    tensors = dict(tensors)
    for name in [name for name in tensors if ".qkv." in name]:
        parts = zip("qkv", tensors.pop(name).chunk(3), strict=True)
        tensors |= {name.replace("qkv", f"to_{part}"): each.clone() for part, each in parts}
    renames = {r"\.out\.": ".to_out.0.", r"\.(.)_norm\.": r".norm_\1.", r"^(x_embedder|final_layer)": r"all_\1.2-1"}
    return {
        functools.reduce(lambda name, rule: re.sub(*rule, name), renames.items(), name): tensor
        for name, tensor in tensors.items()
    }
