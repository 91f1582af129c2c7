"""LTX-2.0 to 2.5: video with audio. The model itself is in `ltx2_model`."""

from collections.abc import Sequence
from typing import Any

import comfy_kitchen as kitchen
import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_ltx2 import LTX2Attention
from einops import rearrange
from torch import Tensor, nn

from ...weights.header import Header
from ...weights.keymap import under
from .attention import Rotations
from .common import keep_table, require_text
from .ltx2_model import LTX2, Block, GatedAttention, TextScaler
from .ltx_tokens import Placing, text_mask, video_tokens
from .record import AttentionStreams, Family, ModelInputs, Tokens, attention_heads, feed_forward
from .tokens import token_count

try:
    from diffusers.models.condition_embedders.condition_embedder_ltx2 import LTX2ConnectorTransformer1d
except ModuleNotFoundError:
    # Before diffusers 0.43.
    from diffusers.pipelines.ltx2.connectors import LTX2ConnectorTransformer1d

_AUDIO_TOKEN_SECONDS = 0.04
_ROPES = {"rope": "video", "cross_attn_rope": "video", "audio_rope": "audio", "cross_attn_audio_rope": "audio"}
_SITES = {
    "attn1": AttentionStreams(queries=("video",), keys=("video",)),
    "attn2": AttentionStreams(queries=("video",), keys=("text",)),
    "audio_attn1": AttentionStreams(queries=("audio",), keys=("audio",)),
    "audio_attn2": AttentionStreams(queries=("audio",), keys=("text",)),
    "audio_to_video_attn": AttentionStreams(queries=("video",), keys=("audio",)),
    "video_to_audio_attn": AttentionStreams(queries=("audio",), keys=("video",)),
}
_BLOCK = {
    **{f"{site}.{which}_norm": f"{site}.norm_{which}" for site in _SITES for which in "qk"},
    "scale_shift_table_a2v_ca_video": "video_a2v_cross_attn_scale_shift_table",
    "scale_shift_table_a2v_ca_audio": "audio_a2v_cross_attn_scale_shift_table",
}
_CONNECTOR = under("transformer_1d_blocks.*", "transformer_blocks.*", _BLOCK)
KEYS = {
    **under("transformer_blocks.*", "transformer_blocks.*", _BLOCK),
    **under("video_embeddings_connector", "video_connector", _CONNECTOR),
    **under("audio_embeddings_connector", "audio_connector", _CONNECTOR),
    "keyframes_abs_pos_embedding": "keyframe_mark",
    "patchify_proj": "proj_in",
    "audio_patchify_proj": "audio_proj_in",
    "adaln_single": "time_embed",
    "audio_adaln_single": "audio_time_embed",
    "prompt_adaln_single": "prompt_adaln",
    "audio_prompt_adaln_single": "audio_prompt_adaln",
    "av_ca_video_scale_shift_adaln_single": "av_cross_attn_video_scale_shift",
    "av_ca_audio_scale_shift_adaln_single": "av_cross_attn_audio_scale_shift",
    "av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
    "av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
}


