"""LTX-Video 0.9: LTX-2's forerunner, with no audio."""

from typing import Any

import comfy_kitchen as kitchen
import torch
from diffusers import LTXVideoTransformer3DModel
from diffusers.models.transformers.transformer_ltx import LTXVideoTransformerBlock
from diffusers.models.transformers.transformer_ltx2 import LTX2AudioVideoRotaryPosEmbed
from torch import Tensor, nn

from ...weights.header import Header
from ...weights.keymap import under
from .attention import Rotations
from .common import require_text
from .ltx2_model import GatedAttention, Times, embed_times
from .ltx_tokens import Placing, text_mask, video_tokens
from .record import AttentionStreams, Family, ModelInputs, Tokens, attention_heads, feed_forward
from .tokens import token_count

_BLOCK = {f"attn{at}.{which}_norm": f"attn{at}.norm_{which}" for at in (1, 2) for which in "qk"}
KEYS = {
    **under("transformer_blocks.*", "transformer_blocks.*", _BLOCK),
    "patchify_proj": "proj_in",
    "adaln_single": "time_embed",
}


class Block(LTXVideoTransformerBlock):
    """Replaces diffusers' forward, which keeps six modulation vectors a token and takes no bias for the guides."""

    def forward(
        self, video: Tensor, times: Times, rope: Tensor, bias: Tensor | None, text: Tensor, text_bias: Tensor | None
    ) -> Tensor:
        table = self.scale_shift_table
        out = self.attn1(times.norm_and_modulate(video, table, 0, 1), None, bias, rope)
        video = torch.addcmul(video, out, times.part(table, 2))
        video = video + self.attn2(video, text, text_bias)
        return torch.addcmul(video, self.ff(times.norm_and_modulate(video, table, 3, 4)), times.part(table, 5))


class LTXVideo(LTXVideoTransformer3DModel):
    def forward(self, video: Tensor, text: Tensor, text_bias: Tensor | None, **facts: Tensor) -> tuple[Tensor]:
        times, final = embed_times(self.time_embed, facts["video_times"], text)
        rope = self.rope(facts["video_places"] if self.reads_middles else facts["video_places"][..., 0])
        video, text = self.proj_in(video), self.caption_projection(text)
        for block in self.transformer_blocks:
            video = block(video, times, rope, facts.get("video_bias"), text, text_bias)
        return (self.proj_out(final.modulate(self.norm_out(video), self.scale_shift_table, 0, 1)),)


def build(header: Header) -> LTXVideo:
    settings, (width, channels) = header.settings(), header.shape("patchify_proj.weight")
    if settings.get("rope_type", "interleaved") != "interleaved":
        raise ValueError(f"its rope_type is {settings['rope_type']}")
    heads, text_width = settings.get("num_attention_heads", 32), header.shape("caption_projection.linear_1.weight")[1]
    sizes = {"num_attention_heads": heads, "attention_head_dim": width // heads, "cross_attention_dim": width}
    model = LTXVideo(**sizes, in_channels=channels, out_channels=channels, num_layers=0, caption_channels=text_width)
    model.transformer_blocks = nn.ModuleList(Block(width, **sizes) for _ in range(header.count("transformer_blocks")))
    for block in model.transformer_blocks:
        for attention in (block.attn1, block.attn2):
            attention.set_processor(GatedAttention(kitchen.apply_rope1))
    seconds, height, breadth = settings.get("positional_embedding_max_pos", (20, 2048, 2048))
    tables = LTX2AudioVideoRotaryPosEmbed(
        dim=width,
        base_num_frames=seconds,
        base_height=height,
        base_width=breadth,
        # ComfyUI reads the header's theta, and does not use it.
        theta=10000.0,
        double_precision=settings.get("frequencies_precision") == "float64",
        rope_type="interleaved",
    )
    model.rope = Rotations(tables, lambda table: table[..., ::2].unflatten(2, (heads, -1)))
    model.placing, model.reads_middles = Placing.of(settings), settings.get("use_middle_indices_grid", False)
    model.time_scale = settings.get("timestep_scale_multiplier", 1000)
    return model


def pack(
    model: LTXVideo,
    x: Tensor,
    timestep: Tensor,
    context: Tensor | None,
    attention_mask: Tensor | None = None,
    **guiding: Any,
) -> ModelInputs:
    text = require_text(context, model.config.caption_channels, "LTX-Video")
    inputs, to_video = video_tokens(model, x, timestep.reshape(len(x), -1) * model.time_scale, "LTX-Video", **guiding)
    inputs |= {"text": Tokens(text, "text"), "text_bias": text_mask(attention_mask, text)}
    return ModelInputs(inputs, ("video",), to_video)


FAMILY = Family(
    name="LTX-Video",
    variants="0.9 to 0.9.8, 2B and 13B",
    reads="Start images, guides",
    nodes=("SkipLayerGuidanceDiT",),
    files=r"^(ltx-video|ltxv)",
    markers=("adaln_single.linear.weight", "patchify_proj.weight"),
    build=build,
    keys=KEYS,
    pack=pack,
    split=("video",),
    stacks={
        "transformer_blocks": (
            attention_heads("attn1", by_head=(4,)),
            attention_heads("attn2"),
            feed_forward("ff", "video"),
        )
    },
    carried={"video": ("video",)},
    lengths=lambda model, width, height, frames: {
        "video": (frames + 7) // 8 * token_count(width, height, 32),
        "text": 128,
    },
    attention={
        "transformer_blocks.*.attn1": AttentionStreams(("video",), ("video",)),
        "transformer_blocks.*.attn2": AttentionStreams(("video",), ("text",)),
    },
    run_cache={"rope": "video", "caption_projection.linear_?": "text", "transformer_blocks.*.attn2.to_[kv]": "text"},
    least_kitchen="0.2.23",
    on_host=("timestep", "kept"),
    comfy_stacks={"double_block": "transformer_blocks"},
)
