"""Flux.1: dev, schnell, Kontext, and the variants with more input channels (Fill, Canny, Depth)."""

from collections.abc import Iterator, Sequence
from typing import Any

import comfy_kitchen as kitchen
import torch
from diffusers import FluxTransformer2DModel
from torch import Tensor

from ..errors import InputError
from ..weights.header import Header
from ..weights.keymap import Swapped, Target, under
from ..weights.relayout import DiffusersLayout
from .common import (
    Rotations,
    Supplied,
    attention,
    by_head,
    from_patches,
    grid_positions,
    neighbours_paired,
    patch_count,
    ready,
    require_latent,
    require_text,
    to_patches,
)
from .record import Attention, Family, Inner, Packed, Tokens, attention_heads, feed_forward


def _norms(source: str, query: str, key: str) -> dict[str, Target]:
    # Older files call the gain `scale`.
    names = (("query_norm", query), ("key_norm", key))
    return {
        f"{source}.{name}.{gain}": f"attn.{target}.weight" for name, target in names for gain in ("scale", "weight")
    }


_EMBEDDER = {"in_layer": "linear_1", "out_layer": "linear_2"}
_DOUBLE_BLOCK = {
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    "img_attn.qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "txt_attn.qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    **_norms("img_attn.norm", "norm_q", "norm_k"),
    **_norms("txt_attn.norm", "norm_added_q", "norm_added_k"),
    **under("img_mlp", "ff.net", {"0": "0.proj"}),
    **under("txt_mlp", "ff_context.net", {"0": "0.proj"}),
}
_SINGLE_BLOCK = {
    "modulation.lin": "norm.linear",
    "linear1": ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
    "linear2": "proj_out",
    **_norms("norm", "norm_q", "norm_k"),
}
KEYS = {
    **under("double_blocks.*", "transformer_blocks.*", _DOUBLE_BLOCK),
    **under("single_blocks.*", "single_transformer_blocks.*", _SINGLE_BLOCK),
    **under("time_in", "embedders.timestep_embedder", _EMBEDDER),
    **under("guidance_in", "embedders.guidance_embedder", _EMBEDDER),
    **under("vector_in", "embedders.text_embedder", _EMBEDDER),
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": Swapped("norm_out.linear"),
}


class JointAttention:
    """With the rope kernel that ComfyUI uses."""

    def __call__(self, attn: Any, hidden: Tensor, text: Tensor | None, mask: None, rope: Tensor) -> Any:
        def project(part: str) -> Tensor:
            streams = [(f"to_{part}", f"norm_{part}", hidden)]
            if text is not None:
                streams.insert(0, (f"add_{part}_proj", f"norm_added_{part}", text))
            pieces = []
            for layer, norm, tokens in streams:
                piece = by_head(attn, getattr(attn, layer)(tokens))
                pieces.append(piece if part == "v" else getattr(attn, norm)(piece))
            return pieces[0] if text is None else torch.cat(pieces, dim=1)

        v = ready(attn, "v", project("v"))
        k = ready(attn, "k", kitchen.apply_rope1(project("k"), rope))
        out = attention(kitchen.apply_rope1(project("q"), rope), k, v)
        if text is None:
            return out
        return attn.to_out[0](out[:, text.shape[1] :]), attn.to_add_out(out[:, : text.shape[1]])


class Flux(FluxTransformer2DModel):
    def forward(
        self,
        patches: Tensor,
        positions: Tensor,
        text: Tensor,
        timestep: Tensor,
        pooled: Tensor,
        guidance: Tensor | None,
    ) -> tuple[Tensor]:
        # diffusers would round the timestep to the model's dtype first, which in bf16 is a different picture.
        embedders = self.embedders
        embedding = embedders.timestep_embedder(embedders.time_proj(timestep * 1000).to(text.dtype))
        if guidance is not None and self.config.guidance_embeds:
            embedding = embedding + embedders.guidance_embedder(embedders.time_proj(guidance * 1000).to(text.dtype))
        with self.time_text_embed.giving(embedding + embedders.text_embedder(pooled)):
            text_positions = positions.new_zeros(text.shape[1], 3)
            return super().forward(patches, text, pooled, timestep, positions[0], text_positions, return_dict=False)


