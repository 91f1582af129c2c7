"""diffusers' folders, GGUF files in the list, and all-in-one checkpoints."""

import functools
import re
import shutil

import gguf
import pytest
import torch
from safetensors.torch import save_file

from support import vaes
from support.cases import TOLERANCE, distance
from support.comfy import PromptError
from support.folders import write_flux_folder, write_wan_folder
from support.loras import flux_in_diffusers_names, lora
from support.models import vae_weight, weights, write_model
from support.quantised import quantise, write_gguf, write_quantised
from support.workflow import STOCK, Workflow

pytestmark = pytest.mark.comfyui

SHARDED = {"ulysses_degree": 2, "fsdp_degree": 2}


@pytest.fixture(scope="module")
def flux(server):
    """A pipeline's sharded transformer, and the same weights in one file, which stock can read."""
    whole = write_flux_folder(server.folder / "flux_whole", "1GB") / "diffusion_pytorch_model.safetensors"
    shutil.copy(whole, server.models / "flux_diffusers.safetensors")
    for part in ("transformer", "text_encoder"):
        write_flux_folder(server.models / "flux_pipeline" / part, "3MB")
    (server.models / "flux_pipeline" / "model_index.json").write_text("{}")
    return "flux_pipeline/transformer", "flux_diffusers.safetensors"


def test_a_flux_folder_with_loras_in_either_naming(server, flux):
    loras = [server.lora_file(each) for each in (lora("flux_dev"), flux_in_diffusers_names())]

    def run(config, file):
        return Workflow(server, "flux_dev", config, file).lora(loras[0]).lora(loras[1]).sample().run()

    stock, shard = run(STOCK, flux[1]), next((server.models / flux[0]).glob("*-00002-of-*"))
    for file in (*flux, f"{flux[0]}/{shard.name}"):
        assert distance(run(SHARDED, file), stock) < TOLERANCE


def test_a_wan_folder_is_the_model_of_its_single_file(server):
    write_wan_folder(server.models / "wan_folder")
    ours = Workflow(server, "wan21_flf", SHARDED, "wan_folder").sample().run()
    assert distance(ours, Workflow(server, "wan21_flf", STOCK).sample().run()) < TOLERANCE


def test_a_folder_that_lacks_a_shard(server):
    shard = next(write_wan_folder(server.models / "wan_partial").glob("*-00002-of-*"))
    shard.unlink()
    with pytest.raises(PromptError, match=f"wan_partial lacks the shard {shard.name}.*Download"):
        Workflow(server, "wan21_flf", SHARDED, "wan_partial").sample().run()


def test_our_list_has_gguf_files_and_folders_and_stocks_is_unchanged(server, flux):
    write_quantised("flux_dev", "Q8_0", server.models / "listed.gguf")

    def listed(node):
        kind, options = (server.request(f"/object_info/{node}")[node]["input"]["required"]["unet_name"] + [{}])[:2]
        return set(options.get("options", kind))

    extra = listed("ParallelDiTLoader") - listed("UNETLoader")
    assert {"listed.gguf", flux[0]} <= extra
    assert "flux_pipeline/text_encoder" not in extra
    assert listed("UNETLoader") <= listed("ParallelDiTLoader")


TENCENT = {
    r"_mod\.lin\.": "_mod.linear.",
    r"modulation\.lin\.": "modulation.linear.",
    r"_attn\.(qkv|proj)": r"_attn_\1",
    r"_attn\.norm\.(.)\w+\.scale": r"_attn_\1_norm.weight",
    r"\.norm\.(.)\w+\.scale": r".\1_norm.weight",
    r"mlp\.0\.": "mlp.fc1.",
    r"mlp\.2\.": "mlp.fc2.",
    r"c_embedder\.in_layer": "c_embedder.linear_1",
    r"c_embedder\.out_layer": "c_embedder.linear_2",
    "in_layer": "mlp.0",
    "out_layer": "mlp.2",
}


def test_hunyuan_video_under_tencents_names_with_a_lora(server):
    def renamed(name):
        return functools.reduce(lambda name, rule: re.sub(*rule, name), TENCENT.items(), name)

    path = write_model(
        "hunyuan",
        server.models / "tencent.safetensors",
        {renamed(name): each for name, each in weights("hunyuan").items()},
    )
    ours, stock = (
        Workflow(server, "hunyuan_guiding_frame", config, path.name).lora(lora("hunyuan")).sample(steps=1).run()
        for config in (SHARDED, STOCK)
    )
    assert distance(ours, stock) < TOLERANCE


