"""The double and single blocks that Flux, Flux.2, Chroma, Qwen-Image and HunyuanVideo are all made of.

They are diffusers' Flux blocks. Their forward is here because diffusers' has one timestep for all the tokens, and
cannot be handed a modulation that was made outside the block.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from diffusers import FluxTransformer2DModel
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from torch import Tensor, nn

from ...weights.keymap import KeyMap, Swapped, Target, under
from .attention import JointAttention, Rotations, key_bias
from .common import Modulation, finite, modulate
from .record import AttentionStreams, ParallelLayers, attention_heads, feed_forward

HEAD = 128
EMBEDDER = {"in_layer": "linear_1", "out_layer": "linear_2"}


def _norms(source: str, query: str, key: str) -> dict[str, Target]:
    # Older files call the gain `scale`.
    names = (("query_norm", query), ("key_norm", key))
    return {f"{source}.{name}.{gain}": f"attn.{to}.weight" for name, to in names for gain in ("scale", "weight")}


DOUBLE_BLOCK = {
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
SINGLE_BLOCK = {
    "modulation.lin": "norm.linear",
    "linear1": ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
    "linear2": "proj_out",
    **_norms("norm", "norm_q", "norm_k"),
}


def keys(
    double: KeyMap = DOUBLE_BLOCK, single: KeyMap = SINGLE_BLOCK, embedder: KeyMap = EMBEDDER
) -> dict[str, Target]:
    return {
        **under("double_blocks.*", "transformer_blocks.*", double),
        **under("single_blocks.*", "single_transformer_blocks.*", single),
        **under("time_in", "time_text_embed.timestep_embedder", embedder),
        **under("guidance_in", "time_text_embed.guidance_embedder", embedder),
        **under("vector_in", "time_text_embed.text_embedder", embedder),
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        "final_layer.linear": "proj_out",
        "final_layer.adaLN_modulation.1": Swapped("norm_out.linear"),
    }


class Times(NamedTuple):
    """What a block is modulated by: the time's embedding, or the modulation itself if the block has no layer for it."""

    text: Modulation
    image: Modulation

    def joined(self, text: Tensor) -> Modulation:
        if self.image.rows is None:
            return self.image
        rows = self.image.rows.new_zeros(1, text.shape[1]) if self.text.rows is None else self.text.rows
        return Modulation(self.image.values, torch.cat([rows, self.image.rows], dim=1))


class DoubleBlock(FluxTransformerBlock):
    def forward(
        self, text: Tensor, image: Tensor, times: Times, rope: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, ...]:
        t, i = times.text.parts(6, self.norm1_context.linear), times.image.parts(6, self.norm1.linear)
        seen, read = self.attn(modulate(self.norm2(image), *i[:2]), modulate(self.norm2(text), *t[:2]), bias, rope)
        image, text = torch.addcmul(image, seen, i[2].spread()), torch.addcmul(text, read, t[2].spread())
        del seen, read
        image = torch.addcmul(image, self.ff(modulate(self.norm2(image), *i[3:5])), i[5].spread())
        text = torch.addcmul(text, self.ff_context(modulate(self.norm2(text), *t[3:5])), t[5].spread())
        return finite(text), image


class SingleBlock(FluxSingleTransformerBlock):
    def forward(
        self, text: Tensor, image: Tensor, times: Times, rope: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, ...]:
        shift, scale, gate = times.joined(text).parts(3, self.norm.linear)
        hidden = torch.cat([text, image], dim=1)
        normed = modulate(self.norm.norm(hidden), shift, scale)
        out = torch.cat([self.attn(normed, None, bias, rope), self.act_mlp(self.proj_mlp(normed))], dim=2)
        hidden = finite(torch.addcmul(hidden, self.proj_out(out), gate.spread()))
        return hidden.tensor_split([text.shape[1]], dim=1)


