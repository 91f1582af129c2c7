"""Wan 2.1 and 2.2: text to video, image to video, first and last frame, and the 5B model."""

from typing import Any

import comfy_kitchen as kitchen
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_flux import FluxPosEmbed
from einops import rearrange
from torch import Tensor, nn, zeros

from ..weights.header import Header
from ..weights.keymap import under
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
from .record import Attention, Family, Packed, Tokens, attention_heads, feed_forward

_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0"}
_IMAGE_ATTENTION = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
_BLOCK = {
    **under("self_attn", "attn1", _ATTENTION),
    **under("cross_attn", "attn2", _ATTENTION | _IMAGE_ATTENTION),
    "norm3": "norm2",
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "modulation": "scale_shift_table",
}
_IMAGE_EMBEDDER = {"0": "norm1", "1": "ff.net.0.proj", "3": "ff.net.2", "4": "norm2"}
KEYS = {
    **under("blocks.*", "blocks.*", _BLOCK),
    **under("text_embedding", "condition_embedder.text_embedder", {"0": "linear_1", "2": "linear_2"}),
    **under("time_embedding", "condition_embedder.time_embedder", {"0": "linear_1", "2": "linear_2"}),
    **under("img_emb.proj", "condition_embedder.image_embedder", _IMAGE_EMBEDDER),
    "img_emb.emb_pos": "image_positions",
    "time_projection.1": "condition_embedder.time_proj",
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
}


class PatchEmbedding(nn.Conv3d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.float()).to(input.dtype)


class SelfAttention:
    """With the rope kernel that ComfyUI uses."""

    def __call__(self, attn: Any, hidden: Tensor, context: None, mask: None, rope: Tensor) -> Tensor:
        v = ready(attn, "v", by_head(attn, attn.to_v(hidden)))
        k = ready(attn, "k", kitchen.apply_rope1(by_head(attn, attn.norm_k(attn.to_k(hidden))), rope))
        q = kitchen.apply_rope1(by_head(attn, attn.norm_q(attn.to_q(hidden))), rope)
        return attn.to_out[0](attention(q, k, v))


class CrossAttention:
    """diffusers' processor assumes 512 text tokens and an image. With no image, ComfyUI reads the text twice."""

    def __call__(self, attn: Any, hidden: Tensor, context: tuple[Tensor, Tensor], *unused: None) -> Tensor:
        text, image = context
        q = by_head(attn, attn.norm_q(attn.to_q(hidden)))
        out = attention(q, by_head(attn, attn.norm_k(attn.to_k(text))), by_head(attn, attn.to_v(text)))
        if attn.add_k_proj is not None:
            k, v = attn.norm_added_k(attn.add_k_proj(image)), attn.add_v_proj(image)
            out = out + attention(q, by_head(attn, k), by_head(attn, v))
        return attn.to_out[0](out)