def build(header: Header) -> LTX2:
    settings = header.settings()
    if settings.get("rope_type") != "split":
        raise header.unsupported(
            f"has rope_type = {settings.get('rope_type')} in its header, where every LTX-2 has split. "
            "Use the original file, or the stock loader."
        )
    modulates_text = settings.get("cross_attention_adaln", False)
    projects_late = not settings.get("caption_proj_before_connector", False)
    width, channels = header.shape("patchify_proj.weight")
    audio_width, audio_channels = header.shape("audio_patchify_proj.weight")
    heads, audio_heads = settings.get("num_attention_heads", 32), settings.get("audio_num_attention_heads", 32)
    seconds, height, breadth = settings.get("positional_embedding_max_pos", (20, 2048, 2048))
    gated = settings.get("apply_gated_attention", False)
    sizes = {
        "num_attention_heads": heads,
        "attention_head_dim": width // heads,
        "cross_attention_dim": width,
        "audio_num_attention_heads": audio_heads,
        "audio_attention_head_dim": audio_width // audio_heads,
        "audio_cross_attention_dim": audio_width,
        "rope_type": "split",
    }
    model = LTX2(
        **sizes,
        num_layers=0,
        in_channels=channels,
        out_channels=channels,
        audio_in_channels=audio_channels,
        audio_out_channels=audio_channels,
        vae_scale_factors=tuple(settings.get("vae_scale_factors", (8, 32, 32))),
        pos_embed_max_pos=seconds,
        base_height=height,
        base_width=breadth,
        audio_pos_embed_max_pos=settings.get("audio_positional_embedding_max_pos", (20,))[0],
        timestep_scale_multiplier=settings.get("timestep_scale_multiplier", 1000),
        cross_attn_timestep_scale_multiplier=settings.get("av_ca_timestep_scale_multiplier", 1),
        cross_attn_mod=modulates_text,
        audio_cross_attn_mod=modulates_text,
        caption_channels=settings.get("caption_channels", 3840),
        use_prompt_embeddings=projects_late,
        rope_double_precision=settings.get("frequencies_precision") == "float64",
    )
    model.placing, model.reads_middles = Placing.of(settings), settings.get("use_middle_indices_grid", False)
    model.text_widths = [model.config.caption_channels] * 2 if projects_late else [width, audio_width]
    projections = (("caption_projection", width), ("audio_caption_projection", audio_width))
    for name, size in () if projects_late else projections:
        is_there = f"{name}.linear_1.weight" in header.entries
        setattr(model, name, TextScaler(model.config.caption_channels, size) if is_there else None)
    keep_table(model, "keyframe_mark", header, "keyframes_abs_pos_embedding")
    model.cross_attn_rope.num_attention_heads = audio_heads
    options = {
        "video_gated_attn": gated,
        "audio_gated_attn": gated,
        "video_cross_attn_adaln": modulates_text,
        "audio_cross_attn_adaln": modulates_text,
        "ff_bias": settings.get("ff_bias", True),
        "audio_ff_bias": settings.get("audio_ff_bias", True),
    }
    model.transformer_blocks = nn.ModuleList(
        Block(dim=width, audio_dim=audio_width, **sizes, **options) for _ in range(header.count("transformer_blocks"))
    )
    for module in model.transformer_blocks.modules():
        if isinstance(module, LTX2Attention):
            module.set_processor(GatedAttention(kitchen.apply_rope_split_half1))
    for name in _ROPES:
        model.add_module(name, Rotations(model.get_submodule(name), lambda table: table.transpose(1, 2)))
    connector_heads = settings.get("connector_num_attention_heads", 30)
    audio_connector_heads = settings.get("audio_connector_num_attention_heads", connector_heads)
    for name, count in (("video", connector_heads), ("audio", audio_connector_heads)):
        source = f"{name}_embeddings_connector"
        if not any(each.startswith(f"{source}.") for each in header.entries):
            # Some GGUF files leave it to the text encoder.
            model.register_module(f"{name}_connector", None)
            continue
        registers, connector_width = header.shape(f"{source}.learnable_registers")
        connector = LTX2ConnectorTransformer1d(
            num_attention_heads=count,
            attention_head_dim=connector_width // count,
            num_layers=header.count(f"{source}.transformer_1d_blocks"),
            num_learnable_registers=registers,
            rope_type="split",
            gated_attention=settings.get("connector_apply_gated_attention", False),
        )
        model.add_module(f"{name}_connector", connector)
    for module in model.modules():
        if isinstance(module, LTX2Attention):
            module.norm_q.eps = module.norm_k.eps = 1e-5
    return model


def _by_frame(times: Tensor, each_frame: int) -> Tensor:
    """If the batch's first row has one time for each frame, ComfyUI takes that to be so in every row."""
    if times.shape[1] % each_frame:
        return times
    frames = times.unflatten(1, (-1, each_frame))
    return frames[..., :1].expand_as(frames).flatten(1) if (frames[0] == frames[0, :, :1]).all() else times