class FluxBase(FluxTransformer2DModel):
    # Whether ComfyUI applies `finite` to the image between the double blocks and the single ones.
    clamps_image = False

    def embed_time(self, times: Tensor, like: Tensor, pooled: Tensor | None, guidance: Tensor | None) -> Tensor:
        """Embed `[batch, times]`, between 0 and 1,000. diffusers would round them to the model's dtype first."""
        layers = self.time_text_embed
        time = self.embed(layers.timestep_embedder, times, like)
        if guidance is not None and self.config.guidance_embeds:
            time = time + self.embed(layers.guidance_embedder, guidance[:, None] * 1000, like)
        return time if layers.text_embedder is None else time + layers.text_embedder(pooled)[:, None]

    def embed(self, layer: nn.Module, values: Tensor, like: Tensor) -> Tensor:
        return layer(self.time_text_embed.time_proj(values.flatten()).to(like.dtype).unflatten(0, values.shape))

    def through_blocks(
        self,
        text: Tensor,
        image: Tensor,
        positions: Iterable[Tensor],
        times: Times | Iterable[Times],
        text_bias: Tensor | None = None,
        *more: Any,
    ) -> Tensor:
        """`positions` are the text's and the image's. `times` are for every block, or for each in turn."""
        rope, bias = self.pos_embed(torch.cat(tuple(positions), dim=1)[0]), None
        if text_bias is not None:
            bias = torch.cat([text_bias, key_bias(text_bias.new_zeros(len(text_bias), image.shape[1]))], dim=1)
        blocks = (*self.transformer_blocks, *self.single_transformer_blocks)
        each_time = itertools.repeat(times) if isinstance(times, Times) else times
        for done, (block, each) in enumerate(zip(blocks, each_time, strict=False), 1):
            text, image = block(text, image, each, rope, bias, *more)
            if self.clamps_image and done == len(self.transformer_blocks):
                image = finite(image)
        return image

    def finish(self, image: Tensor, time: Modulation) -> tuple[Tensor]:
        scale, shift = time.parts(2, self.norm_out.linear)
        return (self.proj_out(modulate(self.norm_out.norm(image), shift, scale)),)


_Model = TypeVar("_Model", bound=FluxBase)


def build(
    kind: type[_Model],
    width: int,
    blocks: tuple[int, int],
    rope: Rotations,
    double: type[DoubleBlock] = DoubleBlock,
    modulates_blocks: bool = False,
    pooled_width: int | None = None,
    head: int = HEAD,
    **sizes: Any,
) -> _Model:
    """`blocks` counts the double and the single ones. `sizes` are diffusers'.

    With `modulates_blocks`, the model makes their modulation, and they have no layers for it.
    """
    sizes["pooled_projection_dim"] = pooled_width or 1
    heads = width // head
    model = kind(num_layers=0, num_single_layers=0, num_attention_heads=heads, attention_head_dim=head, **sizes)
    if pooled_width is None:
        model.time_text_embed.text_embedder = None
    model.pos_embed = rope
    model.transformer_blocks = nn.ModuleList(double(width, heads, head) for _ in range(blocks[0]))
    model.single_transformer_blocks = nn.ModuleList(SingleBlock(width, heads, head) for _ in range(blocks[1]))
    for block in (*model.transformer_blocks, *model.single_transformer_blocks):
        block.attn.set_processor(JointAttention())
        # Looking up a name that a module lacks is slow.
        block.attn.to_out = getattr(block.attn, "to_out", None)
        for name in ("norm1", "norm1_context", "norm") if modulates_blocks else ():
            if hasattr(block, name):
                getattr(block, name).linear = None
    return model


def family_fields(gated: bool = False, sites: Mapping[str, AttentionStreams] | None = None) -> Mapping[str, Any]:
    """The fields of `Family` that follow from using these blocks. `sites` adds any attention modules outside them."""
    joint = AttentionStreams(("text", "image"), ("text", "image"))
    stacks = "transformer_blocks", "single_transformer_blocks"
    double = (
        attention_heads("attn"),
        feed_forward("ff", "image", gated=gated),
        feed_forward("ff_context", "text", gated=gated),
        ParallelLayers(("norm1.linear", "norm1_context.linear")),
    )
    single = (
        attention_heads("attn", rowwise="proj_out"),
        ParallelLayers(("proj_mlp",), ("proj_out",), ("text", "image"), gated),
        ParallelLayers(("norm.linear",)),
    )
    return {
        "split": ("text", "image"),
        "stacks": dict(zip(stacks, (double, single), strict=True)),
        "carried": {"text": ("text",), "image": ("image",)},
        "attention": {f"{stack}.*.attn": joint for stack in stacks} | dict(sites or {}),
        "comfy_stacks": dict(zip(("double_block", "single_block", "input", "output"), stacks * 2, strict=True)),
    }
