"""Stable Diffusion 3 and 3.5."""

import math

from diffusers import SD3Transformer2DModel
from torch import Tensor

from ...errors import InputError
from ...weights.header import Header
from ...weights.keymap import Swapped, Target, under
from ...weights.relayout import DiffusersLayout
from .attention import JointAttention
from .common import MLP, TokenEmbedding, image_lengths, keep_table, require_latent, require_pooled, require_text
from .record import AttentionStreams, Family, ModelInputs, ParallelLayers, Tokens, attention_heads, feed_forward
from .tokens import grid_of, grid_positions, patchify, unpatchify

_ATTENTION: dict[str, Target] = {
    "qkv": ("to_q", "to_k", "to_v"),
    "proj": "to_out.0",
    "ln_q": "norm_q",
    "ln_k": "norm_k",
}
_ADDED: dict[str, Target] = {
    "qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "proj": "to_add_out",
    "ln_q": "norm_added_q",
    "ln_k": "norm_added_k",
}
_FEED_FORWARD = {"fc1": "net.0.proj", "fc2": "net.2"}
_BLOCK = {
    **under("x_block.attn", "attn", _ATTENTION),
    **under("x_block.attn2", "attn2", _ATTENTION),
    **under("context_block.attn", "attn", _ADDED),
    **under("x_block.mlp", "ff", _FEED_FORWARD),
    **under("context_block.mlp", "ff_context", _FEED_FORWARD),
    "x_block.adaLN_modulation.1": "norm1.linear",
    "context_block.adaLN_modulation.1": "norm1_context.linear",
}
KEYS = {
    **under("joint_blocks.*", "transformer_blocks.*", _BLOCK),
    **under("t_embedder.mlp", "time_text_embed.timestep_embedder", MLP),
    **under("y_embedder.mlp", "time_text_embed.text_embedder", MLP),
    "x_embedder.proj": "pos_embed",
    "pos_embed": "places",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": Swapped("norm_out.linear"),
}


class SD3(SD3Transformer2DModel):
    def forward(self, latents: Tensor, places: Tensor, text: Tensor, timestep: Tensor, pooled: Tensor) -> tuple[Tensor]:
        image = self.pos_embed(latents) + self.places[:, places[0]]
        time, text = self.time_text_embed(timestep, pooled), self.context_embedder(text)
        for block in self.transformer_blocks:
            text, image = block(image, text, time)
        return (self.proj_out(self.norm_out(image, time)),)


def more_keys(header: Header) -> dict[str, Target]:
    """The last block does not update the text, and diffusers keeps its text shift and scale in the other order."""
    last = (header.count("joint_blocks") or header.count("transformer_blocks")) - 1
    swapped = Swapped(f"transformer_blocks.{last}.norm1_context.linear")
    return {f"joint_blocks.{last}.context_block.adaLN_modulation.1": swapped}


def build(header: Header) -> SD3:
    (width, text_width), count = header.shape("context_embedder.weight"), header.count("joint_blocks")
    dual = [n for n in range(count) if f"joint_blocks.{n}.x_block.attn2.qkv.weight" in header.entries]
    model = SD3(
        num_layers=count,
        num_attention_heads=width // 64,
        joint_attention_dim=text_width,
        caption_projection_dim=width,
        pooled_projection_dim=header.shape("y_embedder.mlp.0.weight")[1],
        pos_embed_max_size=1,
        dual_attention_layers=dual,
        qk_norm="rms_norm" if "joint_blocks.0.context_block.attn.ln_q.weight" in header.entries else None,
    )
    model.pos_embed, model.side = TokenEmbedding(header, "x_embedder.proj"), math.isqrt(header.shape("pos_embed")[1])
    keep_table(model, "places", header, "pos_embed")
    model.set_attn_processor(JointAttention())
    return model


def pack(model: SD3, x: Tensor, timestep: Tensor, context: Tensor | None, y: Tensor | None = None) -> ModelInputs:
    require_latent(x, 4, model.pos_embed.channels, "SD3")
    grid, side = grid_of(x.shape), model.side
    if max(grid) > side:
        raise InputError(f"This SD3 model has positions for {16 * side} pixels a side. Use a smaller picture.")
    places = grid_positions(grid, x.device, (0, (side - grid[1]) // 2, (side - grid[2]) // 2)).long()
    inputs = {
        "latents": Tokens(patchify(x), "image"),
        "places": Tokens(places[..., 1] * side + places[..., 2], "image"),
        "text": Tokens(require_text(context, model.config.joint_attention_dim, "SD3"), "text"),
        "timestep": timestep,
        "pooled": require_pooled(y, model.config.pooled_projection_dim, "SD3"),
    }
    return ModelInputs(inputs, ("image",), lambda tokens: unpatchify(tokens, x.shape, channels_last=True))


FAMILY = Family(
    name="SD3",
    variants="3, 3.5 Medium and Large",
    nodes=("SkipLayerGuidanceDiT", "ControlNet"),
    files=r"^sd3",
    markers=("joint_blocks.0.context_block.attn.qkv.weight",),
    build=build,
    keys=KEYS,
    more_keys=more_keys,
    pack=pack,
    split=("text", "image"),
    stacks={
        "transformer_blocks": (
            attention_heads("attn"),
            attention_heads("attn2"),
            feed_forward("ff", "image"),
            feed_forward("ff_context", "text"),
            ParallelLayers(("norm1.linear",)),
            ParallelLayers(("norm1_context.linear",)),
        )
    },
    carried={"encoder_hidden_states": ("text",), "hidden_states": ("image",)},
    lengths=image_lengths(text=154),
    attention={
        "transformer_blocks.*.attn": AttentionStreams(("text", "image"), ("text", "image")),
        "transformer_blocks.*.attn2": AttentionStreams(("image",), ("image",)),
    },
    run_cache={"context_embedder": "text"},
    comfy_stacks={"double_block": "transformer_blocks", "output": "transformer_blocks"},
    diffusers=DiffusersLayout(
        markers=("pos_embed.proj.weight", "context_embedder.weight"),
        moved={"pos_embed.proj": "pos_embed", "pos_embed.pos_embed": "places"},
        fixed={"attention_head_dim": 64, "patch_size": 2},
    ),
)
