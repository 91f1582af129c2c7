"""MiniMax H3: text, audio and video in one sequence, from pruned or full files."""

from collections.abc import Sequence
from typing import Any

import comfy_kitchen as kitchen
import torch
import torch.nn.functional as F
from diffusers import MiniMaxH3Transformer3DModel
from einops import rearrange
from torch import Tensor, nn

from ..errors import InputError
from ..weights.header import Header
from ..weights.keymap import KeyMap, under
from .attention import Rotations, attention, by_head, ready
from .common import GateFirst, require_latent, require_text
from .patches import from_patches, patch_count, to_patches
from .record import Attention, Family, Inner, Packed, Tokens, attention_heads, feed_forward

_BLOCK: KeyMap = {
    "attn.qkv_proj": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "attn.q_norm": "attn.norm_q",
    "attn.k_norm": "attn.norm_k",
    "attn.out_proj": "attn.to_out.0",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
}
KEYS = {
    **under("blocks.*", "transformer_blocks.*", _BLOCK),
    **under("token_refiner.blocks.*", "token_refiner.refiner_blocks.*", _BLOCK),
    **under("time_embedder", "time_embedder", {"proj_in": "linear_1", "proj_out": "linear_2"}),
    "rope": "rope.tables",
    "video_patch_proj": "proj_in",
    "audio_patch_proj": "audio_proj_in",
    "condition_proj": "context_embedder",
    "final_layer.norm": "norm_out.norm",
    "final_layer.adaln_proj.linear": "norm_out.linear",
    "final_layer.video_out": "proj_out",
    "final_layer.audio_out": "audio_proj_out",
}
STREAMS = ("text", "audio", "video")
# Each time has one row of modulation for each of these tags.
_TAGS = {"video": 0, "text": 1, "audio": 2}
# The stream of each kind of segment in ComfyUI's layout, other than the three named after theirs.
_CONDITIONS = {"cond": "video", "ref_img": "video", "cond_audio": "audio", "ref_audio": "audio"}
# The time of a token that is given and not generated. Time runs from 0 (noise) to 1.
_CLEAN = {"video": 0.999, "audio": 1.0}


