"""Wan's weights under diffusers' names and under its own. ComfyUI converts several models' names, but not these."""

import json
import re
from dataclasses import replace

from .header import Header

# diffusers' name for a part of a weight's path, and Wan's. The first that matches is used.
_RENAMED = {
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.image_embedder.norm1": "img_emb.proj.0",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "condition_embedder.image_embedder.norm2": "img_emb.proj.4",
    "condition_embedder.image_embedder.pos_embed": "img_emb.emb_pos",
    "proj_out": "head.head",
    "scale_shift_table": "head.modulation",
}
_IN_ATTENTION = {
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "o",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "norm_added_k": "norm_k_img",
}
_IN_BLOCK = {
    **{f"attn1.{name}": f"self_attn.{own}" for name, own in _IN_ATTENTION.items()},
    **{f"attn2.{name}": f"cross_attn.{own}" for name, own in _IN_ATTENTION.items()},
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "norm2": "norm3",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "scale_shift_table": "modulation",
}
_MARKERS = ("patch_embedding.weight", "condition_embedder.time_proj.weight")
# The variants that have these are laid out otherwise.
_VARIANTS = ("vace_", "motion_encoder.")
# Entries of config.json that the shapes do not show.
_SETTINGS = ("eps", "text_dim", "freq_dim")


def own_name(name: str) -> str:
    block = re.match(r"blocks\.\d+\.", name)
    start, table = (block[0], _IN_BLOCK) if block else ("", _RENAMED)
    rest = name.removeprefix(start)
    found = next((each for each in table if f"{rest}.".startswith(f"{each}.")), None)
    return start + table[found] + rest.removeprefix(found) if found else name


def is_diffusers_wan(header: Header) -> bool:
    is_variant = any(name.startswith(_VARIANTS) for name in header.entries)
    return all(each in header.entries for each in _MARKERS) and not is_variant


def with_own_names(header: Header) -> Header:
    config = header.settings("folder")
    if config.get("patch_size", [1, 2, 2]) != [1, 2, 2]:
        raise header.error(f"has patch_size = {config['patch_size']} in its config.json. ComfyUI's Wan has [1, 2, 2].")
    if "_quantization_metadata" in header.metadata:
        raise header.error("is quantised under diffusers' names. Use a file of this model in its original layout.")
    # Published folders have this weight, which diffusers does not read either.
    entries = {own_name(name): each for name, each in header.entries.items() if ".norm_added_q." not in name}
    settings = {name: config[name] for name in _SETTINGS if name in config}
    if heads := config.get("num_attention_heads"):
        settings["num_heads"] = heads
    return replace(
        header, entries=entries, metadata=header.metadata | {"config": json.dumps({"transformer": settings})}
    )
