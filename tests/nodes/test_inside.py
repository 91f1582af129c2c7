"""Stock nodes that reach inside the model."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.cases import AXES, CASES, CONFORMANCE, TOLERANCE, distance
from support.catalogue import FLUX
from support.comfy import PromptError
from support.folders import z_image_in_diffusers_names
from support.nodes import NAG, NODES, NODES_OF, SKIP, control, loader, model_patch
from support.workflow import STOCK, Workflow, skip_unless_host_has

pytestmark = pytest.mark.comfyui

TWO = AXES["ulysses"]
STAGES = {"ulysses_degree": 1, "pipefusion_parallel_degree": 2, "warmup_steps": 9}
TENSOR = {"ulysses_degree": 1, "tensor_parallel_degree": 2}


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


@pytest.mark.sampled
@pytest.mark.parametrize(("model", "node"), [(model, node) for model, nodes in NODES_OF.items() for node in nodes])
def test_a_listed_node_does_what_it_does_in_stock(server, model, node):
    check(server, CONFORMANCE[model], lambda flow: NODES[node](flow, model), TWO)


def test_nag_keeps_the_two_prompts_together_under_cfg_parallel(server):
    check(server, "flux_dev", lambda flow: flow.patch("NAGuidance", **NAG), {"ulysses_degree": 1} | AXES["cfg"], TENSOR)


def test_skipping_blocks_for_the_negative_prompt_with_shards_and_in_a_pipeline(server):
    check(
        server,
        "flux_dev",
        lambda flow: flow.patch("SkipLayerGuidanceDiTSimple", **SKIP),
        TWO | {"fsdp_degree": 2},
        STAGES,
    )


def test_skipping_vaces_first_block_under_several_controls(server):
    check(server, "wan_vace", lambda flow: flow.patch("SkipLayerGuidanceDiTSimple", **SKIP), TWO)


def test_a_flux_controlnet_with_references_and_in_a_pipeline(server):
    def change(flow):
        control(flow, [loader(flow, "flux", FLUX | {"depth": 1, "depth_single_blocks": 1}), 1])

    case = replace(CASES["flux_kontext"], shapes=((1, 16, 10, 14),))
    check(server, case, change, TWO, STAGES)
    with pytest.raises(PromptError, match="must match the size"):
        control(flow := Workflow(server, case, TWO), flow.add("TestResiduals", kind="input", width=64))
        flow.sample().run()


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


@pytest.mark.parametrize("change", ["weight", "hook"])
def test_a_model_patch_that_a_node_changes_after_its_first_use(static_server, change):
    def run(config):
        flow = Workflow(static_server, "qwen_edit_2511", config)
        patch = loader(flow, "qwen", {"num_layers": 2, "dim": 256})
        # Under a name of its own, so that ComfyUI does not hand the changed model to another workflow.
        inputs, folder = flow.nodes[patch]["inputs"], static_server.folder / "models" / "model_patches"
        (own := folder / f"{static_server.new_name()}.safetensors").symlink_to(folder / inputs["file"])
        inputs["file"] = own.name
        patch = flow.add("TestChangeModelPatch", model_patch=[patch, 0], change="")[0]
        model_patch(flow, patch, "wan21")
        before, flow.nodes[patch]["inputs"]["change"] = flow.sample(steps=1).run(), change
        return before, flow.again()

    ours, stock = run(TWO), run(STOCK)
    assert max(map(distance, ours, stock)) < TOLERANCE < distance(*stock) / 10


LONG = pytest.mark.slow, pytest.mark.rotating("more processes")


@pytest.mark.parametrize(
    ("version", "configs"),
    [
        pytest.param({}, [TWO, STAGES], marks=LONG),
        ({"refiner_control": True, "additional_in_dim": 17}, [TWO]),
        pytest.param({"refiner_control": True, "additional_in_dim": 17}, [TENSOR, STAGES], marks=LONG),
    ],
    ids=["1", "2.1", "2.1 in parts"],
)
def test_z_images_fun_controlnet(server, version, configs):
    sizes = {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "ffn_dim_multiplier": 1.5, "n_control_layers": 2}
    case = replace(CASES["z_image"], model="z_image_deep", shapes=((1, 16, 9, 14),))
    check(
        server,
        case,
        lambda flow: model_patch(flow, loader(flow, "z_image", sizes | version, z_image_in_diffusers_names), "flux"),
        *configs,
    )


def test_samplings_that_share_a_controlnet_may_end_at_different_steps(server):
    def flow_for(config):
        control(flow := Workflow(server, "flux_dev", config), flow.add("TestResiduals", kind="input", width=256))
        return flow

    flow = flow_for(AXES["data"])
    flow.sample("ParallelDiTSampler", steps=flow.add("TestStepList", first=1, second=3))
    flow.latent = flow.add("TestBatchList", latent=flow.latent)
    stock = torch.cat([flow_for(STOCK).sample(steps=steps).run()[0] for steps in (1, 3)])
    assert distance(flow.run(), stock) < TOLERANCE
