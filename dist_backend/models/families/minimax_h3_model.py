"""MiniMax H3's layers. diffusers has them only in releases that cannot be installed beside transformers 4."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import comfy_kitchen as kitchen
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import TimestepEmbedding, Timesteps
from torch import Tensor, nn

from ...weights.header import Header
from .attention import Rotations, attention, by_head, from_hidden_state, ready
from .common import GateFirst, distinct, keep_table, require_text

STREAMS = ("text", "audio", "video")
# Each time has one row of modulation for each of these tags.
TAGS = {"video": 0, "text": 1, "audio": 2}


def _norm(header: Header, width: int, setting: str) -> nn.RMSNorm:
    return nn.RMSNorm(width, header.settings().get(setting, 1e-5))


class SelfAttention(nn.Module):
    def __init__(self, header: Header, width: int) -> None:
        super().__init__()
        head = header.shape("blocks.0.attn.q_norm.weight")[0]
        inner = header.shape("blocks.0.attn.qkv_proj.weight")[0] // 3
        self.heads = inner // head
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, inner, bias=False) for _ in range(3))
        self.norm_q, self.norm_k = (_norm(header, head, "qk_norm_eps") for _ in range(2))
        self.to_out = nn.Sequential(nn.Linear(inner, width, bias=False))

    def forward(self, hidden: Tensor, rope: Tensor | None = None) -> Tensor:
        if (out := from_hidden_state(self, self._project, [hidden], rope)) is None:
            v = ready(self, "v", by_head(self, self.to_v(hidden)))
            out = attention(*self._turned(by_head(self, self.to_q(hidden)), by_head(self, self.to_k(hidden)), rope), v)
        return self.to_out(out)

    def _project(self, part: str, tokens: Sequence[Tensor], rope: Tensor | None) -> Tensor:
        heads = by_head(self, getattr(self, f"to_{part}")(*tokens))
        # The kernel for one tensor cannot leave a head's last columns unrotated.
        return heads if part == "v" else self._turned(heads, heads, rope)[part == "k"]

    def _turned(self, q: Tensor, k: Tensor, rope: Tensor | None) -> tuple[Tensor, Tensor]:
        if rope is None:
            return self.norm_q(q), self.norm_k(k)
        # The fused kernel that ComfyUI uses.
        gains = self.norm_q.weight, self.norm_k.weight
        return kitchen.rms_rope_split_half(q, k, rope, *gains, self.norm_q.eps, 2 * rope.shape[-3])


class RefinerBlock(nn.Module):
    def __init__(self, header: Header, width: int) -> None:
        super().__init__()
        hidden = header.shape("blocks.0.mlp.fc2.weight")[1]
        self.norm1, self.norm2 = (_norm(header, width, "norm_eps") for _ in range(2))
        self.attn = SelfAttention(header, width)
        gated = GateFirst(nn.Linear(width, 2 * hidden, bias=False))
        self.ff = nn.Sequential(gated, nn.Linear(hidden, width, bias=False))

    def forward(self, hidden: Tensor, *unused: Any) -> Tensor:
        hidden = hidden + self.attn(self.norm1(hidden))
        return hidden + self.ff(self.norm2(hidden))


class Block(RefinerBlock):
    """A refiner's layers, modulated. `rows` says which time and tag each token has."""

    def __init__(self, header: Header, width: int, time_width: int) -> None:
        super().__init__(header, width)
        self.adaln_proj = nn.ModuleDict({"linear": nn.Linear(time_width, 6 * len(TAGS) * width)})

    def forward(self, hidden_states: Tensor, time: Tensor, rows: Tensor, rope: Tensor) -> Tensor:  # type: ignore[override]
        hidden = hidden_states
        table = self.adaln_proj["linear"](time).to(hidden.dtype).view(time.shape[0] * len(TAGS), 2, 3, -1)
        for at, (norm, layer, others) in enumerate(((self.norm1, self.attn, (rope,)), (self.norm2, self.ff, ()))):
            shift, scale, gate = table[:, at].unbind(1)
            modulated = torch.addcmul(shift.index_select(0, rows), norm(hidden), (1 + scale).index_select(0, rows))
            hidden = torch.addcmul(hidden, layer(modulated, *others), gate.index_select(0, rows))
        return hidden


