"""Every stock node that takes and returns a MODEL gives stock's result on ours, and none is refused."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from support import vaes
from support.cases import AXES, CASES, TOLERANCE, distance
from support.model_nodes import USES, WAN
from support.model_nodes.inputs import linked, lora_file, other_model, pixels, vae
from support.model_nodes.record import Use, add_node
from support.workflow import STOCK, Workflow, host_is_old

pytestmark = pytest.mark.comfyui

TWO = AXES["ulysses"]
COMPILING = pytest.mark.slow, pytest.mark.rotating("Inductor")

HOOK = linked("CreateHookLoraModelOnly", lora_name=lora_file(WAN))
FADING = linked("CreateHookKeyframe", prev_hook_kf=linked("CreateHookKeyframe"), strength_mult=0.3, start_percent=0.4)
POSITIVE = {"cond_NEW": lambda flow: flow.positive}
# Its controls have a frame more than its latent, for the subject that Phantom appends. It cannot run without.
VACE_AND_ONE_MORE = replace(CASES["wan_vace"], shapes=((1, 16, 2, 10, 14),))
# These reach the model through the prompts.
THROUGH_PROMPTS = {
    "ConditioningSetProperties, hook LoRA": Use(WAN, POSITIVE | {"hooks": HOOK}),
    "ConditioningSetProperties, hook LoRA with keyframes": Use(
        WAN, POSITIVE | {"hooks": linked("SetHookKeyframes", hooks=HOOK, hook_kf=FADING)}, {"steps": 4}
    ),
    "WanPhantomSubjectToVideo, VACE": Use(
        VACE_AND_ONE_MORE,
        {"vae": vae("wan21"), "width": 112, "height": 80, "length": 5, "images": pixels(1, 80, 112)},
        has_effect=False,
    ),
}
ALL = USES | THROUGH_PROMPTS


@pytest.fixture(autouse=True)
def needs_recent_comfyui():
    if host_is_old():
        pytest.skip("the cases are those of ComfyUI 0.33")


def takes_and_returns_a_model(node):
    inputs = node["input"].get("required", {}) | node["input"].get("optional", {})
    return "MODEL" in node["output"] and any(kind == "MODEL" for kind, *_ in inputs.values())


def test_every_stock_node_that_takes_and_returns_a_model_has_a_case(server):
    nodes = server.request("/object_info")
    stock = {name for name, node in nodes.items() if not node["python_module"].startswith("custom_nodes")}
    assert {name for name in stock if takes_and_returns_a_model(nodes[name])} == {key.split(",")[0] for key in USES}


@pytest.mark.parametrize("name", [pytest.param(key, marks=COMPILING if "Compile" in key else ()) for key in ALL])
def test_a_stock_node_matches_stock(request, name):
    use, server = ALL[name], request.getfixturevalue("cpu_server" if "Compile" in name else "server")

    def run(config):
        return use.sample(add_node(use.workflow(server, config), name.split(",")[0], **use.inputs))

    expected = run(STOCK)
    if use.has_effect:
        assert distance(expected, use.sample(use.workflow(server, STOCK))) > 10 * TOLERANCE
    assert distance(run(TWO), expected) < use.tolerance
    if use.is_parallel:
        way = server.status()["way"]
        assert way["engine"] != "stock", way


def test_a_saved_merge_has_stocks_weights(server, static_server):
    def saved(server, config):
        flow, prefix = Workflow(server, WAN, config), f"merge_{server.new_name()}"
        add_node(flow, "ModelMergeSimple", model2=other_model, ratio=0.7)
        add_node(flow, "LoraLoaderModelOnly", lora_name=lora_file(WAN))
        server.finish(server.queue(add_node(flow, "ModelSave", filename_prefix=prefix).nodes))
        return load_file(next((server.folder / "output").glob(f"{prefix}_*")))

    for each in (server, static_server):
        expected = saved(each, STOCK)
        assert expected
        torch.testing.assert_close(saved(each, TWO), expected, rtol=0, atol=0)


def test_a_saved_parallel_vae_has_stocks_weights(server):
    def saved(loader):
        prefix = f"vae_{server.new_name()}"
        load = {"class_type": loader, "inputs": {"vae_name": vaes.write(server, "wan21")}}
        save = {"class_type": "VAESave", "inputs": {"vae": ["1", 0], "filename_prefix": prefix}}
        server.finish(server.queue({"1": load, "2": save}))
        return load_file(next((server.folder / "output").glob(f"{prefix}_*")))

    expected = saved("VAELoader")
    assert expected
    torch.testing.assert_close(saved("ParallelDiTVAELoader"), expected, rtol=0, atol=0)
