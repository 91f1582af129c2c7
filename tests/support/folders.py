"""The tiny models as diffusers saves them. Its own converters and classes do the work."""

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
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