class Modulation(nn.Module):
    """diffusers' layer without its SiLU, which pruned files have folded into their table."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, time_and_dtype: tuple[Tensor, torch.dtype]) -> tuple[Tensor, ...]:
        time, dtype = time_and_dtype
        return self.linear(time).to(dtype).view(len(time) * len(_TAGS), -1).chunk(6, dim=-1)


class SelfAttention:
    """With the fused norm and rope kernel that ComfyUI uses."""

    def __call__(self, attn: Any, hidden: Tensor, rope: Tensor, mask: None) -> Tensor:
        v = ready(attn, "v", by_head(attn, attn.to_v(hidden)))
        q, k = by_head(attn, attn.to_q(hidden)), by_head(attn, attn.to_k(hidden))
        gains = attn.norm_q.weight, attn.norm_k.weight
        q, k = kitchen.rms_rope_split_half(q, k, rope, *gains, attn.norm_q.eps, 2 * rope.shape[-3])
        return attn.to_out[0](attention(q, k, v))


class MiniMaxH3(MiniMaxH3Transformer3DModel):
    """Has its own forward: diffusers' refines the text again at every step, and cannot use a pruned file's table."""

    def preprocess_text_embeds(self, text: Tensor) -> Tensor:
        if text.shape[-1] == self.config.hidden_size:
            return text
        return self.token_refiner(self.context_embedder(require_text(text, self.config.text_dim, "MiniMax H3")[:1]))

    def embed_times(self, times: Tensor, dtype: torch.dtype) -> Tensor:
        if self.adaln_t_table is None:
            return F.silu(self.time_embedder(self.time_proj(times)).to(dtype))
        place = times.clamp(0, 1) * (len(self.adaln_t_table) - 1)
        row = place.long().clamp(max=len(self.adaln_t_table) - 2)
        return torch.lerp(self.adaln_t_table[row], self.adaln_t_table[row + 1], (place - row)[:, None])

    def forward(self, text: Tensor, audio: Tensor, video: Tensor, **facts: Tensor) -> tuple[Tensor, Tensor]:
        positions, times, tags = (
            torch.cat([facts[f"{stream}_{fact}"][0] for stream in STREAMS]) for fact in ("positions", "times", "tags")
        )
        times, time_rows = times.unique(return_inverse=True)
        time, rows = self.embed_times(times, text.dtype), time_rows * len(_TAGS) + tags
        rope = self.rope(positions).to(text.dtype)
        hidden = torch.cat([text, self.audio_proj_in(audio).to(text.dtype), self.proj_in(video).to(text.dtype)], dim=1)
        for block in self.transformer_blocks:
            hidden = block(hidden, (time, text.dtype), rows, rope)
        shift, scale = self.norm_out.linear(time).chunk(2, dim=-1)
        hidden = torch.addcmul(shift[time_rows], self.norm_out.norm(hidden), (1 + scale)[time_rows]).float()
        _, audio, video = hidden.split([text.shape[1], audio.shape[1], video.shape[1]], dim=1)
        return self.proj_out(video), self.audio_proj_out(audio)


def build(header: Header) -> MiniMaxH3:
    settings = header.settings()
    table = header.entries.get("adaln_t_table")
    head = header.shape("blocks.0.attn.q_norm.weight")[0]
    width, channels = header.shape("video_patch_proj.weight")
    time_width, frequencies = (1, 2) if table else header.shape("time_embedder.proj_in.weight")
    model = MiniMaxH3(
        num_attention_heads=header.shape("blocks.0.attn.qkv_proj.weight")[0] // (3 * head),
        attention_head_dim=head,
        hidden_size=width,
        num_layers=header.count("blocks"),
        num_refiner_layers=header.count("token_refiner.blocks"),
        ffn_dim=header.shape("blocks.0.mlp.fc2.weight")[1],
        in_channels=channels // 4,
        audio_in_channels=header.shape("audio_patch_proj.weight")[1],
        text_dim=header.shape("condition_proj.weight")[1],
        freq_dim=frequencies,
        time_embed_hidden_dim=time_width,
        time_embed_dim=header.shape("blocks.0.adaln_proj.linear.weight")[1],
        rope_freq_dim=header.shape("rope.inv_freq")[0],
        **{name: settings[name] for name in ("norm_eps", "qk_norm_eps", "final_norm_eps") if name in settings},
    )
    model.rope.register_buffer("inv_freq", model.rope.inv_freq, persistent=True)
    model.rope = Rotations(model.rope, lambda table: table.chunk(2, dim=-1)[0][None, :, None])
    model.register_buffer("adaln_t_table", table and torch.zeros(table.shape))
    if table:
        model.time_embedder = None
    for block in model.transformer_blocks:
        block.adaln_proj = Modulation(block.adaln_proj.linear)
        block.attn.set_processor(SelfAttention())
    for block in (*model.transformer_blocks, *model.token_refiner.refiner_blocks):
        block.ff.net[0] = GateFirst(block.ff.net[0].proj)
    return model


def keep_fp32(model: MiniMaxH3) -> tuple[str, ...]:
    pruned = () if model.adaln_t_table is None else ("adaln_t_table", "*.adaln_proj.*", "norm_out.linear.*")
    return ("proj_*", "audio_proj_*", "time_embedder.*", "rope.*", *pruned)


def pack(
    model: MiniMaxH3,
    video: Tensor,
    audio: Tensor,
    timestep: Tensor,
    context: Tensor | None,
    shifts: Sequence[float],
    positions: Tensor,
    segments: Sequence[tuple[int, int, str]],
    given: dict[str, Tensor],
    given_times: dict[str, float],
    text_tags: Tensor | None = None,
    denoise_mask: Tensor | None = None,
    audio_denoise_mask: Tensor | None = None,
) -> Packed:
    """`positions` and `segments` are ComfyUI's layout. `given` has each stream's keyframe and reference tokens."""
    require_latent(video, 5, model.config.in_channels, "MiniMax H3")
    if len(video) != 1:
        raise InputError("MiniMax H3 takes a batch of 1. Use the variations of ParallelDiTSampler for several results.")
    sigma = (timestep.flatten()[0] / 1000).clamp(min=1e-6)
    # The audio follows the same schedule with another shift.
    unshifted = sigma / (shifts[0] + sigma * (1 - shifts[0]))
    sigmas = {"text": sigma, "video": sigma, "audio": shifts[1] * unshifted / (1 + (shifts[1] - 1) * unshifted)}
    masks = {"audio": None if audio_denoise_mask is None else audio_denoise_mask[0, 0].flatten(), "video": None}
    if denoise_mask is not None:
        masks["video"] = F.max_pool2d(denoise_mask[0, 0].float(), 2, ceil_mode=True).flatten()
    made = {
        "text": require_text(context, model.config.hidden_size, "MiniMax H3"),
        "audio": rearrange(audio.float(), "1 c stereo t -> 1 (stereo t) c"),
        "video": to_patches(video.float()),
    }
    inputs = {}
    for stream, tokens in made.items():
        time = 1 - sigmas[stream]
        times = time.expand(tokens.shape[1])
        if (mask := masks.get(stream)) is not None:
            times = torch.minimum(1 - mask.float() * sigmas[stream], time.clamp(min=_CLEAN[stream]))
        if stream in given:
            tokens = torch.cat([given[stream][None], tokens], dim=1)
            times = torch.cat(
                [time.clamp(min=given_times.get(stream, _CLEAN[stream])).expand(len(given[stream])), times]
            )
        places = torch.cat(
            [positions[start:stop] for start, stop, kind in segments if _CONDITIONS.get(kind, kind) == stream]
        )
        tags = text_tags if stream == "text" and text_tags is not None else torch.full_like(times, _TAGS[stream])
        inputs[stream] = Tokens(tokens, stream)
        for name, fact in (("positions", places), ("times", times), ("tags", tags.flatten().long())):
            inputs[f"{stream}_{name}"] = Tokens(fact[None], stream)

    def unpack(video_out: Tensor, audio_out: Tensor) -> list[Tensor]:
        video_out = from_patches(video_out[:, -made["video"].shape[1] :], video.shape)
        audio_out = rearrange(audio_out[:, -made["audio"].shape[1] :], "1 (stereo t) c -> 1 c stereo t", stereo=2)
        return [-video_out.to(video.dtype), -audio_out.to(audio.dtype)]

    return Packed(inputs, ("video", "audio"), unpack)


def lengths(model: MiniMaxH3, width: int, height: int, frames: int) -> dict[str, int]:
    # 17 frames make 5 latent ones. A second is 24 frames, and 40 tokens of each audio channel.
    video = (2 + 5 * ((frames + 11) // 17)) * patch_count(width, height, 32)
    return {"text": 256, "audio": 2 * frames * 40 // 24, "video": video}


FAMILY = Family(
    name="MiniMax H3",
    variants="Pruned and full files, with audio",
    reads="Keyframes, references, video and audio masks",
    nodes=("SkipLayerGuidanceDiT",),
    files=r"^minimax_h3",
    markers=("video_patch_proj.weight", "audio_patch_proj.weight"),
    build=build,
    keys=KEYS,
    pack=pack,
    split=STREAMS,
    stacks={
        "transformer_blocks": (
            attention_heads("attn"),
            feed_forward("ff", *STREAMS, gated=True),
            Inner(("adaln_proj.linear",)),
        )
    },
    carried={"hidden_states": STREAMS},
    lengths=lengths,
    attention={"transformer_blocks.*.attn": Attention(queries=STREAMS, keys=STREAMS)},
    once={"rope": "video"},
    steered={"double_block": "transformer_blocks"},
    entry_points=("preprocess_text_embeds",),
    keep_fp32=keep_fp32,
)
