"""LTX-2.3: video with audio, from text or from an image. The model itself is in `ltx2_model`."""

from collections.abc import Sequence

import torch
from diffusers.models.condition_embedders.condition_embedder_ltx2 import LTX2ConnectorTransformer1d
from diffusers.models.transformers.transformer_ltx2 import LTX2Attention
from einops import rearrange
from torch import Tensor, nn

from ..errors import InputError
from ..weights.header import Header
from ..weights.keymap import under
from .common import Rotations, patch_count, require_latent, require_text
from .ltx2_model import LTX2, Block, GatedAttention
from .record import Attention, Family, Packed, Tokens, attention_heads, feed_forward

_ROPES = {"rope": "video", "cross_attn_rope": "video", "audio_rope": "audio", "cross_attn_audio_rope": "audio"}
_SITES = {
    "attn1": Attention(queries=("video",), keys=("video",)),
    "attn2": Attention(queries=("video",), keys=("text",)),
    "audio_attn1": Attention(queries=("audio",), keys=("audio",)),
    "audio_attn2": Attention(queries=("audio",), keys=("text",)),
    "audio_to_video_attn": Attention(queries=("video",), keys=("audio",)),
    "video_to_audio_attn": Attention(queries=("audio",), keys=("video",)),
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
# Settings that change the computation and leave no trace in the weights' shapes, as LTX-2.3 has them.
_VERSION = {
    "cross_attention_adaln": True,
    "caption_proj_before_connector": True,
    "rope_type": "split",
    "frequencies_precision": "float64",
    "use_middle_indices_grid": True,
    "causal_temporal_positioning": True,
}


def build(header: Header) -> LTX2:
    settings = header.settings()
    for name, value in _VERSION.items():
        if settings.get(name) != value:
            raise header.error(
                f"has {name} = {settings.get(name)} in its header, where LTX-2.3 has {value}. "
                "Other versions of LTX are not supported yet: use the stock loader."
            )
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
        cross_attn_mod=True,
        audio_cross_attn_mod=True,
        use_prompt_embeddings=False,
    )
    model.cross_attn_rope.num_attention_heads = audio_heads
    options = {
        "video_gated_attn": gated,
        "audio_gated_attn": gated,
        "video_cross_attn_adaln": True,
        "audio_cross_attn_adaln": True,
    }
    model.transformer_blocks = nn.ModuleList(
        Block(dim=width, audio_dim=audio_width, **sizes, **options) for _ in range(header.count("transformer_blocks"))
    )
    for module in model.transformer_blocks.modules():
        if isinstance(module, LTX2Attention):
            module.set_processor(GatedAttention())
    for name in _ROPES:
        model.add_module(name, Rotations(model.get_submodule(name), lambda table: table.transpose(1, 2)))
    connector_heads = settings.get("connector_num_attention_heads", 30)
    for name, count in (
        ("video", connector_heads),
        ("audio", settings.get("audio_connector_num_attention_heads", connector_heads)),
    ):
        source = f"{name}_embeddings_connector"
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


def pack(
    model: LTX2,
    x: Sequence[Tensor],
    timestep: Sequence[Tensor],
    context: Tensor | None,
    frame_rate: float = 25,
    attention_mask: Tensor | None = None,
) -> Packed:
    """`x` and `timestep` are `[video, audio]`, and `x` may lack the audio. A timestep is per row or per token."""
    video, config = x[0], model.config
    require_latent(video, 5, config.in_channels, "LTX-2.3")
    text = require_text(context, sum(model.text_widths()), "LTX-2.3")
    bias = None
    if attention_mask is not None:
        if attention_mask.is_floating_point() or attention_mask.shape != text.shape[:2]:
            raise InputError("Parallel DiT takes LTX's attention_mask only as one 0 or 1 for each text token.")
        bias = (attention_mask[:, None].to(text.dtype) - 1) * torch.finfo(text.dtype).max
    frames, height, width = video.shape[2:]
    places = model.rope.tables.prepare_video_coords(1, frames, height, width, video.device, fps=1)
    # Not a division: rope multiplies the last bit of a position by 15,000.
    places[:, 0] *= 1 / frame_rate
    streams = {"video": (rearrange(video, "b c f h w -> b (f h w) c"), places)}
    if len(x) > 1 and x[1].numel():
        places = model.audio_rope.tables.prepare_audio_coords(1, x[1].shape[2], video.device)
        streams["audio"] = (rearrange(x[1], "b c t bins -> b t (c bins)"), places)
    times = [each.reshape(len(video), -1) * config.timestep_scale_multiplier for each in timestep]
    gate_scale = config.cross_attn_timestep_scale_multiplier / config.timestep_scale_multiplier
    inputs: dict[str, object] = {"text": Tokens(text, "text"), "text_bias": bias}
    for index, (name, (tokens, places)) in enumerate(streams.items()):
        inputs[name] = Tokens(tokens, name)
        inputs[f"{name}_places"] = Tokens(places, name, dim=2)
        inputs[f"{name}_times"] = Tokens(times[index], name)
        inputs[f"{name}_prompt_time"] = times[index].amax(dim=1, keepdim=True)
        # Each stream's gate follows the noisiest token of the other, over the whole batch.
        inputs[f"{name}_gate_time"] = times[1 - index].max().view(1, 1) * gate_scale

    def unpack(video_out: Tensor, audio_out: Tensor | None = None) -> Tensor | list[Tensor]:
        video_out = rearrange(video_out, "b (f h w) c -> b c f h w", f=frames, h=height)
        if audio_out is None:
            return video_out
        return [video_out, rearrange(audio_out, "b t (c bins) -> b c t bins", c=x[1].shape[1])]

    return Packed(inputs, tuple(streams), unpack)


FAMILY = Family(
    name="LTX-2.3",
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
        "video": (frames + 7) // 8 * patch_count(width, height, 32),
        "audio": frames,
        "text": 1024,
    },
    attention={f"transformer_blocks.*.{name}": site for name, site in _SITES.items()},
    once=_ROPES,
    entry_points=("preprocess_text_embeds",),
)
