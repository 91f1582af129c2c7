"""PixArt alpha and sigma."""

import math

import torch
from diffusers import PixArtTransformer2DModel
from torch import Tensor

from ...errors import UnsupportedError
from ...weights.header import Header
from ...weights.keymap import Target, under
from ...weights.relayout import DiffusersLayout
from .attention import UNSEEN, JointAttention
from .common import MLP, TokenEmbedding, image_lengths, require_latent, require_text
from .record import AttentionStreams, Family, ModelInputs, Tokens, attention_heads, feed_forward
from .tokens import grid_of, patchify, unpatchify

_HEADS = 16
_BLOCK: dict[str, Target] = {
    **under("attn", "attn1", {"qkv": ("to_q", "to_k", "to_v"), "proj": "to_out.0"}),
    **under("cross_attn", "attn2", {"q_linear": "to_q", "kv_linear": ("to_k", "to_v"), "proj": "to_out.0"}),
    **under("mlp", "ff.net", {"fc1": "0.proj", "fc2": "2"}),
}
KEYS = {
    **under("blocks.*", "transformer_blocks.*", _BLOCK),
    **under("t_embedder.mlp", "adaln_single.emb.timestep_embedder", MLP),
    **under("csize_embedder.mlp", "adaln_single.emb.resolution_embedder", MLP),
    **under("ar_embedder.mlp", "adaln_single.emb.aspect_ratio_embedder", MLP),
    **under("y_embedder.y_proj", "caption_projection", {"fc1": "linear_1", "fc2": "linear_2"}),
    "t_block.1": "adaln_single.linear",
    "x_embedder.proj": "pos_embed",
    "final_layer.linear": "proj_out",
    "final_layer.scale_shift_table": "scale_shift_table",
}


def _sinusoids(positions: Tensor, width: int) -> Tensor:
    """Computed in the dtype of the `positions`, as ComfyUI does. In half precision that is far from exact."""
    steps = torch.arange(width // 2, dtype=positions.dtype, device=positions.device) / (width / 2)
    angles = positions[:, None] * (1 / 10000**steps)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class PixArt(PixArtTransformer2DModel):
    def forward(
        self, latents: Tensor, positions: Tensor, text: Tensor, timestep: Tensor, bias: Tensor | None, **sizes: Tensor
    ) -> tuple[Tensor]:
        waves = [_sinusoids(positions[0, :, at], self.inner_dim // 2) for at in (1, 0)]
        image = self.pos_embed(latents) + torch.cat(waves, dim=1).to(latents.dtype)
        modulation, time = self.adaln_single(timestep, sizes, len(timestep), latents.dtype)
        text = self.caption_projection(text)
        for block in self.transformer_blocks:
            image = block(image, encoder_hidden_states=text, encoder_attention_mask=bias, timestep=modulation)
        shift, scale = (self.scale_shift_table + time[:, None]).chunk(2, dim=1)
        return (self.proj_out(torch.addcmul(shift, self.norm_out(image), 1 + scale)),)


def build(header: Header) -> PixArt:
    width, text_width = header.shape("y_embedder.y_proj.fc1.weight")
    heads = header.settings("folder").get("num_attention_heads", _HEADS)
    model = PixArt(
        num_attention_heads=heads,
        attention_head_dim=width // heads,
        num_layers=header.count("blocks"),
        cross_attention_dim=width,
        sample_size=2,
        caption_channels=text_width,
        use_additional_conditions="ar_embedder.mlp.0.weight" in header.entries,
    )
    model.pos_embed, table = TokenEmbedding(header, "x_embedder.proj"), header.entries.get("pos_embed")
    # Only the size of the file's table counts: it says what resolution the model was trained at.
    model.interpolation = table and math.isqrt(table.shape[1]) // 32
    for block in model.transformer_blocks:
        block.attn1.set_processor(JointAttention())
    return model


def pack(
    model: PixArt,
    x: Tensor,
    timestep: Tensor,
    context: Tensor | None,
    c_size: Tensor | None = None,
    c_ar: Tensor | None = None,
    text_mask: Tensor | None = None,
    span: float | None = None,
) -> ModelInputs:
    """diffusers' pipelines pad the text, and have their own `span`: what the positions along each side run up to."""
    require_latent(x, 4, 4, "PixArt")
    height, width = x.shape[2:]
    grid, steps = grid_of(x.shape), round((height + width) // 2 / 64)
    interpolation = steps if model.interpolation is None else model.interpolation
    if height % 2 or width % 2 or not (span or (steps and interpolation)):
        raise UnsupportedError(
            f"PixArt cannot make {8 * width} x {8 * height}. Use multiples of 16 that average more than 256."
        )
    dtype, base, interpolation = (torch.float32, span, 1) if span else (x.dtype, 32 * steps, interpolation)
    axes = (torch.arange(side, dtype=dtype, device=x.device) / (side / base) / interpolation for side in grid[1:])
    inputs = {
        "latents": Tokens(patchify(x), "image"),
        "positions": Tokens(torch.cartesian_prod(*axes)[None], "image"),
        "text": Tokens(require_text(context, model.config.caption_channels, "PixArt"), "text"),
        "timestep": timestep,
        "bias": None if text_mask is None else (1 - text_mask[:, None].to(x.dtype)) * UNSEEN,
        "resolution": x.new_tensor([8 * height, 8 * width]).repeat(len(x), 1) if c_size is None else c_size,
        "aspect_ratio": x.new_full((len(x), 1), height / width) if c_ar is None else c_ar,
    }
    # The other four channels are a variance.
    return ModelInputs(inputs, ("image",), lambda tokens: unpatchify(tokens, x.shape, channels_last=True)[:, :4])


FAMILY = Family(
    name="PixArt",
    variants="Alpha and sigma",
    reads="The size and the aspect ratio",
    files=r"^pixart",
    markers=("t_block.1.weight", "y_embedder.y_proj.fc1.weight"),
    build=build,
    keys=KEYS,
    unused=("pos_embed", "y_embedder.y_embedding"),
    pack=pack,
    split=("image",),
    stacks={"transformer_blocks": (attention_heads("attn1"), attention_heads("attn2"), feed_forward("ff", "image"))},
    carried={"hidden_states": ("image",)},
    lengths=image_lengths(text=300),
    attention={
        "transformer_blocks.*.attn1": AttentionStreams(("image",), ("image",)),
        "transformer_blocks.*.attn2": AttentionStreams(("image",), ("text",)),
    },
    run_cache={"caption_projection.linear_?": "text"},
    diffusers=DiffusersLayout(
        markers=("adaln_single.linear.weight", "caption_projection.linear_1.weight", "pos_embed.proj.weight"),
        moved={"pos_embed.proj": "pos_embed"},
        dropped=("caption_projection.y_embedding",),
        fixed={
            "in_channels": 4,
            "activation_fn": "gelu-approximate",
            "norm_eps": 1e-6,
            "patch_size": 2,
            "out_channels": 8,
        },
    ),
)
