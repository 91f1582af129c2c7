"""LTX-2.3 on diffusers' layers, wired as ComfyUI wires them.

The two differ in what the video-to-audio attention reads and in which timesteps drive the gates. diffusers also
keeps 14 modulation vectors for every token; here they are kept for each distinct timestep and spread when used.
"""

from typing import Any, NamedTuple

import comfy_kitchen as kitchen
import torch
import torch.nn.functional as F
from diffusers import LTX2VideoTransformer3DModel
from diffusers.models.transformers.transformer_ltx2 import LTX2VideoTransformerBlock
from torch import Tensor

from .common import attention, by_head, ready, require_text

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
    prompt: Times
    final: Times
    text: Tensor
    text_bias: Tensor | None
    rope: Tensor
    cross_rope: Tensor


class GatedAttention:
    """With the rope kernel that ComfyUI uses."""

    def __call__(
        self, attn: Any, hidden: Tensor, context: Tensor | None, bias: Tensor | None, rope: Any, key_rope: Any
    ) -> Tensor:
        context = hidden if context is None else context
        v = ready(attn, "v", by_head(attn, attn.to_v(context)))
        k = by_head(attn, attn.norm_k(attn.to_k(context)))
        if rope is not None:
            k = ready(attn, "k", kitchen.apply_rope_split_half1(k, rope if key_rope is None else key_rope))
        q = by_head(attn, attn.norm_q(attn.to_q(hidden)))
        if rope is not None:
            q = kitchen.apply_rope_split_half1(q, rope)
        out = attention(q, k, v, None if bias is None else bias[:, None])
        if attn.to_gate_logits is not None:
            out = (by_head(attn, out) * (2 * attn.to_gate_logits(hidden).sigmoid())[..., None]).flatten(2)
        return attn.to_out[0](out)


def _attend_within(tokens: Tensor, stream: Stream, table: Tensor, text_table: Tensor, attn1: Any, attn2: Any) -> Tensor:
    own = stream.own
    out = attn1(own.norm_and_modulate(tokens, table, 0, 1), query_rotary_emb=stream.rope)
    tokens = torch.addcmul(tokens, out, own.part(table, 2))
    text = stream.prompt.modulate(stream.text, text_table, 0, 1)
    out = attn2(own.norm_and_modulate(tokens, table, 6, 7), text, stream.text_bias)
    return torch.addcmul(tokens, out, own.part(table, 8))


def _feed_forward(tokens: Tensor, stream: Stream, table: Tensor, layer: Any) -> Tensor:
    return torch.addcmul(tokens, layer(stream.own.norm_and_modulate(tokens, table, 3, 4)), stream.own.part(table, 5))


class Block(LTX2VideoTransformerBlock):
    def forward(self, video: Tensor, v: Stream, audio: Tensor | None, a: Stream | None) -> tuple[Tensor, Tensor | None]:
        video = _attend_within(video, v, self.scale_shift_table, self.prompt_scale_shift_table, self.attn1, self.attn2)
        if audio is not None and a is not None:
            tables = self.audio_scale_shift_table, self.audio_prompt_scale_shift_table
            audio = _attend_within(audio, a, *tables, self.audio_attn1, self.audio_attn2)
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
    def text_widths(self) -> list[int]:
        return [self.config.cross_attention_dim, self.config.audio_cross_attention_dim]

    def preprocess_text_embeds(self, text: Tensor, unprocessed: bool = False) -> Tensor:
        require_text(text, sum(self.text_widths()), "LTX-2.3")
        if not unprocessed:
            return text
        # The connectors fill the masked places with their learned registers.
        length = max(_CONNECTOR_TOKENS, text.shape[1])
        length += -length % self.video_connector.num_learnable_registers
        mask = F.pad(text.new_zeros(text.shape[:2]), (0, length - text.shape[1]), value=-10000)
        video, audio = F.pad(text, (0, 0, 0, length - text.shape[1])).split(self.text_widths(), dim=-1)
        return torch.cat([self.video_connector(video, mask)[0], self.audio_connector(audio, mask)[0]], dim=-1)

    def describe(self, name: str, text: Tensor, bias: Tensor | None, facts: dict[str, Tensor]) -> Stream:
        if name == "video":
            own, prompt, ropes = self.time_embed, self.prompt_adaln, (self.rope, self.cross_attn_rope)
            cross, gate = self.av_cross_attn_video_scale_shift, self.av_cross_attn_video_a2v_gate
        else:
            own, prompt, ropes = (
                self.audio_time_embed,
                self.audio_prompt_adaln,
                (self.audio_rope, self.cross_attn_audio_rope),
            )
            cross, gate = self.av_cross_attn_audio_scale_shift, self.av_cross_attn_audio_v2a_gate

        def embed(layer: Any, fact: str) -> tuple[Times, Times]:
            distinct, rows = facts[f"{name}_{fact}"].unique(return_inverse=True)
            values, embedding = layer(distinct, hidden_dtype=text.dtype)
            return Times(values.unflatten(1, (layer.num_mod_params, -1)), rows), Times(
                embedding[:, None].expand(-1, 2, -1), rows
            )

        places = facts[f"{name}_places"]
        rope, cross_rope = ropes[0](places), ropes[1](places[:, :1])
        times, final = embed(own, "times")
        others = embed(cross, "times")[0], embed(gate, "gate_time")[0], embed(prompt, "prompt_time")[0]
        return Stream(times, *others, final, text, bias, rope, cross_rope)

    def forward(
        self, video: Tensor, text: Tensor, text_bias: Tensor | None, audio: Tensor | None = None, **facts: Tensor
    ) -> tuple[Tensor, ...]:
        video_text, audio_text = text.split(self.text_widths(), dim=-1)
        v, a = self.describe("video", video_text, text_bias, facts), None
        video = self.proj_in(video)
        if audio is not None:
            audio, a = self.audio_proj_in(audio), self.describe("audio", audio_text, text_bias, facts)
        for block in self.transformer_blocks:
            video, audio = block(video, v, audio, a)
        video = self.proj_out(v.final.modulate(self.norm_out(video), self.scale_shift_table, 0, 1))
        if a is None:
            return (video,)
        return video, self.audio_proj_out(
            a.final.modulate(self.audio_norm_out(audio), self.audio_scale_shift_table, 0, 1)
        )
