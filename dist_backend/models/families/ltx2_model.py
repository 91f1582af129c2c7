"""LTX-2 and LTX-Video on diffusers' layers, wired as ComfyUI wires them.

The two differ in what the video-to-audio attention reads and in which timesteps drive the gates. diffusers also
keeps 14 modulation vectors for every token; here they are kept for each distinct timestep and spread when used.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import comfy_kitchen as kitchen
import torch
import torch.nn.functional as F
from diffusers import LTX2VideoTransformer3DModel
from diffusers.models.transformers.transformer_ltx2 import LTX2VideoTransformerBlock
from torch import Tensor, nn

from ...errors import InputError
from .attention import Processor, attention, by_head, self_attention
from .common import distinct, require_text

_CONNECTOR_TOKENS = 1024


class Times(NamedTuple):
    """Modulation for each distinct timestep, `[timesteps, parts, width]`, and each token's timestep."""

    values: Tensor
    rows: Tensor

    def part(self, table: Tensor, index: int) -> Tensor:
        return (table[index] + self.values[:, index])[self.rows]

    def modulate(self, tokens: Tensor, table: Tensor, shift: int, scale: int) -> Tensor:
        return torch.addcmul(self.part(table, shift), tokens, 1 + self.part(table, scale))

    def norm_and_modulate(self, tokens: Tensor, table: Tensor, shift: int, scale: int) -> Tensor:
        return kitchen.rms_adaln(tokens, self.part(table, scale), self.part(table, shift))


class Stream(NamedTuple):
    """What every block needs to know of the video, or of the audio."""

    own: Times
    cross: Times
    gate: Times
    prompt: Times | None
    final: Times
    text: Tensor
    text_bias: Tensor | None
    # The bias of its self-attention.
    bias: Tensor | None
    rope: Tensor
    cross_rope: Tensor


def embed_times(layer: Any, timesteps: Tensor, like: Tensor) -> tuple[Times, Times]:
    """The modulation for the blocks, and that for the last layer. `timesteps` are on the CPU."""
    times, rows = distinct(timesteps, like.device)
    values, embedding = layer(times, hidden_dtype=like.dtype)
    return Times(values.unflatten(1, (-1, embedding.shape[1])), rows), Times(embedding[:, None].expand(-1, 2, -1), rows)


@dataclass(frozen=True)
class GatedAttention(Processor):
    # The rope kernel that ComfyUI uses.
    turn: Callable[[Tensor, Tensor], Tensor]

    def __call__(
        self,
        attn: Any,
        hidden: Tensor,
        context: Tensor | None,
        bias: Tensor | None,
        rope: Any = None,
        key_rope: Any = None,
    ) -> Tensor:
        """With a `context`, `bias` is a mask of it. Otherwise it is for `self_attention`."""

        def project(part: str, tokens: Sequence[Tensor], rope: Tensor | None) -> Tensor:
            out = getattr(attn, f"to_{part}")(*tokens)
            if part == "v":
                return by_head(attn, out)
            heads = by_head(attn, getattr(attn, f"norm_{part}")(out))
            return heads if rope is None else self.turn(heads, rope)

        if context is None:
            out = self_attention(attn, project, [hidden], rope, bias)
        else:
            k, v = (project(part, [context], rope if key_rope is None else key_rope) for part in "kv")
            out = attention(project("q", [hidden], rope), k, v, None if bias is None else bias[:, None])
        if getattr(attn, "to_gate_logits", None) is not None:
            out = (by_head(attn, out) * (2 * attn.to_gate_logits(hidden).sigmoid())[..., None]).flatten(2)
        return attn.to_out[0](out)


