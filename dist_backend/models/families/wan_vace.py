"""Wan VACE: a second chain of blocks reads the control videos, and adds to every few of Wan's own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...weights.header import Header
from ...weights.keymap import Target, under_each
from . import wan
from .common import TokenEmbedding
from .record import AttentionStreams, ModelInputs, Tokens, attention_heads, feed_forward
from .tokens import patchify


class Block(wan.Block):
    """A Wan block with the VACE block that follows it, if any. `state` is `[batch, tokens, controls, width]`."""

    def forward(self, hidden: Tensor, state: Tensor, strengths: Tensor, *shared: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return self.guide(super().forward(hidden, *shared), hidden, state, strengths, *shared)

    def without_own_layers(self, hidden: Tensor, state: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        # ComfyUI then lets each control read what the ones before it have added.
        if self.vace is not None and self.vace.before_proj is not None and state.shape[2] > 1:
            raise UnsupportedError("Block 0 of Wan VACE cannot be skipped with several control videos. Skip another.")
        return self.guide(hidden, hidden, state, *others)

    def guide(
        self, hidden: Tensor, before: Tensor, state: Tensor, strengths: Tensor, context: Any, time: Tensor, rope: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.vace is None:
            return hidden, state
        if self.vace.before_proj is not None:
            state = self.vace.before_proj(state) + before[:, :, None]
        # The controls are further rows of the batch.
        text, time = (each.repeat_interleave(state.shape[2], dim=0) for each in (context[0], time))
        state = self.vace(state.transpose(1, 2).flatten(0, 1), (text, text), time, rope)
        state = state.unflatten(0, (len(hidden), -1)).transpose(1, 2)
        return hidden + (self.vace.after_proj(state) * strengths).sum(dim=2), state


class Vace(wan.Wan):
    def through_blocks(self, hidden: Tensor, shared: tuple[Any, ...], facts: dict[str, Any]) -> Tensor:
        state = self.vace_patch_embedding(facts["controls"])
        for block in self.blocks:
            hidden, state = block(hidden, state, facts["strengths"], *shared)
        return hidden


def _parents(header: Header) -> range:
    return range(0, header.count("blocks"), header.count("blocks") // header.count("vace_blocks"))


def more_keys(header: Header) -> dict[str, Target]:
    blocks = {f"vace_blocks.{at}": f"blocks.{parent}.vace" for at, parent in enumerate(_parents(header))}
    return under_each(blocks, wan.BLOCK)


def build(header: Header) -> Vace:
    model, width = wan.build_as(Vace, Block, header), header.shape("patch_embedding.weight")[0]
    model.vace_patch_embedding = TokenEmbedding(header, "vace_patch_embedding")
    for number, block in enumerate(model.blocks):
        block.vace = wan.new_block(wan.Block, model.config, False) if number in _parents(header) else None
        if block.vace is not None:
            block.vace.before_proj = None if number else nn.Linear(width, width)
            block.vace.after_proj = nn.Linear(width, width)
    return model


def pack(model: Vace, vace_context: Tensor, vace_strength: Sequence[float], **others: Any) -> ModelInputs:
    """`vace_context` is `[batch, controls, channels, frames, height, width]`."""
    packed = wan.pack(model, **others)
    controls = torch.stack([patchify(each) for each in vace_context.unbind(1)], dim=2)
    strengths = controls.new_tensor(vace_strength[: controls.shape[2]])[None, None, :, None]
    return replace(packed, inputs=packed.inputs | {"controls": Tokens(controls, "video"), "strengths": strengths})


_OWN = attention_heads("vace.attn1"), attention_heads("vace.attn2"), feed_forward("vace.ffn", "video")
FAMILY = replace(
    wan.FAMILY,
    name="Wan VACE",
    variants="1.3B and 14B",
    reads="Control videos with masks and strengths, a reference",
    files=r"^wan.*vace",
    markers=(*wan.FAMILY.markers, "vace_patch_embedding.weight"),
    build=build,
    more_keys=more_keys,
    pack=pack,
    stacks={"blocks": (*wan.FAMILY.stacks["blocks"], *_OWN)},
    carried={"hidden": ("video",), "state": ("video",)},
    attention={
        **wan.FAMILY.attention,
        "blocks.*.vace.attn1": AttentionStreams(("video",), ("video",)),
        "blocks.*.vace.attn2": AttentionStreams(("video",), ("text",)),
    },
    run_cache={**wan.FAMILY.run_cache, "blocks.*.vace.attn2.to_[kv]": "text"},
    diffusers=None,
)