def pack(
    model: LTX2,
    x: Sequence[Tensor],
    timestep: Sequence[Tensor],
    context: Tensor | None,
    attention_mask: Tensor | None = None,
    ref_audio: Tensor | None = None,
    **guiding: Any,
) -> ModelInputs:
    """`x` and `timestep` are `[video, audio]`, and `x` may lack the audio. A timestep is per row or per token."""
    config, text = model.config, require_text(context, sum(model.text_widths), "LTX-2")
    times = [each.reshape(len(x[0]), -1) * config.timestep_scale_multiplier for each in timestep]
    inputs, to_video = video_tokens(model, x[0], _by_frame(times[0], x[0].shape[-2:].numel()), "LTX-2", **guiding)
    inputs |= {"text": Tokens(text, "text"), "text_bias": text_mask(attention_mask, text)}
    if "guide_places" in guiding:
        times[0] = times[0].expand(-1, x[0].shape[2:].numel())[:, guiding["kept"]]
    streams, heard = ["video"], 0
    if len(x) > 1 and x[1].numel():
        audio, coordinates = rearrange(x[1], "b c t bins -> b t (c bins)"), model.audio_rope.tables.prepare_audio_coords
        places = coordinates(1, audio.shape[1], audio.device)
        if ref_audio is not None:
            # The reference audio has no noise, and ends one token before the start.
            earlier = coordinates(1, heard := ref_audio.shape[1], audio.device)
            places = torch.cat([earlier - (earlier.max().double() + _AUDIO_TOKEN_SECONDS).float(), places], dim=2)
            times[1] = F.pad(times[1].expand(-1, audio.shape[1]), (heard, 0))
            audio = torch.cat([ref_audio.to(audio.dtype).expand(len(audio), -1, -1), audio], dim=1)
        streams.append("audio")
        inputs |= {"audio": Tokens(audio, "audio"), "audio_places": Tokens(places, "audio", dim=2)}
        inputs["audio_times"] = Tokens(times[1], "audio")
    gate_scale = config.cross_attn_timestep_scale_multiplier / config.timestep_scale_multiplier
    for index, name in enumerate(streams):
        inputs[f"{name}_prompt_time"] = times[index].amax(dim=1, keepdim=True)
        # Each stream's gate follows the noisiest token of the other, over the whole batch.
        inputs[f"{name}_gate_time"] = times[1 - index].max().view(1, 1) * gate_scale

    def unpack(video_out: Tensor, audio_out: Tensor | None = None) -> Tensor | list[Tensor]:
        if audio_out is None:
            return to_video(video_out)
        return [to_video(video_out), rearrange(audio_out[:, heard:], "b t (c bins) -> b c t bins", c=x[1].shape[1])]

    return ModelInputs(inputs, tuple(streams), unpack)


FAMILY = Family(
    name="LTX-2",
    variants="2.0, 2.3 and 2.5, with audio or without",
    reads="Start images, guides with strengths and masks, reference audio, masks",
    nodes=("SkipLayerGuidanceDiT", "LTXVReferenceAudio"),
    files=r"^ltx-2",
    markers=("adaln_single.linear.weight", "audio_adaln_single.linear.weight"),
    build=build,
    keys=KEYS,
    pack=pack,
    # The audio is a few hundred tokens: computing it on every worker is cheaper than exchanging it.
    split=("video",),
    stacks={
        "transformer_blocks": (
            *(attention_heads(name, by_head=(4, 5)) for name in _SITES),
            feed_forward("ff", "video"),
            feed_forward("audio_ff", "audio"),
        )
    },
    carried={"video": ("video",), "audio": ("audio",)},
    lengths=lambda model, width, height, frames: {
        "video": (frames + 7) // 8 * token_count(width, height, 32),
        "audio": frames,
        "text": 1024,
    },
    attention={f"transformer_blocks.*.{name}": site for name, site in _SITES.items()},
    run_cache=_ROPES | {"*caption_projection.linear_?": "text"},
    least_kitchen="0.2.23",
    on_host=("timestep", "kept"),
    comfy_stacks={"double_block": "transformer_blocks"},
    entry_points=("preprocess_text_embeds",),
)
