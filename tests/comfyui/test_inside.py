"""Stock nodes that reach inside the model, for each family whose record lists them."""

import json
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from comfyui_parallel_dit.dist_backend.families import all_families
from support import vaes
from support.cases import AXES, CASES, CONFORMANCE, TOLERANCE, distance
from support.catalogue import FLUX
from support.comfy import PromptError
from support.models import weight
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = pytest.mark.comfyui

TWO = AXES["ulysses"]
STAGES = {"ulysses_degree": 1, "pipefusion_parallel_degree": 2, "warmup_steps": 9}
TENSOR = {"ulysses_degree": 1, "tensor_parallel_degree": 2}
ALWAYS = {"start_percent": 0.0, "end_percent": 1.0}
SKIP = {"double_layers": "0", "single_layers": "1", **ALWAYS}
NAG = {"nag_scale": 5.0, "nag_alpha": 0.5, "nag_tau": 1.5}
ROPE = {"scale_x": 1.5, "shift_x": 2.0, "scale_y": 0.5, "shift_y": -1.0, "scale_t": 3.0, "shift_t": 1.0}


def picture(flow):
    """A red patch on grey, of another size than the latent's."""
    red = flow.add("EmptyImage", width=56, height=40, batch_size=1, color=0xE04010)
    return flow.add("ImagePadForOutpaint", image=red, left=0, top=8, right=48, bottom=16, feathering=0)


def control(flow, network):
    links = {"positive": flow.positive, "negative": flow.negative, "control_net": network, "image": picture(flow)}
    node, _ = flow.add("ControlNetApplyAdvanced", **links, strength=0.7, **ALWAYS)
    flow.positive, flow.negative = [node, 0], [node, 1]


def residuals(flow, family):
    kind, width = ("output", 192) if family == "SD3" else ("input", 256)
    if family == "Flux.2":
        # Its tokens are single cells, so this covers only the first of them.
        kind = "output"
    control(flow, flow.add("TestResiduals", kind=kind, width=width))


def skip(flow, family):
    layers = SKIP | ({"double_layers": "1, 2"} if family == "Wan VACE" else {})
    flow.patch("SkipLayerGuidanceDiT", **layers, scale=3.0, rescaling_scale=0.0)


NODES = {
    "SkipLayerGuidanceDiT": skip,
    "NAGuidance": lambda flow, family: flow.patch("NAGuidance", **NAG),
    "ScaleROPE": lambda flow, family: flow.patch("ScaleROPE", **ROPE),
    "ControlNet": residuals,
}


def check(server, case, change, *configs):
    """Ours matches stock, and the change makes a difference."""
    skip_unless_host_has(case if isinstance(case, str) else case.model)

    def run(config, change):
        change(flow := Workflow(server, case, config))
        return flow.sample(steps=2).run()

    expected = run(STOCK, change)
    assert distance(expected, run(STOCK, lambda flow: None)) > 10 * TOLERANCE
    for config in configs:
        assert distance(run(config, change), expected) < TOLERANCE, config


@pytest.mark.parametrize(
    ("family", "node"), [(each.name, node) for each in all_families() for node in each.nodes if node in NODES]
)
def test_a_listed_node_does_what_it_does_in_stock(server, family, node):
    check(server, CONFORMANCE[family], lambda flow: NODES[node](flow, family), TWO)


def test_nag_keeps_the_two_prompts_together_under_cfg_parallel(server):
    check(server, "flux_dev", lambda flow: flow.patch("NAGuidance", **NAG), {"ulysses_degree": 1} | AXES["cfg"])
    with pytest.raises(PromptError, match=r"NAGuidance .* tensor_parallel_degree to 1"):
        Workflow(server, "flux_dev", TENSOR).patch("NAGuidance", **NAG).sample().run()


def test_skipping_blocks_for_the_negative_prompt_with_shards_and_in_a_pipeline(server):
    check(
        server,
        "flux_dev",
        lambda flow: flow.patch("SkipLayerGuidanceDiTSimple", **SKIP),
        TWO | {"fsdp_degree": 2},
        STAGES,
    )


def test_skipping_vaces_first_block_under_several_controls_is_refused(server):
    with pytest.raises(PromptError, match="Block 0 of Wan VACE cannot be skipped"):
        Workflow(server, "wan_vace", TWO).patch("SkipLayerGuidanceDiTSimple", **SKIP).sample().run()


