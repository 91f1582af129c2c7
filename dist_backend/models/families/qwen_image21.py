"""Qwen-Image 2.1: one stream of blocks, in which the picture attends to a prefix of text and reference images.

The prefix has a timestep of zero and never attends to the picture, so it is the same at every step. Its attention is
causal, which no split supports. So each worker takes the whole prefix through the blocks, and the run cache keeps the
results. For the picture's attention, each worker makes keys and values from its own share of the prefix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import comfy_kitchen as kitchen
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import TimestepEmbedding, get_timestep_embedding
from torch import Tensor, nn

from ...attention.intercept import suspended
from ...errors import InputError
from ...weights.header import Header
from .attention import axial_rope, by_head, projected_attention
from .common import require_latent, require_text
from .record import AttentionStreams, Family, ModelInputs, ParallelLayers, Tokens, attention_heads
from .tokens import SINGLE, grid_positions, numbered, patchify, token_count, unpatchify

_NAME, _HEAD, _EPS, _FP16_MAX = "Qwen-Image 2.1", 128, 1e-6, 65504
# The stream "prefix" is whole. "prefix_keys" has the same tokens, split.
_KEYS = ("prefix_keys", "image")
# The start and the stop of a run of the prefix's tokens, and whether they are text.
Segment = tuple[int, int, bool]


class Conditions(NamedTuple):
    """What a block reads besides tokens."""

    # The attention's scale and gate, and then the feed-forward's: `[batch, 1, width]` each.
    modulation: tuple[Tensor, ...]
    rope: Tensor
    segments: tuple[Segment, ...] = ()


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def _scaled(tokens: Tensor, scale: Tensor) -> Tensor:
    normed = F.layer_norm(tokens, tokens.shape[-1:], eps=_EPS)
    return torch.addcmul(normed, normed, scale)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // _HEAD
        self.to_q, self.to_k, self.to_v = (_linear(width, width) for _ in "qkv")
        self.norm_q, self.norm_k = (nn.RMSNorm(_HEAD, eps=_EPS) for _ in "qk")
        self.to_out = nn.ModuleList([_linear(width, width)])

    def _project(self, part: str, tokens: Tensor, rope: Tensor) -> Tensor:
        heads = by_head(self, getattr(self, f"to_{part}")(tokens))
        return heads if part == "v" else kitchen.apply_rope1(getattr(self, f"norm_{part}")(heads), rope)

    def forward(self, image: Tensor, prefix: Tensor, rope: Tensor) -> Tensor:
        """The picture attends to the prefix and to itself. `rope` covers both."""
        queries, keys = (image, rope[:, prefix.shape[1] :]), (torch.cat([prefix, image], dim=1), rope)
        out = projected_attention(self, lambda part: self._project(part, *queries if part == "q" else keys))
        return self.to_out[0](out)

    def within_prefix(self, prefix: Tensor, conditions: Conditions) -> Tensor:
        """Each token attends to all that precede it, and a reference's also to the rest of that reference."""
        q, k, v = (self._project(part, prefix, conditions.rope).transpose(1, 2) for part in "qkv")
        parts = []
        # This worker has every token, so there is nothing to exchange.
        with suspended():
            for start, stop, is_text in conditions.segments:
                mask = q.new_ones(stop - start, stop, dtype=torch.bool).tril(start) if is_text else None
                parts.append(F.scaled_dot_product_attention(q[:, :, start:stop], k[:, :, :stop], v[:, :, :stop], mask))
        return self.to_out[0](torch.cat(parts, dim=2).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, is_fused: bool) -> None:
        super().__init__()
        self.is_fused, self.out = is_fused, _linear(hidden, width)
        if is_fused:
            self.gate_up = _linear(width, 2 * hidden)
        else:
            self.gate_layer, self.proj = _linear(width, hidden), _linear(width, hidden)

    def forward(self, tokens: Tensor) -> Tensor:
        if self.is_fused:
            gate, value = self.gate_up(tokens).chunk(2, dim=-1)
        else:
            gate, value = self.gate_layer(tokens), self.proj(tokens)
        return self.out(F.silu(gate).mul_(value))


@dataclass
class _Current:
    """The prefix's conditions during a forward. A module in the run cache is called with one tensor and no more."""

    conditions: Any = None


