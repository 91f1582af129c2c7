"""CogVideoX 1.0 and 1.5."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers import CogVideoXTransformer3DModel
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...weights.header import Header
from ...weights.keymap import under
from .attention import JointAttention, axial_rope
from .common import TokenEmbedding, keep_table, require_latent, require_text
from .record import AttentionStreams, Family, ModelInputs, ParallelLayers, Tokens, attention_heads, feed_forward
from .tokens import grid_of, grid_positions, numbered, patchify, token_count, unpatchify

_STREAMS = ("text", "video")
# A learned table of positions starts with this many for the text.
_TEXT_PLACES = 226
# Version 1.0's rows and columns are this far apart.
_SPACING = {"scale_y": 1.875, "scale_x": 1.875}
_BLOCK = {
    **{part: f"attn1.to_{part}" for part in "qkv"},
    **{f"norm_{part}": f"attn1.norm_{part}" for part in "qk"},
    "attn_out": "attn1.to_out.0",
    "ff_proj": "ff.net.0.proj",
    "ff_out": "ff.net.2",
}
KEYS = {
    **under("blocks.*", "transformer_blocks.*", _BLOCK),
    **{f"{name}_embedding_linear_{at}": f"{name}_embedding.linear_{at}" for name in ("time", "ofs") for at in (1, 2)},
    "patch_embed.pos_embedding": "places",
}


class SharedAttention(JointAttention):
    """The text and the video have the same layers."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Any = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Tensor | None = None,
    ) -> Any:
        length, both = encoder_hidden_states.shape[1], torch.cat([encoder_hidden_states, hidden_states], dim=1)
        out = super().__call__(attn, both, None, None, image_rotary_emb)
        return out[:, length:], out[:, :length]


class CogVideoX(CogVideoXTransformer3DModel):
    def forward(
        self, latents: Tensor, positions: Tensor, text: Tensor, timestep: Tensor, ofs: Tensor | None
    ) -> tuple[Tensor]:
        time = self.time_embedding(self.time_proj(timestep).to(text.dtype))
        if ofs is not None:
            time = time + self.ofs_embedding(self.ofs_proj(ofs).to(text.dtype))
        text, video, rope = self.patch_embed.text_proj(text), self.patch_embed.proj(latents), None
        if self.places is None:
            rope = self.rope(F.pad(positions[0], (0, 0, text.shape[1], 0)))
        else:
            video = video + self.places[:, _TEXT_PLACES + positions[0]]
        for block in self.transformer_blocks:
            video, text = block(video, text, time, rope)
        return (self.proj_out(self.norm_out(self.norm_final(video), temb=time)),)


def build(header: Header) -> CogVideoX:
    width, text_width = header.shape("patch_embed.text_proj.weight")
    embedding, ofs = header.shape("patch_embed.proj.weight"), header.entries.get("ofs_embedding_linear_1.weight")
    frames = 2 if len(embedding) == 2 else None
    model = CogVideoX(
        num_attention_heads=width // 64,
        in_channels=embedding[1] // 8 if frames else embedding[1],
        time_embed_dim=header.shape("blocks.0.norm1.linear.weight")[1],
        ofs_embed_dim=ofs and ofs.shape[1],
        text_embed_dim=text_width,
        num_layers=header.count("blocks"),
        patch_size_t=frames,
        use_rotary_positional_embeddings=True,
    )
    model.cell, model.rope = (frames or 1, 2, 2), axial_rope(10000, 16, 24, 24)
    if not isinstance(model.patch_embed.proj, nn.Linear):
        model.patch_embed.proj = TokenEmbedding(header, "patch_embed.proj")
    keep_table(model, "places", header, "patch_embed.pos_embedding")
    model.set_attn_processor(SharedAttention())
    return model


def pack(
    model: CogVideoX, x: Tensor, timestep: Tensor, context: Tensor | None, ofs: Tensor | None = None
) -> ModelInputs:
    require_latent(x, 5, model.config.in_channels, "CogVideoX")
    latents, spacing = patchify(x, model.cell), None if model.config.patch_size_t else _SPACING
    positions = Tokens(grid_positions(grid_of(x.shape, model.cell), x.device, rope=spacing), "video")
    if model.places is not None:
        positions, most = numbered(latents.shape[1], "video", x.device), model.places.shape[1] - _TEXT_PLACES
        if latents.shape[1] > most:
            raise UnsupportedError(
                f"This CogVideoX model has positions for {most:,} tokens. Use 720 x 480 and 49 frames."
            )
    inputs = {
        "latents": Tokens(latents, "video"),
        "positions": positions,
        "text": Tokens(require_text(context, model.config.text_embed_dim, "CogVideoX"), "text"),
        "timestep": timestep,
        "ofs": ofs if model.config.ofs_embed_dim else None,
    }
    return ModelInputs(inputs, ("video",), lambda tokens: unpatchify(tokens, x.shape, model.cell))


FAMILY = Family(
    name="CogVideoX",
    variants="1.0 and 1.5: text and image to video, VOID inpainting",
    reads="A start image, masks",
    files=r"^(cogvideo|void_pass)",
    markers=("blocks.0.norm1.linear.weight", "patch_embed.text_proj.weight"),
    build=build,
    keys=KEYS,
    pack=pack,
    split=_STREAMS,
    stacks={
        "transformer_blocks": (
            attention_heads("attn1"),
            feed_forward("ff", *_STREAMS),
            ParallelLayers(("norm1.linear", "norm2.linear")),
        )
    },
    carried={"hidden_states": ("video",), "encoder_hidden_states": ("text",)},
    lengths=lambda model, width, height, frames: {
        "video": -(-((frames + 3) // 4) // model.cell[0]) * token_count(width, height, 16),
        "text": _TEXT_PLACES,
    },
    attention={"transformer_blocks.*.attn1": AttentionStreams(_STREAMS, _STREAMS)},
    run_cache={"rope": "video", "patch_embed.text_proj": "text"},
)