def build(header: Header) -> Flux:
    width, channels = header.shape("img_in.weight")
    model = Flux(
        in_channels=channels,
        out_channels=64,
        num_layers=header.count("double_blocks"),
        num_single_layers=header.count("single_blocks"),
        num_attention_heads=width // 128,
        joint_attention_dim=header.shape("txt_in.weight")[1],
        pooled_projection_dim=header.shape("vector_in.in_layer.weight")[1],
        guidance_embeds="guidance_in.in_layer.weight" in header.entries,
    )
    model.embedders, model.time_text_embed = model.time_text_embed, Supplied()
    model.pos_embed = Rotations(model.pos_embed, neighbours_paired)
    model.set_attn_processor(JointAttention())
    return model


def _reference_origins(
    references: Sequence[Tensor], method: str, grid: Sequence[int]
) -> Iterator[tuple[int, int, int]]:
    """Each reference image's index, top and left, the last two in latent cells."""
    bottom = right = 0
    for number, reference in enumerate(references, 1):
        height, width = reference.shape[-2:]
        if method == "index":
            yield number, 0, 0
        elif method == "uxo":
            yield 0, 2 * grid[1] + bottom, 2 * grid[2] + right
            bottom, right = bottom + height, right + width
        elif method == "offset":
            # Below or beside the earlier ones, whichever keeps the collage squarer.
            top, left = (0, right) if height + bottom > width + right else (bottom, 0)
            yield 1, top, left
            bottom, right = max(bottom, top + height), max(right, left + width)
        else:
            raise InputError(
                f"Parallel DiT does not support Flux's reference method {method} yet. Use offset, index or uxo."
            )


def pack(
    model: Flux,
    x: Tensor,
    timestep: Tensor,
    context: Tensor | None,
    y: Tensor | None = None,
    guidance: Tensor | None = None,
    ref_latents: Sequence[Tensor] = (),
    ref_latents_method: str = "offset",
) -> Packed:
    pictures = (x, *ref_latents)
    for picture in pictures:
        require_latent(picture, 4, model.x_embedder.in_features // 4, "Flux")
    patches, grids = zip(*(to_patches(picture.unsqueeze(2)) for picture in pictures), strict=True)
    origins = [(0, 0, 0), *_reference_origins(ref_latents, ref_latents_method, grids[0])]
    positions = [
        grid_positions(grid, x.device) + torch.tensor([index, (top + 1) // 2, (left + 1) // 2], device=x.device)
        for grid, (index, top, left) in zip(grids, origins, strict=True)
    ]
    pooled_width = model.config.pooled_projection_dim
    inputs = {
        "patches": Tokens(torch.cat(patches, dim=1), "image"),
        "positions": Tokens(torch.cat(positions, dim=1), "image"),
        "text": Tokens(require_text(context, model.config.joint_attention_dim, "Flux"), "text"),
        "timestep": timestep,
        "pooled": x.new_zeros(len(x), pooled_width) if y is None else y[:, :pooled_width],
        "guidance": guidance,
    }
    length, shape = patches[0].shape[1], (1, *x.shape[2:])
    return Packed(inputs, ("image",), lambda tokens: from_patches(tokens[:, :length], shape).squeeze(2))


_JOINT = Attention(queries=("text", "image"), keys=("text", "image"))
FAMILY = Family(
    name="Flux.1",
    markers=("double_blocks.0.img_attn.qkv.weight", "img_in.weight", "txt_in.weight", "vector_in.in_layer.weight"),
    build=build,
    keys=KEYS,
    pack=pack,
    split=("text", "image"),
    stacks={
        "transformer_blocks": (
            attention_heads("attn"),
            feed_forward("ff", "image"),
            feed_forward("ff_context", "text"),
            Inner(("norm1.linear", "norm1_context.linear")),
        ),
        "single_transformer_blocks": (
            attention_heads("attn", taker="proj_out"),
            Inner(("proj_mlp",), ("proj_out",), ("text", "image")),
            Inner(("norm.linear",)),
        ),
    },
    carried={"encoder_hidden_states": ("text",), "hidden_states": ("image",)},
    lengths=lambda model, width, height, frames: {"image": patch_count(width, height, 16), "text": 256},
    attention={"transformer_blocks.*.attn": _JOINT, "single_transformer_blocks.*.attn": _JOINT},
    once={"context_embedder": "text", "pos_embed": "image"},
    diffusers=DiffusersLayout(
        markers=("x_embedder.weight", "time_text_embed.text_embedder.linear_1.weight"),
        moved={"time_text_embed": "embedders"},
        fixed={"attention_head_dim": 128, "axes_dims_rope": [16, 56, 56], "patch_size": 1},
    ),
)
