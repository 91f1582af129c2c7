"""MiniMax H3: text, audio and video in one sequence, from pruned or full files. `minimax_h3_model` has its layers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ...errors import InputError
from ...weights.keymap import KeyMap, under
from .common import require_latent, require_text
from .minimax_h3_model import STREAMS, TAGS, MiniMaxH3
from .record import AttentionStreams, Family, ModelInputs, ParallelLayers, Tokens, attention_heads
from .tokens import patchify, token_count, unpatchify

_BLOCK: KeyMap = {
    "attn.qkv_proj": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "attn.q_norm": "attn.norm_q",
    "attn.k_norm": "attn.norm_k",
    "attn.out_proj": "attn.to_out.0",
    "mlp.fc1": "ff.0.proj",
    "mlp.fc2": "ff.1",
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
# The stream of each kind of segment in ComfyUI's layout. The kinds "text", "audio" and "video" name their own.
_CONDITIONS = {"cond": "video", "ref_img": "video", "cond_audio": "audio", "ref_audio": "audio"}
# The time of a token that is given and not generated. Time runs from 0 (noise) to 1.
_CLEAN = {"video": 0.999, "audio": 1.0}
# ComfyUI ignores a mask that has no value below this.
_NEARLY_ONE = 1 - 1e-3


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
) -> ModelInputs:
    """`positions` and `segments` are ComfyUI's layout. `given` has each stream's keyframe and reference tokens."""
    require_latent(video, 5, model.channels, "MiniMax H3")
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
        "text": require_text(context, model.width, "MiniMax H3"),
        "audio": rearrange(audio.float(), "1 c stereo t -> 1 (stereo t) c"),
        "video": patchify(video.float()),
    }
    inputs = {}
    for stream, tokens in made.items():
        time = 1 - sigmas[stream]
        times = time.expand(tokens.shape[1])
        if (mask := masks.get(stream)) is not None and not (mask.float() >= _NEARLY_ONE).all():
            times = torch.minimum(1 - mask.float() * sigmas[stream], time.clamp(min=_CLEAN[stream]))
        if stream in given:
            tokens = torch.cat([given[stream][None], tokens], dim=1)
            given_time = time.clamp(min=given_times.get(stream, _CLEAN[stream]))
            times = torch.cat([given_time.expand(len(given[stream])), times])
        pieces = [positions[start:stop] for start, stop, kind in segments if _CONDITIONS.get(kind, kind) == stream]
        places = torch.cat(pieces)
        tags = text_tags
        if stream != "text" or tags is None:
            tags = torch.full((len(times),), TAGS[stream], device=tokens.device)
        inputs[stream] = Tokens(tokens, stream)
        for name, fact in (("positions", places), ("times", times), ("tags", tags.flatten().long())):
            inputs[f"{stream}_{name}"] = Tokens(fact[None], stream)

    def unpack(video_out: Tensor, audio_out: Tensor) -> list[Tensor]:
        video_out = unpatchify(video_out[:, -made["video"].shape[1] :], video.shape)
        audio_out = rearrange(audio_out[:, -made["audio"].shape[1] :], "1 (stereo t) c -> 1 c stereo t", stereo=2)
        return [-video_out.to(video.dtype), -audio_out.to(audio.dtype)]

    return ModelInputs(inputs, ("video", "audio"), unpack)


def lengths(model: MiniMaxH3, width: int, height: int, frames: int) -> dict[str, int]:
    # 17 frames make 5 latent ones. A second is 24 frames, and 40 tokens of each audio channel.
    video = (2 + 5 * ((frames + 11) // 17)) * token_count(width, height, 32)
    return {"text": 256, "audio": 2 * frames * 40 // 24, "video": video}


FAMILY = Family(
    name="MiniMax H3",
    variants="Pruned and full files, with audio",
    reads="Keyframes, references, video and audio masks",
    nodes=("SkipLayerGuidanceDiT",),
    files=r"^minimax_h3",
    markers=("video_patch_proj.weight", "audio_patch_proj.weight"),
    build=MiniMaxH3,
    keys=KEYS,
    pack=pack,
    split=STREAMS,
    stacks={
        "transformer_blocks": (
            attention_heads("attn"),
            ParallelLayers(("ff.0.proj",), ("ff.1",), STREAMS, gated=True),
            ParallelLayers(("adaln_proj.linear",)),
        )
    },
    carried={"hidden_states": STREAMS},
    lengths=lengths,
    attention={"transformer_blocks.*.attn": AttentionStreams(queries=STREAMS, keys=STREAMS)},
    run_cache={"rope": "video"},
    least_kitchen="0.2.26",
    on_host=("timestep", "denoise_mask", "audio_denoise_mask"),
    comfy_stacks={"double_block": "transformer_blocks"},
    entry_points=("preprocess_text_embeds",),
    keep_fp32=keep_fp32,
)