class TextScaler(nn.Module):
    """A projection that some files apply before the connector."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.linear_1, self._scale = nn.Linear(inputs, width), (width / inputs) ** 0.5

    def forward(self, text: Tensor) -> Tensor:
        return self.linear_1(F.rms_norm(text, text.shape[-1:], eps=1e-6) * self._scale)


def _attend_within(tokens: Tensor, stream: Stream, block: nn.Module, prefix: str) -> Tensor:
    own, table = stream.own, getattr(block, f"{prefix}scale_shift_table")
    attn1, attn2 = getattr(block, f"{prefix}attn1"), getattr(block, f"{prefix}attn2")
    out = attn1(own.norm_and_modulate(tokens, table, 0, 1), None, stream.bias, stream.rope)
    tokens = torch.addcmul(tokens, out, own.part(table, 2))
    if stream.prompt is None:
        return tokens + attn2(F.rms_norm(tokens, tokens.shape[-1:], eps=1e-6), stream.text, stream.text_bias)
    text = stream.prompt.modulate(stream.text, getattr(block, f"{prefix}prompt_scale_shift_table"), 0, 1)
    out = attn2(own.norm_and_modulate(tokens, table, 6, 7), text, stream.text_bias)
    return torch.addcmul(tokens, out, own.part(table, 8))


def _feed_forward(tokens: Tensor, stream: Stream, table: Tensor, layer: Any) -> Tensor:
    return torch.addcmul(tokens, layer(stream.own.norm_and_modulate(tokens, table, 3, 4)), stream.own.part(table, 5))


class Block(LTX2VideoTransformerBlock):
    def forward(self, video: Tensor, v: Stream, audio: Tensor | None, a: Stream | None) -> tuple[Tensor, Tensor | None]:
        video = _attend_within(video, v, self, "")
        if audio is not None and a is not None:
            audio = _attend_within(audio, a, self, "audio_")
            v_table, a_table = self.video_a2v_cross_attn_scale_shift_table, self.audio_a2v_cross_attn_scale_shift_table
            heard = F.rms_norm(audio, audio.shape[-1:], eps=1e-6)
            queries, keys = v.cross.norm_and_modulate(video, v_table, 1, 0), a.cross.modulate(heard, a_table, 1, 0)
            out = self.audio_to_video_attn(queries, keys, None, v.cross_rope, a.cross_rope)
            video = torch.addcmul(video, out, v.gate.part(v_table[4:], 0))
            queries, keys = a.cross.modulate(heard, a_table, 3, 2), v.cross.norm_and_modulate(video, v_table, 3, 2)
            out = self.video_to_audio_attn(queries, keys, None, a.cross_rope, v.cross_rope)
            audio = torch.addcmul(audio, out, a.gate.part(a_table[4:], 0))
            del queries, keys, out
            audio = _feed_forward(audio, a, self.audio_scale_shift_table, self.audio_ff)
        return _feed_forward(video, v, self.scale_shift_table, self.ff), audio


class LTX2(LTX2VideoTransformer3DModel):
    """`text_widths` are those of the video's and the audio's text after the connectors."""

    text_widths: list[int]

    def preprocess_text_embeds(self, text: Tensor, unprocessed: bool = False) -> Tensor:
        config, width = self.config, text.shape[-1]
        apart = config.cross_attention_dim + config.audio_cross_attention_dim
        if not unprocessed and width in (apart, 2 * config.caption_channels):
            return text
        if self.video_connector is None or self.audio_connector is None:
            raise InputError(
                "This LTX-2 file has no embeddings connectors, and the prompt has not been through any. "
                "Use a text encoder that includes them, or a complete file of the model."
            )
        is_shared = config.use_prompt_embeddings or self.caption_projection is not None
        require_text(text, config.caption_channels if is_shared else apart, "LTX-2")
        video, audio = (text, text) if is_shared else text.split(self.text_widths, dim=-1)
        if is_shared and not config.use_prompt_embeddings:
            video, audio = self.caption_projection(video), self.audio_caption_projection(audio)
        # The connectors fill the masked positions with their learned registers.
        length = max(_CONNECTOR_TOKENS, text.shape[1])
        room = length + -length % self.video_connector.num_learnable_registers - text.shape[1]
        mask = F.pad(text.new_zeros(text.shape[:2]), (0, room), value=-10000)
        both = (self.video_connector, video), (self.audio_connector, audio)
        return torch.cat([connector(F.pad(each, (0, 0, 0, room)), mask)[0] for connector, each in both], dim=-1)

    def describe(self, name: str, text: Tensor, bias: Tensor | None, facts: dict[str, Tensor]) -> Stream:
        prefix, gate = ("", "video_a2v") if name == "video" else ("audio_", "audio_v2a")

        def embed(layer: str, fact: str) -> tuple[Times, Times]:
            return embed_times(self.get_submodule(layer), facts[f"{name}_{fact}"], text)

        places, (own, final) = facts[f"{name}_places"], embed(f"{prefix}time_embed", "times")
        if self.config.use_prompt_embeddings:
            text = self.get_submodule(f"{prefix}caption_projection")(text)
        return Stream(
            own,
            embed(f"av_cross_attn_{name}_scale_shift", "times")[0],
            embed(f"av_cross_attn_{gate}_gate", "gate_time")[0],
            embed(f"{prefix}prompt_adaln", "prompt_time")[0] if self.config.cross_attn_mod else None,
            final,
            text,
            bias,
            facts.get(f"{name}_bias"),
            self.get_submodule(f"{prefix}rope")(places if self.reads_middles else places[..., 0]),
            self.get_submodule(f"cross_attn_{prefix}rope")(places[:, :1]),
        )

    def forward(
        self, video: Tensor, text: Tensor, text_bias: Tensor | None, audio: Tensor | None = None, **facts: Tensor
    ) -> tuple[Tensor, ...]:
        video_text, audio_text = text.split(self.text_widths, dim=-1)
        v, a = self.describe("video", video_text, text_bias, facts), None
        video = self.proj_in(video)
        if self.keyframe_mark is not None:
            video = video + facts["is_keyframe"] * self.keyframe_mark
        if audio is not None:
            audio, a = self.audio_proj_in(audio), self.describe("audio", audio_text, text_bias, facts)
        for block in self.transformer_blocks:
            video, audio = block(video, v, audio, a)
        video = self.proj_out(v.final.modulate(self.norm_out(video), self.scale_shift_table, 0, 1))
        if a is None:
            return (video,)
        audio = a.final.modulate(self.audio_norm_out(audio), self.audio_scale_shift_table, 0, 1)
        return video, self.audio_proj_out(audio)
