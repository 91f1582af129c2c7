"""`parallel-dit generate` and LoRA files: their layouts, and what is refused."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_parallel_dit.dist_backend.cli.main import main
from comfyui_parallel_dit.dist_backend.pipelines import loras
from support import pipelines
from support.cases import TOLERANCE, distance

pytestmark = pytest.mark.slow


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
    change = pipelines.write_lora(
        file, weight, f"{layer}.{down}.weight", f"{layer}.{up}.weight", **{f"{layer}.alpha": 1.0}
    )
    expected = weight + 0.5 * change / pipelines.RANK
    loras.merge(pipeline.transformer, loras.read(type(pipeline), file, 0.5)["transformer"])
    torch.testing.assert_close(weight, expected)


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
    pipelines.write_lora(
        tmp_path / "lora.safetensors", torch.ones(3, 3), f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"
    )
    (tmp_path / "damaged.safetensors").write_text("<html>")
    pipelines.picture(tmp_path / "in.png")
    assert main(["generate", *pipelines.flags(name, model=folder(name), devices="cpu", **flags)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("is_kohya", [True, False])
def test_a_loras_part_for_the_text_encoder_is_merged(generate, folder, tmp_path, is_kohya):
    pipeline, parts = pipelines.load(folder("flux")), {}
    before = pipelines.call(pipeline, "flux", output_type="latent")
    layers = {
        f"text_encoder.{path}": f"lora_te1_{path.replace('.', '_')}"
        for path in (f"text_model.encoder.layers.0.{each}" for each in ("self_attn.v_proj", "mlp.fc1"))
    }
    layers["transformer.transformer_blocks.0.attn.to_out.0"] = "lora_unet_double_blocks_0_img_attn_proj"
    for name, in_kohya in layers.items():
        part, _, path = name.replace("text_model.", "").partition(".")
        weight = next(each for key, each in getattr(pipeline, part).named_parameters() if f"{path}.weight" in key)
        down, up = (
            (f"{in_kohya}.lora_down", f"{in_kohya}.lora_up") if is_kohya else (f"{name}.lora_A", f"{name}.lora_B")
        )
        alpha = {f"{in_kohya}.alpha": pipelines.RANK / 2} if is_kohya else {}
        change = pipelines.write_lora(file := tmp_path / path, weight, f"{down}.weight", f"{up}.weight", **alpha)
        weight.data += change * 0.8 * (0.5 if is_kohya else 1)
        parts |= load_file(file)
    save_file(parts, file := tmp_path / "both.safetensors")
    expected = pipelines.call(pipeline, "flux", output_type="latent")
    run = generate("flux", lora=file, lora_scale=0.8, ulysses_degree=2, output_type="latent")
    assert distance(run.result, expected) < TOLERANCE < distance(before, expected)
