"""What cannot be done is refused quickly and by name, and the queue goes on."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from support.cases import CASES, TOLERANCE, distance
from support.comfy import PromptError
from support.models import seeded, weights, write_model
from support.quantised import mark
from support.workflow import STOCK, Workflow, host_is_old, skip_unless_host_has

pytestmark = pytest.mark.comfyui

TWO = {"ulysses_degree": 2}


@pytest.fixture(scope="module")
def right(server):
    return Workflow(server, "wan_t2v", STOCK).sample().run()


@pytest.fixture(scope="module", autouse=True)
def lora_file(server):
    layer = "diffusion_model.blocks.0.self_attn.q"
    lora = {f"{layer}.lora_A.weight": seeded("a", 2, 256), f"{layer}.lora_B.weight": seeded("b", 256, 2)}
    save_file(lora, server.folder / "models" / "loras" / "lora.safetensors")


@pytest.fixture
def refused(server, right):
    """Checks that a workflow fails with a message, that the next one is right, and that the workers were kept."""

    def run_a_good_prompt():
        assert distance(Workflow(server, "wan_t2v", TWO).sample().run(), right) < TOLERANCE

    def check(flow, message):
        run_a_good_prompt()
        workers = server.pids()
        with pytest.raises(PromptError, match=message):
            flow.sample().run()
        run_a_good_prompt()
        assert server.pids() == workers

    return check


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"devices": "63"}, "GPU 63 does not exist.*Set devices to"),
        ({"devices": "first two"}, "'first' is not a GPU number.*such as 0,1"),
        ({"ulysses_degree": 8, "ring_degree": 8}, "makes 64 worker.*limit on the CPU is 16"),
        ({"ulysses_degree": 2, "fsdp_degree": 3}, "fsdp_degree is 3, .* the 2 worker.*one of 1,2"),
        ({"attn_layer_num_for_pp": "1,1"}, "lists 2 stage.*Set pipefusion_parallel_degree to 2"),
        ({"ulysses": 2}, "has no setting ulysses. Its settings are devices, ulysses_degree"),
    ],
)
def test_a_bad_config(server, refused, config, message):
    refused(Workflow(server, "wan_t2v", config), message)


def truncated(path):
    path.write_bytes(write_model("wan_t2v", path).read_bytes()[:-1000])


def changed(**changes):
    def write(path):
        tensors = weights("wan_t2v") | changes
        write_model("wan_t2v", path, {name: tensor for name, tensor in tensors.items() if tensor is not None})

    return write


BAD_FILES = {
    "truncated": (truncated, "truncated.safetensors is truncated: its last 1,000 bytes.*Download"),
    "page": (lambda path: path.write_text("<!DOCTYPE html><html>Log in</html>"), "page.safetensors .* a web page"),
    "other": (
        lambda path: save_file({"a": torch.ones(2)}, path),
        "other.safetensors is not a diffusion model.*stock loader",
    ),
    "scail": (
        changed(**{"patch_embedding_pose.weight": torch.ones(256, 20, 1, 2, 2)}),
        "is a WAN21_SCAIL model.*stock loader",
    ),
    "pointer": (
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n"),
        "pointer.safetensors .* a Git LFS pointer",
    ),
    "novel": (
        changed(**{"blocks.0.ffn.0.comfy_quant": mark({"format": "fp3"})}),
        "novel.safetensors quantises blocks.0.ffn.0 as 'fp3'.*It knows float8_e4m3fn",
    ),
    "unscaled": (
        changed(**{"blocks.0.ffn.0.comfy_quant": mark({"format": "float8_e4m3fn"})}),
        "unscaled.safetensors .* lacks its scale blocks.0.ffn.0.weight_scale",
    ),
    "narrow": (changed(**{"blocks.1.ffn.2.weight": torch.ones(256, 8)}), "narrow.safetensors .*blocks.1.ffn.2.weight"),
    "gap": (changed(**{"blocks.1.ffn.2.bias": None}), "gap.safetensors has no weights for blocks.1.ffn"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file(server, refused, name):
    write, message = BAD_FILES[name]
    write(server.models / f"{name}.safetensors")
    refused(Workflow(server, "wan_t2v", TWO, file=f"{name}.safetensors"), message)


def test_a_weight_that_comfyuis_class_uses_and_ours_lacks(server, refused):
    tensors = weights("flux_dev") | {"txt_norm.scale": torch.ones(64)}
    file = write_model("flux_dev", server.models / "normed.safetensors", tensors).name
    refused(Workflow(server, "flux_dev", TWO, file), "no place for: txt_norm.scale")


@pytest.mark.parametrize("kind", ["set_weight", "diff"])
def test_a_lora_with_a_bank_of_output_heads(server, refused, kind):
    skip_unless_host_has("minimax")
    bank = weights("minimax_pruned")["final_layer.video_out.weight"].repeat(4, 1)
    flow = Workflow(server, "minimax_t2v", TWO).lora({f"diffusion_model.final_layer.video_out.{kind}": bank})
    refused(flow, "final_layer.video_out.weight another shape, as a bank of output heads")


def test_a_file_outside_the_model_folders(server, refused):
    path = write_model("wan_t2v", server.folder / "outside.safetensors")
    for name in ("../../outside.safetensors", str(path)):
        refused(Workflow(server, "wan_t2v", TWO, file=name), "not in list")


@pytest.mark.parametrize("folder", ["diffusion_models", "checkpoints"])
def test_a_pickle(server, refused, folder):
    torch.save({"state_dict": weights("wan_t2v")}, server.folder / "models" / folder / "old.ckpt")
    flow = Workflow(server, "wan_t2v", TWO, file="old.ckpt")
    if folder == "checkpoints":
        flow.model = flow.add("ParallelDiTCheckpointLoader", ckpt_name="old.ckpt")
    refused(flow, "old.ckpt .* a pickle, which can run code")


LORA = {"lora_name": "lora.safetensors", "strength_model": 1.0}


@pytest.mark.parametrize(
    ("node", "inputs", "message"),
    [
        ("LoraLoaderBypassModelOnly", LORA, "bypass LoRA"),
        ("NAGuidance", {"nag_scale": 5.0, "nag_alpha": 0.5, "nag_tau": 1.5}, "attn1_output_patch.*NAGuidance"),
        ("TestThirdPartyPatch", {"kind": "block"}, "patches_replace"),
        ("TestThirdPartyPatch", {"kind": "option"}, "the option someones_option"),
        ("TestThirdPartyPatch", {"kind": "patch"}, "someones_patch"),
        ("TestThirdPartyPatch", {"kind": "object"}, "diffusion_model.blocks.0.forward"),
    ],
)
def test_a_node_that_reaches_inside_the_model(server, refused, node, inputs, message):
    refused(Workflow(server, "wan_t2v", TWO).patch(node, **inputs), message)


@pytest.mark.parametrize(
    ("kind", "message"),
    [("method", "replaced forward_orig"), ("hook", "forward hook on blocks.1"), ("module", "replaced blocks.0.ffn")],
)
def test_a_node_that_changes_the_modules_themselves(server, refused, kind, message):
    file = write_model("wan_t2v", server.models / f"direct_{kind}.safetensors").name
    refused(Workflow(server, "wan_t2v", TWO, file).patch("TestThirdPartyPatch", kind=kind), message)


def test_a_hook_round_the_whole_model_runs_as_in_stock(server, right):
    file = write_model("wan_t2v", server.models / "direct_harmless.safetensors").name
    ours, stock = (
        Workflow(server, "wan_t2v", config, file).patch("TestThirdPartyPatch", kind="harmless").sample().run()
        for config in (TWO, STOCK)
    )
    assert distance(ours, stock) < TOLERANCE < 0.1 < distance(ours, right)


def test_a_hook_lora(server, refused):
    flow = Workflow(server, "wan_t2v", TWO)
    hooks = flow.add("CreateHookLoraModelOnly", **LORA)
    flow.positive = flow.add(
        "ConditioningSetProperties", cond_NEW=flow.positive, strength=1.0, set_cond_area="default", hooks=hooks
    )
    refused(flow, "a hook LoRA")


@pytest.mark.parametrize("ours", ["model1", "model2"])
def test_a_model_merge(server, refused, ours):
    flow = Workflow(server, "wan_t2v", TWO)
    stock = flow.add("UNETLoader", unet_name=server.model_file("wan_t2v"), weight_dtype="default")
    flow.model = flow.add("ModelMergeSimple", **({"model1": stock, "model2": stock} | {ours: flow.model}), ratio=0.5)
    refused(flow, "model merge")


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (
            "z_image",
            {"extras": {"reference_latents": [seeded("more", 1, 16, 4, 4)]}},
            "ref_latents .from ReferenceLatent",
        ),
        ("sd35", {"shapes": ((1, 16, 8, 26),)}, "positions for 192 pixels a side"),
        ("pixart_sigma", {"shapes": ((1, 4, 8, 8),)}, "PixArt cannot make 64 x 64"),
        ("wan_t2v", {"text_width": 768}, r"prompt is of shape \[2, 5, 768\].*4096 wide.*text encoder"),
        ("flux_dev", {"shapes": ((1, 4, 8, 8),)}, r"latent has shape \[2, 4, 8, 8\].*16 channels"),
        (
            "flux_kontext",
            {"extras": CASES["flux_kontext"].extras | {"reference_latents_method": "index_timestep_zero"}},
            "reference method index_timestep_zero",
        ),
        (
            "flux_dev",
            {"extras": {"attention_mask": torch.zeros(1, 8, 8), "attention_mask_img_shape": (1, 1)}},
            "the input attention_mask",
        ),
        ("ltx23_i2v", {"extras": {"keyframe_idxs": torch.zeros(1, 3, 34, 2)}}, "guides were added to another latent"),
    ],
)
def test_conditioning_that_cannot_be_used(server, refused, case, changes, message):
    skip_unless_host_has(case)
    refused(Workflow(server, replace(CASES[case], **changes), TWO), message)


def test_ltx_on_a_comfyui_that_computes_it_differently(server, refused):
    if not host_is_old():
        pytest.skip("needs a ComfyUI older than 0.33")
    refused(Workflow(server, "ltx23_i2v", TWO), "may compute LTXAV differently.*Update ComfyUI")


def test_a_refusal_starts_no_worker(server):
    server.request("/parallel_dit/release", {})
    with pytest.raises(PromptError, match="someones_patch"):
        Workflow(server, "wan_t2v", TWO).patch("TestThirdPartyPatch", kind="patch").sample().run()
    BAD_FILES["scail"][0](server.models / "scail.safetensors")
    with pytest.raises(PromptError, match="WAN21_SCAIL"):
        Workflow(server, "wan_t2v", TWO, file="scail.safetensors").sample().run()
    assert server.status()["state"] == "stopped"
