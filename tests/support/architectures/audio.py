"""Audio models."""

import torch

from ..models import seeded
from .record import Architecture, token_ids

STABLE_AUDIO = {"audio_model": "dit1.0", "embed_dim": 384, "num_heads": 6, "depth": 2, "project_cond_tokens": True}
STABLE_AUDIO_3 = STABLE_AUDIO | {
    "io_channels": 256,
    "global_cond_dim": 768,
    "global_cond_shared_embed": True,
    "global_cond_type": "adaLN",
    "timestep_features_type": "expo",
    "attn_kwargs": {"qk_norm": "rms", "differential": True},
    "norm_type": "rms_norm",
    "num_memory_tokens": 6,
    "local_add_cond_dim": 257,
}
# Its encoder of lyrics has no settings, and is most of the file.
ACE = {"audio_model": "ace", "num_layers": 2, "num_attention_heads": 6, "attention_head_dim": 16}
ACE |= {"text_embedding_dim": 64, "lyric_encoder_vocab_size": 100, "max_position": 512}
ACE_15 = {
    "audio_model": "ace1.5",
    "hidden_size": 96,
    "text_hidden_dim": 64,
    "num_dit_layers": 2,
    "num_lyric_layers": 2,
    "num_timbre_layers": 2,
    "num_heads": 6,
    "num_kv_heads": 3,
    "head_dim": 16,
    "intermediate_size": 192,
    "sliding_window": 32,
    "fsq_dim": 96,
    "encoder_hidden_size": 96,
    "encoder_intermediate_size": 192,
    "encoder_num_heads": 6,
}


def seconds_embedder(name, is_learned=True):
    """Stable Audio's files hold these beside the transformer."""
    shapes = {"1.weight": [768, 256 + is_learned], "1.bias": [768]} | ({"0.weights": [128]} if is_learned else {})
    return {f"conditioner.conditioners.{name}.embedder.embedding.{key}": shape for key, shape in shapes.items()}


AUDIO = {
    # With the token that it puts first, there are 107.
    "StableAudio": Architecture(
        "audio",
        STABLE_AUDIO,
        (1, 64, 106),
        text=(7, 768),
        extra_weights=seconds_embedder("seconds_start") | seconds_embedder("seconds_total"),
    ),
    "StableAudio3": Architecture(
        "audio",
        STABLE_AUDIO_3,
        (1, 256, 107),
        text=(7, 768),
        extra_weights=seconds_embedder("seconds_total", is_learned=False),
    ),
    "ACEStep": Architecture("audio", ACE, (1, 8, 16, 107), {"conditioning_lyrics": token_ids("lyrics", 5)}),
    "ACEStep15": Architecture("audio", ACE_15, (1, 64, 214), {"conditioning_lyrics": seeded("lyrics", 1, 5, 64)}),
    # The class has no settings at all: it keeps its full width and its 32 heads. One token is put first.
    "MiniMaxMusic3": Architecture(
        "audio",
        {"audio_model": "minimax_music3"},
        (1, 128, 106),
        {"conditioning_scale": torch.ones(1, 1, 1)},
        text=(31, 8 * 4096),
        blocks_kept={"diffusion_transformer.transformer.layers": 2},
    ),
}
