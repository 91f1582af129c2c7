"""Files as people really have them: with spare tensors, stray bytes or another layout. Stock runs them all."""

from dataclasses import replace

import gguf
import pytest
import torch
from safetensors.torch import save_file

from support.cases import CASES, TOLERANCE, distance
from support.comfy import PromptError
from support.folders import sd3_in_diffusers_names
from support.models import MODELS, weights, write_model
from support.quantised import mark, write_gguf
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = pytest.mark.comfyui

TWO = {"ulysses_degree": 2}
SPARE = {
    "wan_t2v": {"model_type.Wan2_1-T2V-14B": torch.zeros(0), "blocks.0.self_attn.comfy_attention.config": mark({})},
    "krea2": {"last.up.weight": torch.ones(8, 4), "last.down.weight": torch.ones(4, 8)},
    "minimax_t2v": {"adaln_basis": torch.ones(8, 4), "adaln_mean": torch.ones(8)},
    "flux_dev": {"img_in.lora_up.weight": torch.ones(256, 2), "img_in.alpha": torch.tensor(2)},
    "hunyuan_15_i2v": {"note.weight": torch.ones(2, 2, dtype=torch.int64), "img_in.proj.weight_scale": torch.ones(())},
    "sd35": {"gone.comfy_quant": mark({"format": "float8_e4m3fn"}), "gone.weight_scale": torch.ones(())},
    # Each has a tensor that only says which variant it is.
    "pixart_alpha": {"note": torch.ones(1, dtype=torch.uint16)},
    "qwen_edit_2511": {"note": torch.ones(1)},
}


def sample(server, case, config, file=None):
    skip_unless_host_has(case if isinstance(case, str) else case.model)
    return Workflow(server, case, config, file).in_fp32().sample(steps=1).run()


@pytest.mark.parametrize("case", SPARE)
def test_a_spare_tensor_earns_a_warning_and_changes_nothing(server, case):
    model, logged = CASES[case].model, len(server.log())
    tensors = weights(model) | {MODELS[model].prefix + name: each for name, each in SPARE[case].items()}
    file = write_model(model, server.models / f"spare_{case}.safetensors", tensors).name
    ours = sample(server, case, TWO, file)
    assert list(SPARE[case])[-1] in server.log()[logged:]
    assert distance(ours, sample(server, case, STOCK)) < TOLERANCE


def test_bytes_after_the_last_tensor(server):
    with write_model("wan_t2v", server.models / "marked.safetensors").open("ab") as file:
        file.write(b"L2P_bypass_model.safetensors")
    assert distance(sample(server, "wan_t2v", TWO, "marked.safetensors"), sample(server, "wan_t2v", STOCK)) < TOLERANCE


def test_sd3_under_diffusers_names(server):
    save_file(sd3_in_diffusers_names(), path := server.models / "sd3_renamed.safetensors")
    assert distance(sample(server, "sd35", TWO, path.name), sample(server, "sd35", STOCK, path.name)) < TOLERANCE


@pytest.mark.parametrize(
    "case", ["z_image", "wan21_flf", "sd35", "krea2", "ltx25_guides", "cogvideox_learned_positions", "pixart_alpha"]
)
def test_a_gguf_file_whose_shapes_have_lost_their_leading_ones(server, case):
    write_gguf(CASES[case].model, gguf.GGMLQuantizationType.F32, path := server.models / f"{case}.gguf")
    widened = {name: each.float() for name, each in weights(CASES[case].model).items()}
    same = write_model(CASES[case].model, server.models / f"{case}_in_fp32.safetensors", widened)
    assert distance(sample(server, case, TWO, path.name), sample(server, case, STOCK, same.name)) < TOLERANCE


def test_an_ltx_2_file_with_no_connectors_runs_unless_the_prompt_needs_them(server):
    tensors = {name: each for name, each in weights("ltx23").items() if "connector" not in name}
    write_gguf("ltx23", gguf.GGMLQuantizationType.F32, path := server.models / "no_connectors.gguf", tensors)
    case = replace(CASES["ltx23_i2v"], extras={})
    assert distance(sample(server, case, TWO, path.name), sample(server, case, STOCK)) < TOLERANCE
    with pytest.raises(PromptError, match="shapes cannot be multiplied"):
        sample(server, "ltx23_i2v", TWO, path.name)
