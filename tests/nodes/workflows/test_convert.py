"""Swapping a saved workflow's loaders, and back."""

import json

import pytest

from comfyui_parallel_dit.dist_backend.errors import InputError
from comfyui_parallel_dit.nodes.workflows.convert import PARALLEL, STOCK, Host, parallelise, restore
from comfyui_parallel_dit.nodes.workflows.coverage import verdicts
from comfyui_parallel_dit.nodes.workflows.graph import flatten
from support.comfy import REPOSITORY
from support.templates import every_template

EXAMPLE = REPOSITORY / "example_workflows" / "Wan 2.2 with two models and LoRAs.json"
FLUX = "flux1-dev.safetensors"


def chain(*kinds, file=FLUX):
    """A loader, and nodes that each take the model of the one before."""
    nodes = [
        {"id": at, "type": kind, "inputs": [{"name": "model", "link": at}] * bool(at), "widgets_values": [file]}
        for at, kind in enumerate(kinds)
    ]
    return {"nodes": nodes, "links": [[at, at - 1, 0, at, 0, "MODEL"] for at in range(1, len(kinds))]}


def outline(workflow):
    return {at: (STOCK.get(node.kind, node.kind), node.widgets, node.inputs) for at, node in flatten(workflow).items()}


def test_every_template_keeps_its_nodes_links_and_values_and_comes_back_the_same():
    converted = set()
    for name, template in every_template().items():
        there = parallelise(template)
        assert outline(there.workflow) == outline(template), name
        assert restore(there.workflow).workflow == template, name
        loaders = {id(node.saved): node.kind for node in flatten(there.workflow).values()}.values()
        assert sum(kind in STOCK for kind in loaders) == len(there.changed)
        assert sum(kind in PARALLEL for kind in loaders) <= len(there.kept) and all(each.text for each in there.kept)
        converted |= {name} if there.changed else set()
    assert converted >= {each.name for each in verdicts() if not each.reasons}


@pytest.mark.parametrize(
    ("direction", "workflow", "reason"),
    [
        (parallelise, chain("UNETLoader", file="sd_xl.safetensors"), "not installed, and its name is not"),
        (parallelise, chain("UNETLoader", "CFGNorm", "FluxKVCache"), "not support FluxKVCache with Flux.1"),
        (parallelise, chain("ImageOnlyCheckpointLoader"), "no loader to take its place"),
        (parallelise, chain("VAELoader"), "No model of this workflow"),
        (restore, chain("ParallelDiTLoader", file="flux.gguf"), "neither GGUF"),
        (restore, chain("ParallelDiTLoader", "ParallelDiTStepCache"), "ParallelDiTStepCache needs this loader"),
    ],
)
def test_what_is_left_alone_has_its_reason(direction, workflow, reason):
    result = direction(workflow)
    assert (result.workflow, result.changed) == (workflow, [])
    assert reason in result.kept[0].text


def test_another_packs_node_earns_a_caution_and_no_refusal():
    result = parallelise(chain("UNETLoader", "TheirLoras"), Host(third_party={"TheirLoras"}))
    assert "If TheirLoras changes" in result.changed[0].text


@pytest.mark.parametrize(("second", "changed"), [(FLUX, 1), ("sd_xl.safetensors", 0), (["7", 0], 0)])
def test_a_subgraphs_loader_is_swapped_only_if_every_instances_file_is_supported(second, changed):
    inside = chain("UNETLoader", file="never used") | {"id": "inside"}
    workflow = {"nodes": [{"id": at, "type": "inside"} for at in (1, 2)], "definitions": {"subgraphs": [inside]}}
    prompt = {"1:0": {"inputs": {"unet_name": FLUX}}, "2:0": {"inputs": {"unet_name": second}}}
    result = parallelise(workflow, Host(prompt=prompt))
    assert (len(result.changed), len(result.kept)) == (changed, 1 - changed)


def test_a_config_is_disconnected_for_the_stock_loaders_and_connected_again():
    example = json.loads(EXAMPLE.read_text())
    stock = restore(example)
    assert [each.text for each in stock.changed] == ["Its config was disconnected."] * 3
    assert len(stock.workflow["links"]) == len(example["links"]) - 3
    assert outline(parallelise(stock.workflow).workflow) == outline(example)


def test_subgraphs_that_double_at_each_level_are_converted_up_to_the_limit():
    def nested(depth):
        graphs = [{"id": f"s{at}", "nodes": [{"id": n, "type": f"s{at + 1}"} for n in (1, 2)]} for at in range(depth)]
        subgraphs = [*graphs, chain("UNETLoader") | {"id": f"s{depth}"}]
        return {"nodes": [{"id": 1, "type": "s0"}], "definitions": {"subgraphs": subgraphs}}

    assert len(parallelise(nested(6)).changed) == 1
    with pytest.raises(InputError, match="over 10,000 nodes"):
        parallelise(nested(15))


@pytest.mark.parametrize("path", sorted((REPOSITORY / "tests/saved").glob("*/*.prompt")), ids=lambda each: each.stem)
def test_a_workflow_in_the_apis_format_goes_to_stock_and_back(path):
    ours = json.loads(path.read_text())
    stock = restore(ours)
    assert stock.changed and all(stock.workflow[each.node]["class_type"] in PARALLEL for each in stock.changed)
    assert not any("config" in stock.workflow[each.node]["inputs"] for each in stock.changed)
    assert parallelise(stock.workflow).workflow == ours


def test_an_unsupported_node_is_found_in_the_apis_format_too():
    workflow = {
        "1": {"class_type": "UNETLoader", "inputs": {"unet_name": FLUX}, "_meta": {"title": "Mine"}},
        "2": {"class_type": "FluxKVCache", "inputs": {"model": ["1", 0]}},
    }
    (kept,) = parallelise(workflow).kept
    assert kept.title == "Mine" and "not support FluxKVCache" in kept.text


@pytest.mark.parametrize("data", [{}, {"1": {"inputs": {}}}, {"version": 1}])
def test_what_is_in_neither_format_is_refused(data):
    with pytest.raises(InputError, match="not a workflow in the editor's format or the API's"):
        parallelise(data)