class NextPrefix(nn.Module):
    """Takes the prefix through a block. It is a module so that the run cache can skip it."""

    # The weights are its block's.
    weight = None

    def __init__(self, compute: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._compute = compute

    def forward(self, prefix: Tensor) -> Tensor:
        return self._compute(prefix)


class Block(nn.Module):
    def __init__(self, attn: Attention, mlp: FeedForward, current: _Current, is_last: bool) -> None:
        super().__init__()
        self.attn, self.img_mlp, self._current, self._within_prefix = attn, mlp, current, attn.within_prefix
        self.next_prefix = None if is_last else NextPrefix(self._next_prefix)

    def forward(
        self, prefix: Tensor, image: Tensor, numbers: Tensor, for_prefix: Conditions, for_image: Conditions
    ) -> tuple[Tensor, Tensor]:
        if not torch.compiler.is_compiling():
            # A CUDA graph must read the block's own arguments, which are copies at fixed addresses.
            self._current.conditions = for_prefix
        own = _scaled(prefix[:, numbers], for_prefix.modulation[0])
        attended = self.attn(_scaled(image, for_image.modulation[0]), own, for_image.rope)
        image = self._after_attention(image, attended, for_image)
        return prefix if self.next_prefix is None else self.next_prefix(prefix), image

    def _next_prefix(self, prefix: Tensor) -> Tensor:
        conditions = self._current.conditions
        attended = self._within_prefix(_scaled(prefix, conditions.modulation[0]), conditions)
        return self._after_attention(prefix, attended, conditions)

    def _after_attention(self, tokens: Tensor, attended: Tensor, conditions: Conditions) -> Tensor:
        _, first_gate, scale, gate = conditions.modulation
        tokens = torch.addcmul(tokens, attended, first_gate)
        tokens = torch.addcmul(tokens, self.img_mlp(_scaled(tokens, scale)), gate)
        return tokens.clamp(-_FP16_MAX, _FP16_MAX) if tokens.dtype == torch.float16 else tokens


class TextEmbedding(nn.Module):
    def __init__(self, text_width: int, width: int) -> None:
        super().__init__()
        # The norm's gain, less 1.
        self.gain = nn.Parameter(torch.empty(text_width))
        self.in_layer, self.out_layer = _linear(text_width, width), _linear(width, width)

    def forward(self, text: Tensor) -> Tensor:
        normed = F.rms_norm(text.float(), text.shape[-1:], self.gain.float() + 1, _EPS).to(text.dtype)
        return self.out_layer(F.gelu(self.in_layer(normed), approximate="tanh"))


class QwenImage21(nn.Module):
    def __init__(self, header: Header) -> None:
        super().__init__()
        width, self.channels = header.shape("img_in.weight")
        self.text_width = header.shape("txt_in.in_layer.weight")[1]
        mlp, count = "transformer_blocks.0.img_mlp", header.count("transformer_blocks")
        hidden, is_fused = header.shape(f"{mlp}.out.weight")[1], f"{mlp}.gate_up.weight" in header.entries
        self.img_in, self.txt_in = _linear(self.channels, width), TextEmbedding(self.text_width, width)
        self.time_embedder = TimestepEmbedding(256, width, sample_proj_bias=False)
        self.rope, self.prefix_rope = (axial_rope(10000, 16, 56, 56) for _ in range(2))
        self.modulation, self._current = _linear(width, 4 * width), _Current()
        self.transformer_blocks = nn.ModuleList(
            Block(Attention(width), FeedForward(width, hidden, is_fused), self._current, number == count - 1)
            for number in range(count)
        )
        self.scale_out, self.proj_out = _linear(width, width), _linear(width, header.shape("proj_out.weight")[0])

    def forward(
        self,
        latents: Tensor,
        positions: Tensor,
        text: Tensor,
        references: Tensor | None,
        order: Tensor,
        prefix_positions: Tensor,
        numbers: Tensor,
        segments: tuple[Segment, ...],
        timestep: Tensor,
    ) -> tuple[Tensor]:
        """`order` has the index of each of the prefix's tokens in the text followed by the references."""
        # ComfyUI rounds twice, as the model's own pipeline does.
        rounded = (timestep * 1000).to(latents.dtype) / 1000
        waves = get_timestep_embedding(F.pad(rounded.float(), (0, 1)) * 1000, 256, True, 0)
        time = F.silu(self.time_embedder(waves.to(latents.dtype)))[:, None]
        # The last row has the timestep of zero.
        parts = [each.tanh() if at % 2 else each for at, each in enumerate(self.modulation(time).chunk(4, dim=-1))]
        prefix, prefix_rope = self.txt_in(text), self.prefix_rope(prefix_positions[0])
        if references is not None:
            prefix = torch.cat([prefix, self.img_in(references)], dim=1)[:, order[0]]
        rope = torch.cat([prefix_rope[:, numbers[0]], self.rope(positions[0])], dim=1)
        self._current.conditions = for_prefix = Conditions(tuple(each[-1:] for each in parts), prefix_rope, segments)
        for_image, image = Conditions(tuple(each[:-1] for each in parts), rope), self.img_in(latents)
        for block in self.transformer_blocks:
            prefix, image = block(prefix, image, numbers[0], for_prefix, for_image)
        self._current.conditions = None
        return (self.proj_out(_scaled(image, self.scale_out(time[:-1]))),)


def _centred(picture: Tensor, index: int, x: Tensor) -> Tensor:
    """A picture's positions. A side whose parity differs from `x`'s moves by half a token, to share its centre."""
    sides = picture.shape[2:]
    corner = (-side // 2 + (side % 2 - own % 2) / 2 for side, own in zip(sides, x.shape[2:], strict=True))
    return grid_positions((1, *sides), x.device, (index, *corner))


def pack(
    model: QwenImage21,
    x: Tensor,
    timestep: Tensor,
    context: Tensor | None,
    ref_latents: Sequence[Tensor] = (),
    image_slots: Sequence[int] = (),
) -> ModelInputs:
    """`image_slots` says how much of the text comes before each reference. One with no slot follows all of it."""
    for picture in (x, *ref_latents):
        require_latent(picture, 4, model.channels, _NAME)
    text = require_text(context, model.text_width, _NAME)
    length = text.shape[1]
    slots = [*image_slots, *[length] * len(ref_latents)][: len(ref_latents)]
    if not all(0 <= slot <= length for slot in slots):
        raise InputError(
            f"The reference images belong after {slots} tokens of the prompt, which has {length}. "
            "Encode the prompt and its images together, with TextEncodeQwenImage21."
        )
    order: list[Tensor] = []
    positions, segments = [], list[Segment]()

    def add(first: int, places: Tensor, is_text: bool) -> None:
        start, count = segments[-1][1] if segments else 0, places.shape[1]
        order.append(torch.arange(first, first + count, device=x.device))
        positions.append(places)
        segments.append((start, start + count, is_text))

    # Text runs along the diagonal of all three axes. A picture takes as many indices as its longer side has tokens.
    index, next_reference = 0, length
    for start, stop, reference in zip((0, *slots), (*slots, length), (*ref_latents, None), strict=True):
        if stop > start:
            along = torch.arange(index, index := index + stop - start, dtype=torch.float32, device=x.device)
            add(start, along[None, :, None].expand(-1, -1, 3), True)
        if reference is not None:
            add(next_reference, _centred(reference, index, x), False)
            index, next_reference = index + max(reference.shape[2:]), next_reference + reference.shape[2:].numel()
    if not segments:
        raise InputError(f"The prompt has no tokens. Encode it with {_NAME}'s own text encoder.")
    references = [patchify(each, SINGLE).expand(len(x), -1, -1) for each in ref_latents]
    inputs = {
        "latents": Tokens(patchify(x, SINGLE), "image"),
        "positions": Tokens(_centred(x, index, x), "image"),
        "text": text.expand(len(x), -1, -1),
        "references": torch.cat(references, dim=1) if references else None,
        "order": Tokens(torch.cat(order)[None], "prefix"),
        "prefix_positions": Tokens(torch.cat(positions, dim=1), "prefix"),
        "numbers": numbered(segments[-1][1], "prefix_keys", x.device),
        "segments": tuple(segments),
        "timestep": timestep,
    }
    return ModelInputs(inputs, ("image",), lambda tokens: unpatchify(tokens, x.shape, SINGLE))


def lengths(model: QwenImage21, width: int, height: int, frames: int) -> dict[str, int]:
    return {"image": token_count(width, height, 16), "prefix": 256, "prefix_keys": 256}


FAMILY = Family(
    name=_NAME,
    variants="Text to image and editing, on a ComfyUI that has the model",
    reads="Reference images",
    nodes=("SkipLayerGuidanceDiT", "QwenImage21Cache"),
    files=r"^qwen[_-]image[_-]?2[._]?1(?!\d)",
    markers=("txt_in.text_norm.weight", "modulation.1.weight"),
    build=QwenImage21,
    keys={
        "txt_in.text_norm.weight": "txt_in.gain",
        "time_text_embed.timestep_embedder": "time_embedder",
        "modulation.1": "modulation",
        "norm_out.linear": "scale_out",
    },
    pack=pack,
    split=_KEYS,
    stacks={
        "transformer_blocks": (
            attention_heads("attn"),
            ParallelLayers(("img_mlp.gate_up",), ("img_mlp.out",), ("image",), gated=True),
            ParallelLayers(("img_mlp.gate_layer", "img_mlp.proj"), ("img_mlp.out",), ("image",)),
        )
    },
    carried={"prefix": ("prefix",), "image": ("image",)},
    lengths=lengths,
    attention={"transformer_blocks.*.attn": AttentionStreams(("image",), _KEYS)},
    run_cache={
        "transformer_blocks.*.next_prefix": "prefix",
        "txt_in.*_layer": "prefix",
        "prefix_rope": "prefix",
        "rope": "image",
    },
    comfy_stacks={"single_block": "transformer_blocks"},
)
