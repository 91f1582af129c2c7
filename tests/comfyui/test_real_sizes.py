"""Every weight of each full-size model has its place, by the shapes of ComfyUI's own classes."""

import json

import pytest

from comfyui_parallel_dit.dist_backend.worker.assembly import outline
from support.models import FLUX, LTX_23, WAN, header_of, metadata
from support.workflow import skip_unless_host_has

pytestmark = pytest.mark.comfyui

WAN_14B = WAN | {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40}
WAN_5B = WAN | {"dim": 3072, "ffn_dim": 14336, "num_heads": 24, "num_layers": 30, "in_dim": 48, "out_dim": 48}
FLUX_DEV = {"hidden_size": 3072, "num_heads": 24, "depth": 19, "depth_single_blocks": 38, "context_in_dim": 4096}
# ComfyUI's config, and the heads that it has.
REAL = {
    "wan_14b": (WAN_14B, 40),
    "wan_14b_i2v": (WAN_14B | {"model_type": "i2v", "in_dim": 36}, 40),
    "wan_5b": (WAN_5B, 24),
    "flux_dev": (FLUX | FLUX_DEV | {"vec_in_dim": 768}, 24),
    "minimax": ({"image_model": "minimax_h3"}, 56),
    "minimax_pruned": ({"image_model": "minimax_h3", "adaln_curve_grid": 1025, "time_embed_dim": 8}, 56),
    "ltx23": ({"image_model": "ltxav"} | LTX_23, 32),
}


@pytest.mark.parametrize("name", REAL)
def test_every_weight_maps_and_none_is_left_over(server, name):
    skip_unless_host_has(name)
    config, heads = REAL[name]
    layout = server.ask("TestLayout", config=json.dumps(config))
    _, module, rows = outline(header_of(layout, metadata(LTX_23 if name == "ltx23" else None)))
    assert {part.source for parts in rows.values() for part in parts} == set(layout)
    assert module.config.num_attention_heads == heads