def loader(flow, kind, config, names=lambda tensors: tensors):
    """The outputs are a MODEL_PATCH and a CONTROL_NET."""
    server, config = flow.server, json.dumps(config)
    path = server.folder / "models" / "model_patches" / f"{kind}_{len(config)}.safetensors"
    if not path.exists():
        layout = server.ask("TestControlLayout", kind=kind, config=config)
        save_file(names({name: weight(f"{config} {name}", shape) for name, shape in layout.items()}), path)
    return flow.add("TestControlLoader", kind=kind, config=config, file=path.name)[0]


def test_a_flux_controlnet_with_references_and_in_a_pipeline(server):
    def change(flow):
        control(flow, [loader(flow, "flux", FLUX | {"depth": 1, "depth_single_blocks": 1}), 1])

    case = replace(CASES["flux_kontext"], shapes=((1, 16, 10, 14),))
    check(server, case, change, TWO, STAGES)
    with pytest.raises(PromptError, match="ControlNet's output is 64 wide, and the model is 256"):
        control(flow := Workflow(server, case, TWO), flow.add("TestResiduals", kind="input", width=64))
        flow.sample().run()


def model_patch(flow, patch, vae):
    vae = flow.add("VAELoader", vae_name=vaes.write(flow.server, vae))
    flow.patch("QwenImageDiffsynthControlnet", model_patch=[patch, 0], vae=vae, image=picture(flow), strength=0.8)


def test_qwen_images_block_wise_controlnet(server):
    def change(flow):
        model_patch(flow, loader(flow, "qwen", {"num_layers": 2, "dim": 256}), "wan21")
        flow.patch("SkipLayerGuidanceDiTSimple", **SKIP)

    check(server, "qwen_edit_2511", change, TWO | {"fsdp_degree": 2}, STAGES)


def test_a_model_patch_is_told_from_one_with_the_same_biases_and_may_be_touched(server):
    config, folder = {"num_layers": 2, "dim": 256}, server.folder / "models" / "model_patches"

    def flow_for(split):
        flow = Workflow(server, "qwen_edit_2511", split)
        patch = loader(flow, "qwen", config)
        tensors = load_file(folder / flow.nodes[patch]["inputs"]["file"])
        if not (folder / "z.safetensors").exists():
            save_file(
                {name: -each if each.ndim > 1 else each for name, each in tensors.items()}, folder / "z.safetensors"
            )
        flow.nodes[patch]["inputs"]["file"] = "z.safetensors"
        model_patch(flow, patch, "wan21")
        return flow

    assert distance(flow_for(TWO).sample().run(), flow_for(STOCK).sample().run()) < TOLERANCE
    flow_for(TWO).sample(seed=1).run()
    (folder / "z.safetensors").touch()
    assert distance(flow_for(TWO).sample(seed=2).run(), flow_for(STOCK).sample(seed=2).run()) < TOLERANCE


def in_diffusers_names(tensors):
    """As the Fun ControlNet's files have them."""
    for name in list(tensors):
        if ".qkv." in name:
            tensors |= {
                name.replace("qkv", f"to_{part}"): each.clone()
                for part, each in zip("qkv", tensors.pop(name).chunk(3), strict=True)
            }
    renames = {".out.": ".to_out.0.", ".q_norm.": ".norm_q.", ".k_norm.": ".norm_k."}
    return {
        next((name.replace(*each) for each in renames.items() if each[0] in name), name): tensor
        for name, tensor in tensors.items()
    }


@pytest.mark.parametrize(
    ("version", "configs"),
    [
        pytest.param({}, [TWO, STAGES], marks=pytest.mark.slow),
        ({"refiner_control": True, "additional_in_dim": 17}, [TWO]),
        pytest.param({"refiner_control": True, "additional_in_dim": 17}, [TENSOR, STAGES], marks=pytest.mark.slow),
    ],
    ids=["1", "2.1", "2.1 in parts"],
)
def test_z_images_fun_controlnet(server, version, configs):
    sizes = {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "ffn_dim_multiplier": 1.5, "n_control_layers": 2}
    case = replace(CASES["z_image"], model="z_image_deep", shapes=((1, 16, 10, 14),))
    check(
        server,
        case,
        lambda flow: model_patch(flow, loader(flow, "z_image", sizes | version, in_diffusers_names), "flux"),
        *configs,
    )
