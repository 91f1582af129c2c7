"""`parallel-dit templates`."""

import json

import pytest

from comfyui_parallel_dit.dist_backend.cli.main import main
from comfyui_parallel_dit.nodes.workflows.coverage import judge, verdicts
from comfyui_parallel_dit.nodes.workflows.forecast import model_of
from comfyui_parallel_dit.nodes.workflows.graph import flatten
from support.templates import RUNS


def node(number, kind, link=None, *widgets, **more):
    inputs = [{"name": "model", "link": link}]
    return {"id": number, "type": kind, "inputs": inputs, "widgets_values": list(widgets), **more}


def nested(file, inner, mode=0):
    """A loader, a reroute, `inner` two subgraphs deep, and a sampler."""

    def subgraph(name, content):
        names = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")
        links = [
            dict(zip(names, each, strict=True)) for each in ((1, -10, 0, 1, 0, "MODEL"), (2, 1, 0, -20, 0, "MODEL"))
        ]
        return {"id": name, "inputs": [{"name": "model"}], "nodes": [content], "links": links}

    return {
        "nodes": [
            node(1, "UNETLoader", None, file),
            node(2, "Reroute", 1),
            node(3, "outer", 2, mode=mode),
            node(4, "KSampler", 3),
        ],
        "links": [[at, at, 0, at + 1, 0, "MODEL"] for at in (1, 2, 3)],
        "definitions": {"subgraphs": [subgraph("outer", node(1, "inner", 1)), subgraph("inner", node(1, inner, 1))]},
    }


def test_links_are_followed_through_subgraphs_and_reroutes():
    nodes = flatten(nested("a.safetensors", "CFGNorm", mode=4))
    assert {at: (each.kind, each.is_active, each.inputs.get("model")) for at, each in nodes.items()} == {
        "1": ("UNETLoader", True, None),
        "3:1:1": ("CFGNorm", False, ("MODEL", ("1", 0))),
        "4": ("KSampler", True, ("MODEL", ("3:1:1", 0))),
    }


@pytest.mark.parametrize(
    ("file", "models", "reason", "inferred"),
    [
        ("Flux/flux1-dev-fp8.safetensors", ["Flux.1"], "", False),
        ("qwen_image_2.1_bf16.safetensors", ["Qwen-Image 2.1"], "", True),
        ("wan2.1_14B_SCAIL_2.safetensors", ["WAN21_SCAIL2"], "", False),
        ("tomorrows.safetensors", ["tomorrows.safetensors"], "", True),
        ("flux1-dev.ckpt", [], "pickled", False),
        ("sd_xl_base_1.0.safetensors", ["SDXL"], "", False),
    ],
)
def test_a_verdict_has_the_models_or_why_they_run_as_stock(file, models, reason, inferred):
    verdict = judge("template", 1, nested(file, "CFGNorm"))
    assert (verdict.models, verdict.inferred, bool(verdict.reasons)) == (models, inferred, bool(reason))
    assert reason in "".join(verdict.reasons)


def test_qwen_image_21_is_told_from_the_older_model_by_its_files_name():
    files = ("qwen_image_2.1_int8_convrot", "Qwen-Image-2.1", "qwen_image_2512_bf16", "qwen_image_edit_2511")
    assert [model_of(f"{file}.safetensors") for file in files] == ["Qwen-Image 2.1"] * 2 + ["Qwen-Image"] * 2


def test_templates_that_run_in_parallel_are_97_percent_of_the_usage(tmp_path, capsys):
    assert main(["templates", "--unsupported", "--json", str(tmp_path / "verdicts.json")]) == 0
    found, lines = json.loads((tmp_path / "verdicts.json").read_text()), capsys.readouterr().out.splitlines()
    supported = [each for each in found if not each["reasons"]]
    assert sum(each["usage"] for each in supported) >= 0.97 * sum(each["usage"] for each in found)
    assert lines[-1].startswith(f"{len(supported)} of {len(found)} templates")
    assert sum("  no: " in line for line in lines) == len(found) - len(supported)


def test_each_template_that_the_tests_run_loads_the_model_that_they_say():
    models = {each.name: each.models for each in verdicts()}
    assert {model: models[name] for model, (name, _) in RUNS.items()} == {model: [model] for model in RUNS}