class Angles(nn.Module):
    """From `[tokens, 3]` positions to the cosines and sines of each axis at each of the file's frequencies."""

    inv_freq: Tensor

    def __init__(self, header: Header) -> None:
        super().__init__()
        self.register_buffer("inv_freq", torch.empty(header.shape("rope.inv_freq")))

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = (positions.float()[..., None] * self.inv_freq).flatten(1)
        return angles.cos(), angles.sin()


class MiniMaxH3(nn.Module):
    # A pruned file has this table of times in place of the layers that embed them.
    adaln_t_table: Tensor | None

    def __init__(self, header: Header) -> None:
        super().__init__()
        width, patch = header.shape("video_patch_proj.weight")
        audio = header.shape("audio_patch_proj.weight")[1]
        time_width = header.shape("blocks.0.adaln_proj.linear.weight")[1]
        self.width, self.channels, self._text_width = width, patch // 4, header.shape("condition_proj.weight")[1]
        self.proj_in, self.proj_out = nn.Linear(patch, width), nn.Linear(width, patch)
        self.audio_proj_in, self.audio_proj_out = nn.Linear(audio, width), nn.Linear(width, audio)
        self.context_embedder = nn.Linear(self._text_width, width)
        refiners = nn.Sequential(*(RefinerBlock(header, width) for _ in range(header.count("token_refiner.blocks"))))
        final_norm = _norm(header, width, "final_norm_eps")
        self.token_refiner = nn.Sequential(OrderedDict(refiner_blocks=refiners, final_norm=final_norm))
        self.transformer_blocks = nn.ModuleList(Block(header, width, time_width) for _ in range(header.count("blocks")))
        out_norm = _norm(header, width, "final_norm_eps")
        self.norm_out = nn.ModuleDict({"norm": out_norm, "linear": nn.Linear(time_width, 2 * width)})
        self.rope = Rotations(Angles(header), lambda table: table[None, :, None])
        keep_table(self, "adaln_t_table", header, "adaln_t_table")
        if self.adaln_t_table is None:
            hidden, waves = header.shape("time_embedder.proj_in.weight")
            self.time_proj = Timesteps(waves, flip_sin_to_cos=True, downscale_freq_shift=0)
            self.time_embedder = TimestepEmbedding(waves, hidden, out_dim=time_width)

    def preprocess_text_embeds(self, text: Tensor) -> Tensor:
        if text.shape[-1] == self.width:
            return text
        return self.token_refiner(self.context_embedder(require_text(text, self._text_width, "MiniMax H3")[:1]))

    def embed_times(self, times: Tensor, dtype: torch.dtype) -> Tensor:
        if self.adaln_t_table is None:
            return F.silu(self.time_embedder(self.time_proj(times)).to(dtype))
        place = times.clamp(0, 1) * (len(self.adaln_t_table) - 1)
        row = place.long().clamp(max=len(self.adaln_t_table) - 2)
        return torch.lerp(self.adaln_t_table[row], self.adaln_t_table[row + 1], (place - row)[:, None])

    def forward(self, text: Tensor, audio: Tensor, video: Tensor, **facts: Tensor) -> tuple[Tensor, Tensor]:
        """`facts` has each stream's positions, times and tags. The times are on the CPU."""
        positions, times, tags = (
            torch.cat([facts[f"{stream}_{name}"][0] for stream in STREAMS]) for name in ("positions", "times", "tags")
        )
        times, time_rows = distinct(times, text.device)
        time, rows = self.embed_times(times, text.dtype), time_rows * len(TAGS) + tags
        rope = self.rope(positions).to(text.dtype)
        hidden = torch.cat([text, self.audio_proj_in(audio).to(text.dtype), self.proj_in(video).to(text.dtype)], dim=1)
        for block in self.transformer_blocks:
            hidden = block(hidden, time, rows, rope)
        shift, scale = self.norm_out["linear"](time).chunk(2, dim=-1)
        hidden = torch.addcmul(shift[time_rows], self.norm_out["norm"](hidden), (1 + scale)[time_rows]).float()
        _, audio, video = hidden.split([text.shape[1], audio.shape[1], video.shape[1]], dim=1)
        return self.proj_out(video), self.audio_proj_out(audio)