@pytest.mark.parametrize("kind", ["legacy_fp8", "fp8_in_metadata"])
def test_a_quantised_checkpoint_gives_stocks_picture_through_its_own_vae(server, kind):
    tensors, header, _ = quantise("wan_t2v", kind)
    tensors = {f"model.diffusion_model.{name}": each for name, each in tensors.items()}
    header = {key: value.replace('"blocks.', '"model.diffusion_model.blocks.') for key, value in header.items()}
    tensors["vae.decoder.spare.weight"] = torch.ones(2)
    tensors |= {f"vae.{name}": vae_weight(name, shape) for name, shape in vaes.layout_of(server, "wan21").items()}
    save_file(tensors, server.folder / "models" / "checkpoints" / "all_in_one.safetensors", header or None)

    def picture(loader):
        flow = Workflow(server, "wan_t2v", STOCK)
        config = {"config": flow.add_config(SHARDED)} if "DiT" in loader else {}
        flow.model = flow.add(loader, ckpt_name="all_in_one.safetensors", **config)
        vae = [flow.model[0], 2]
        image = flow.in_fp32().sample().add("VAEDecode", samples=flow.latent, vae=vae)
        flow.latent = flow.add("TestAsLatent", image=image)
        return flow.run()

    stock = picture("CheckpointLoaderSimple")
    assert stock[0].std() > 0.01
    assert distance(picture("ParallelDiTCheckpointLoader"), stock) < TOLERANCE
    loaded = [(each["name"], each["family"]) for each in server.status()["models"][-2:]]
    assert loaded == [("all_in_one.safetensors", "WAN21"), ("all_in_one.safetensors", "WanVAE")]


@pytest.fixture(scope="module")
def packed(server):
    """A GGUF file, one with its unpacked weights for stock, and a LoRA."""
    plain = write_gguf("wan_t2v", gguf.GGMLQuantizationType.Q4_K, server.models / "packed.gguf")
    return "packed.gguf", write_model("wan_t2v", server.models / "unpacked.safetensors", plain).name, lora("wan_t2v")


@pytest.mark.parametrize(
    ("patch", "config", "engine"),
    [
        ("TestBlockClosure", SHARDED, "comfyui"),
        ("TestBlockClosure", {"tensor_parallel_degree": 2}, "comfyui"),
        ("TestHoldsLock", SHARDED, "stock"),
    ],
)
@pytest.mark.parametrize("has_lora", [False, True])
def test_a_gguf_file_takes_a_patch_and_stays_packed(server, packed, patch, config, engine, has_lora):
    ours, stock = (
        Workflow(server, "wan_t2v", *each).lora(packed[2] if has_lora else None).patch(patch).sample()
        for each in ((config, packed[0]), (STOCK, packed[1]))
    )
    expected = stock.settled()
    assert all(distance(each, expected) < TOLERANCE for each in ours.twice())
    status = server.status()
    assert status["way"]["engine"] == engine
    assert engine == "stock" or status["models"][-1]["weight_bytes"] < (server.models / packed[0]).stat().st_size


def test_a_gguf_file_is_not_saved(server, packed):
    flow = Workflow(server, "wan_t2v", SHARDED, packed[0])
    flow.add("ModelSave", model=flow.model, filename_prefix="saved")
    with pytest.raises(PromptError, match="GGUF weights cannot be saved"):
        flow.run()


def test_a_folder_takes_a_patch(server, flux):
    write_wan_folder(server.models / "wan_patched")
    for case, folder, file, patch in (
        ("wan21_flf", "wan_patched", None, "TestBlockClosure"),
        ("flux_dev", *flux, "TestAttentionClosures"),
    ):
        expected = Workflow(server, case, STOCK, file).patch(patch).sample().run()
        flow = Workflow(server, case, SHARDED, folder).patch(patch).sample()
        assert all(distance(each, expected) < TOLERANCE for each in flow.twice())
        assert server.status()["way"]["engine"] == "comfyui"
