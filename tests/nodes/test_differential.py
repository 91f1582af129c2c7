"""Random draws against the stock loader, and the cases that reading ComfyUI's forwards beside ours has found."""

import random
from dataclasses import replace

import pytest
import torch
from differential import search

from support.cases import CASES, EVEN, HUNYUAN, LTX, MINIMAX, POSE, TOLERANCE, distance, references
from support.catalogue import MODELS
from support.models import seeded, weights, write_model
from support.nodes import ROPE
from support.sampling import commit_seed
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = pytest.mark.comfyui

TWO = {"ulysses_degree": 2}


@pytest.mark.slow
def test_random_draws_give_stocks_result(server):
    outcomes, differences = search(server, random.Random(commit_seed()).sample(range(2000), 24))
    assert differences == []
    assert outcomes["same"] >= 12


@pytest.mark.slow
def test_random_patches_give_stocks_result(server):
    outcomes, differences = search(server, random.Random(commit_seed()).sample(range(2000), 24), of_patches=True)
    assert differences == []
    assert outcomes["same"] >= 8


def with_extras(name, **extras):
    return replace(CASES[name], extras=CASES[name].extras | extras)


UNREAD = {"reference_latents": [seeded("r", 1, 16, 1, 10, 14)], "clip_vision_output": seeded("clip", 1, 3, 1280)}
CORNERS = {
    "more CLIP tokens than positions": with_extras("wan21_flf", clip_vision_output=seeded("clip", 1, 9, 1280)),
    "inputs that VACE does not read": with_extras("wan_vace", **UNREAD),
    "inputs that Animate does not read": with_extras("wan_animate_pose", **UNREAD),
    "a pose and only the reference's frame": replace(
        CASES["wan_animate_pose"], shapes=((1, 16, 1, 10, 14),), extras=POSE
    ),
    "references for Chroma": with_extras("chroma", **references(16, method="index")),
    "Qwen-Image's method on Flux": with_extras("flux_kontext", reference_latents_method="negative_index"),
    "a guiding frame in a mean flow": with_extras("hunyuan_15_super_resolution", guiding_frame_index=0),
    "masks of nearly 1": replace(
        CASES["minimax_t2v"], mask=[torch.full((1, 1, *shape[2:]), 0.9991) for shape in MINIMAX]
    ),
    "a mask by frame in the first row only": replace(
        CASES["ltx23_silent_with_text_mask"],
        shapes=((2, *LTX[0][1:]),),
        mask=[torch.cat([torch.full((1, 1, 5, 5, 7), 0.5), seeded("mask", 1, 1, 5, 5, 7).sigmoid()])],
    ),
}


def both(server, case, file=None, change=lambda flow: flow):
    skip_unless_host_has(case.model)
    return [change(Workflow(server, case, config, file)).sample(steps=2).run() for config in (TWO, STOCK)]


@pytest.mark.parametrize("name", CORNERS)
def test_a_corner_of_a_forward(server, name):
    assert distance(*both(server, CORNERS[name])) < TOLERANCE


def test_a_mean_flow_with_no_vision_layers_averages_its_two_times(server):
    tensors = weights("hunyuan")
    tensors |= {name.replace("time_in", "time_r_in"): -each for name, each in tensors.items() if ".time_in" in name}
    path = write_model("hunyuan", server.models / "mean_flow.safetensors", tensors)
    case = replace(CASES["hunyuan_guiding_frame"], shapes=(EVEN,), extras=HUNYUAN)
    assert distance(*both(server, case, path.name)) < TOLERANCE


def test_ltx_videos_theta_is_not_the_headers(server, monkeypatch):
    model = MODELS["ltx_video"]
    monkeypatch.setitem(
        MODELS, "ltx_video", replace(model, settings=model.settings | {"positional_embedding_theta": 9})
    )
    path = write_model("ltx_video", server.models / "theta.safetensors")
    assert distance(*both(server, CASES["ltx_video_t2v"], path.name)) < TOLERANCE


@pytest.mark.parametrize(
    "case",
    [
        CASES["wan_t2v"],
        replace(CASES["chroma"], shapes=((1, 16, 2, 700),)),
        replace(CASES["hunyuan_15_i2v"], shapes=((1, 32, 1, 1, 350),)),
    ],
    ids=lambda case: case.model,
)
def test_in_bf16_positions_are_rounded_where_stock_rounds_them(server, case):
    def far(flow):
        return flow.patch("ScaleROPE", **ROPE | {"shift_x": 250.0}) if case.model == "wan_t2v" else flow

    ours, stock = both(server, case, change=lambda flow: far(flow).patch("ModelComputeDtype", dtype="bf16"))
    exact = far(Workflow(server, case, STOCK)).sample(steps=2).run()
    assert (ours[0] - stock[0]).norm() < 0.7 * (exact[0] - stock[0]).norm()