def _image_apart(embedder: nn.Module, inputs: Any, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """diffusers would join the image's tokens to the text's."""
    time, modulation, text, image = outputs
    return time, modulation, (text, text if image is None else image), None


class Wan(WanTransformer3DModel):
    def forward(
        self, patches: Tensor, positions: Tensor, timestep: Tensor, text: Tensor, image: Tensor | None
    ) -> tuple[Tensor]:
        if image is not None and self.image_positions is not None:
            length = min(image.shape[1], self.image_positions.shape[1])
            image = image[:, :length] + self.image_positions[:, :length]
        # diffusers wants a video. Any list of patches is one, a single patch high and wide.
        video = rearrange(patches, "b n (c y x) -> b c n y x", y=2, x=2)
        with self.rope.giving(self.rotations(positions[0])):
            (out,) = super().forward(video, timestep, text, image, return_dict=False)
        return (rearrange(out, "b c n y x -> b n (c y x)"),)


def build(header: Header) -> Wan:
    settings = header.settings()
    width, channels = header.shape("patch_embedding.weight")[:2]
    heads = settings.get("num_heads", width // 128)
    reads_image = "img_emb.proj.0.bias" in header.entries
    model = Wan(
        num_attention_heads=heads,
        attention_head_dim=width // heads,
        in_channels=channels,
        out_channels=header.shape("head.head.weight")[0] // 4,
        text_dim=header.shape("text_embedding.0.weight")[1],
        freq_dim=header.shape("time_embedding.0.weight")[1],
        ffn_dim=header.shape("blocks.0.ffn.0.weight")[0],
        num_layers=header.count("blocks"),
        eps=settings.get("eps", 1e-6),
        image_dim=header.shape("img_emb.proj.0.bias")[0] if reads_image else None,
        added_kv_proj_dim=width if reads_image else None,
    )
    model.patch_embedding = PatchEmbedding(channels, width, (1, 2, 2), (1, 2, 2))
    model.rotations = Rotations(
        FluxPosEmbed(10000, [model.rope.t_dim, model.rope.h_dim, model.rope.w_dim]), neighbours_paired
    )
    model.rope = Supplied()
    table = header.entries.get("img_emb.emb_pos")
    model.image_positions = table and nn.Parameter(zeros(table.shape))
    model.condition_embedder.register_forward_hook(_image_apart)
    for block in model.blocks:
        block.attn1.set_processor(SelfAttention())
        block.attn2.set_processor(CrossAttention())
    return model


def pack(model: Wan, x: Tensor, timestep: Tensor, context: Tensor | None, clip_fea: Tensor | None = None) -> Packed:
    require_latent(x, 5, model.config.in_channels, "Wan")
    patches, grid = to_patches(x)
    timestep = timestep.reshape(len(x), -1)
    if timestep.shape[1] > 1:
        # The 5B model starts from an image by giving each frame its own timestep.
        tokens = patches.shape[1]
        timestep = timestep.repeat_interleave(-(-tokens // timestep.shape[1]), dim=1)[:, :tokens]
    inputs = {
        "patches": Tokens(patches, "video"),
        "positions": Tokens(grid_positions(grid, x.device), "video"),
        "timestep": Tokens(timestep, "video"),
        "text": Tokens(require_text(context, model.config.text_dim, "Wan"), "text"),
        "image": clip_fea if model.config.image_dim else None,
    }
    return Packed(inputs, ("video",), lambda tokens: from_patches(tokens, x.shape))


def lengths(model: Wan, width: int, height: int, frames: int) -> dict[str, int]:
    side = 32 if model.config.out_channels == 48 else 16
    return {"video": (frames + 3) // 4 * patch_count(width, height, side), "text": 512}


FAMILY = Family(
    name="Wan",
    markers=("head.modulation", "patch_embedding.weight"),
    build=build,
    keys=KEYS,
    pack=pack,
    split=("video",),
    stacks={"blocks": (attention_heads("attn1"), attention_heads("attn2"), feed_forward("ffn", "video"))},
    carried={"hidden_states": ("video",)},
    lengths=lengths,
    attention={
        "blocks.*.attn1": Attention(queries=("video",), keys=("video",)),
        "blocks.*.attn2": Attention(queries=("video",), keys=("text",)),
    },
    once={
        "rotations": "video",
        "condition_embedder.text_embedder.linear_?": "text",
        "blocks.*.attn2.to_[kv]": "text",
        "blocks.*.attn2.add_[kv]_proj": "text",
    },
    keep_fp32=lambda model: ("patch_embedding.*",),
    diffusers=DiffusersLayout(
        markers=("patch_embedding.weight", "condition_embedder.time_proj.weight"),
        moved={"condition_embedder.image_embedder.pos_embed": "image_positions"},
        fixed={"attention_head_dim": 128, "patch_size": [1, 2, 2]},
        carried=("eps", "text_dim", "freq_dim"),
    ),
)
