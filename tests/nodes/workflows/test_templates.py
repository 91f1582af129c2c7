"""`parallel-dit templates`, and the table of models in the docs."""

import json

import pytest

from comfyui_parallel_dit.dist_backend.cli.main import main
from comfyui_parallel_dit.dist_backend.models.families import all_families
from comfyui_parallel_dit.nodes.workflows.coverage import family_of, judge, verdicts
from comfyui_parallel_dit.nodes.workflows.forecast import CLASSES
from comfyui_parallel_dit.nodes.workflows.graph import flatten
from comfyui_parallel_dit.scripts.support_table import table
from support.architectures import ARCHITECTURES
from support.comfy import REPOSITORY
from support.templates import RUNS, WITHOUT_A_TEMPLATE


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
    ("file", "inner", "way", "why", "inferred"),
    [
        ("Flux/flux1-dev-fp8.safetensors", "NAGuidance", "family", "", False),
        ("qwen_image_2.1_bf16.safetensors", "CFGNorm", "family", "", True),
        ("z_image_bf16.safetensors", "NAGuidance", "comfyui", "the node NAGuidance", False),
        ("wan2.1_14B_SCAIL_2.safetensors", "CFGNorm", "comfyui", "the model WAN21_SCAIL2", False),
        ("tomorrows.safetensors", "CFGNorm", "comfyui", "the model tomorrows.safetensors", True),
        ("flux1-dev.ckpt", "CFGNorm", "stock", "pickled", False),
        ("sd_xl_base_1.0.safetensors", "CFGNorm", "stock", "U-Net", False),
    ],
)
def test_a_verdict_has_the_way_and_why_it_is_no_faster_one(file, inner, way, why, inferred):
    verdict = judge("template", 1, nested(file, inner))
    assert (verdict.way, verdict.inferred, bool(verdict.reasons)) == (way, inferred, way == "stock")
    assert why in "".join(verdict.reasons + verdict.beyond_family)


def test_every_class_that_is_not_called_inferred_has_a_tiny_model():
    assert set(CLASSES) <= set(ARCHITECTURES)


def test_qwen_image_21_is_told_from_the_older_model_by_its_files_name():
    files = ("qwen_image_2.1_int8_convrot", "Qwen-Image-2.1", "qwen_image_2512_bf16", "qwen_image_edit_2511")
    assert [family_of(f"{file}.safetensors").name for file in files] == ["Qwen-Image 2.1"] * 2 + ["Qwen-Image"] * 2


def test_templates_that_run_in_parallel_are_97_percent_of_the_usage(tmp_path, capsys):
    assert main(["templates", "--unsupported", "--json", str(tmp_path / "verdicts.json")]) == 0
    found, lines = json.loads((tmp_path / "verdicts.json").read_text()), capsys.readouterr().out.splitlines()
    supported = [each for each in found if not each["reasons"]]
    assert sum(each["usage"] for each in supported) >= 0.97 * sum(each["usage"] for each in found)
    assert lines[-1].startswith(f"{len(supported)} of {len(found)} templates")
    assert sum("  no: " in line for line in lines) == len(found) - len(supported)


def test_a_template_is_run_for_every_family_that_has_one():
    supported = {each.name: each.families for each in verdicts() if each.way == "family"}
    assert {family: supported[name] for family, (name, _) in RUNS.items()} == {family: [family] for family in RUNS}
    used = {family for families in supported.values() for family in families}
    assert {family.name for family in all_families()} - used == set(WITHOUT_A_TEMPLATE)


def test_the_table_in_the_docs_is_the_records():
    assert table() in (REPOSITORY / "docs" / "models.md").read_text(), "run scripts/support_table.py"
