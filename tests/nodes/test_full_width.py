"""The models that other tests make narrower than ComfyUI would, cut to a block or two and detected as they are."""

from dataclasses import replace

import pytest
import torch
from diffusers import PixArtTransformer2DModel
from safetensors.torch import save_file

from support.cases import AXES, CASES, TOLERANCE, distance
from support.catalogue import REAL
from support.models import description, weight
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]


@pytest.mark.rotating("more processes")
@pytest.mark.parametrize(
    ("real", "case", "text_width", "depth"),
    [
        ("qwen_2511", "qwen_edit_2511", 3584, {"num_layers": 1}),
        ("z_image", "z_image", 2560, {"n_layers": 1}),
        ("krea2", "krea2_references", 12 * 2560, {"layers": 1}),
        ("chroma", "chroma", 4096, {"depth": 1, "depth_single_blocks": 1}),
        ("pixart_sigma", "pixart_sigma", 4096, {"depth": 2}),
    ],
)
def test_the_latent_is_the_stock_loaders(server, real, case, text_width, depth):
    skip_unless_host_has(real)
    model, path = REAL[real], server.models / f"{real}_wide.safetensors"
    layout = server.ask("TestLayout", config=description(replace(model, config=model.config | depth)))
    save_file({name: weight(name, shape).to(torch.bfloat16) for name, shape in layout.items()}, path)
    try:
        ours, theirs = (
            Workflow(server, replace(CASES[case], text_width=text_width), config, path.name)
            .sample(steps=1, cfg=1)
            .run()
            for config in (AXES["ulysses"], STOCK)
        )
    finally:
        path.unlink()
        server.request("/free", {"unload_models": True, "free_memory": True})
    assert distance(ours, theirs) < TOLERANCE


@pytest.mark.rotating("more processes")
def test_pixart_under_diffusers_names_is_read_as_stock_reads_it(server):
    with torch.device("meta"):
        layout = PixArtTransformer2DModel(num_layers=2, caption_channels=4096, sample_size=64).state_dict()
    save_file(
        {name: weight(name, each.shape) for name, each in layout.items()}, path := server.models / "pixart.safetensors"
    )
    case = replace(CASES["pixart_sigma"], text_width=4096)
    ours, theirs = (
        Workflow(server, case, config, path.name).sample(steps=2).run() for config in (AXES["ulysses"], STOCK)
    )
    assert distance(ours, theirs) < TOLERANCE
