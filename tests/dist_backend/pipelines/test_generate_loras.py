"""`parallel-dit generate` with LoRAs and a last frame, against plain diffusers."""

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from comfyui_parallel_dit.dist_backend.cli.main import main
from comfyui_parallel_dit.dist_backend.pipelines import loras
from support import pipelines
from support.cases import TOLERANCE, distance
from support.models import seeded

pytestmark = pytest.mark.slow

RANK = 4
LATENT = {"output_type": "latent", "ulysses_degree": 2}


def write_lora(path, weight, down_key, up_key, **more):
    down, up = seeded(f"{path.name} down", RANK, weight.shape[1]), seeded(f"{path.name} up", len(weight), RANK) / 8
    save_file({down_key: down, up_key: up} | {key: torch.tensor(value) for key, value in more.items()}, path)
    return up @ down


def test_each_of_wans_transformers_gets_its_own_loras(generate, folder, tmp_path):
    pipeline, files = pipelines.load(folder("wan22")), [tmp_path / f"{name}.safetensors" for name in "abc"]
    unchanged = pipelines.call(pipeline, "wan22", output_type="latent")
    models, scales = (pipeline.transformer, pipeline.transformer, pipeline.transformer_2), [0.5, -1.0, 2.0]
    for file, model, scale in zip(files, models, scales, strict=True):
        weight, layer = model.blocks[1].attn1.to_v.weight, "diffusion_model.blocks.1.self_attn.v"
        weight.data += scale * write_lora(file, weight, f"{layer}.lora_A.weight", f"{layer}.lora_B.weight")
    run = generate("wan22", lora=files[:2], low_noise_lora=files[2], lora_scale=scales, **LATENT)
    expected = pipelines.call(pipeline, "wan22", output_type="latent")
    assert distance(run.result, expected) < TOLERANCE < distance(expected, unchanged) / 10


@pytest.mark.parametrize(
    ("layer", "down", "up"),
    [
        ("lora_unet_double_blocks_0_img_attn_proj", "lora_down", "lora_up"),
        ("transformer.transformer_blocks.0.attn.to_out.0", "lora_A", "lora_B"),
    ],
)
def test_a_flux_loras_alpha_counts_in_either_layout(folder, tmp_path, layer, down, up):
    pipeline, file = pipelines.load(folder("flux")), tmp_path / "lora.safetensors"
    weight = pipeline.transformer.transformer_blocks[0].attn.to_out[0].weight
    change = write_lora(file, weight, f"{layer}.{down}.weight", f"{layer}.{up}.weight", **{f"{layer}.alpha": 1.0})
    expected = weight + 0.5 * change / RANK
    loras.merge(pipeline.transformer, loras.read(type(pipeline), file, 0.5))
    torch.testing.assert_close(weight, expected)


def test_the_last_frame_reaches_the_pipeline(generate, folder, tmp_path):
    pipeline = pipelines.BUILDERS["wan_i2v"]()
    # As in Wan 2.2, whose transformer sees the frames only as latents.
    parts = {"transformer": pipelines.wan_transformer(in_channels=36), "image_encoder": None, "image_processor": None}
    type(pipeline)(**pipeline.components | parts).save_pretrained(model := tmp_path / "model")
    first, last = pipelines.picture(tmp_path / "first.png"), tmp_path / "last.png"
    Image.open(first).rotate(180).save(last)
    run = generate("wan_i2v", model=model, image=first, last_image=last, **LATENT)
    expected = pipelines.plain("wan_i2v", model, image=first, last_image=Image.open(last), output_type="latent")
    assert distance(run.result, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("pixart", {"lora": "lora.safetensors"}, "takes no LoRAs"),
        ("wan", {"lora": "missing.safetensors"}, "is not a safetensors file here"),
        ("wan", {"lora": "damaged.safetensors"}, "cannot be read as a LoRA"),
        ("wan", {"lora": "lora.safetensors"}, "does not fit this model, at blocks.0.attn1.to_q.weight"),
        ("wan", {"lora": "lora.safetensors", "lora_scale": [1, 2]}, "1 LoRA(s) and 2 scales"),
        ("wan", {"low_noise_lora": "lora.safetensors"}, "only one transformer"),
        ("wan_i2v", {"last_image": "in.png"}, "needs a first frame"),
        ("wan_5b", {"image": "in.png", "last_image": "in.png"}, "5B model takes no --last_image"),
        ("flux", {"image": "in.png", "last_image": "in.png"}, "takes no --last_image"),
    ],
)
def test_what_cannot_be_used_is_named(folder, tmp_path, monkeypatch, capsys, name, flags, message):
    monkeypatch.chdir(tmp_path)
    layer = "transformer.blocks.0.attn1.to_q"
    write_lora(tmp_path / "lora.safetensors", torch.ones(3, 3), f"{layer}.lora_A.weight", f"{layer}.lora_B.weight")
    (tmp_path / "damaged.safetensors").write_text("<html>")
    pipelines.picture(tmp_path / "in.png")
    assert main(["generate", *pipelines.flags(name, model=folder(name), devices="cpu", **flags)]) == 1
    assert message in capsys.readouterr().err
