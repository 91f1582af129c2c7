"""`parallel-dit plan`, for a list of cards and for a workflow."""

import json
import re
import struct

import pytest

from comfyui_parallel_dit.dist_backend.cli.cards import read_cards
from comfyui_parallel_dit.dist_backend.cli.main import main
from comfyui_parallel_dit.nodes.workflows.needs import needs_of
from support.comfy import REPOSITORY

WIDTH = 5120
WAN_22 = next((REPOSITORY / "example_workflows").glob("*2.2*.json"), None) or next(
    (REPOSITORY / "example_workflows").glob("*22*.json")
)


def write_sparse(path, shapes):
    """A file of fp8 weights that takes no room on the disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "F8_E4M3", "shape": shape, "data_offsets": [end, end := end + shape[0] * shape[1]]}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text := json.dumps(header).encode())) + text)
        file.truncate(file.tell() + end)


@pytest.fixture(scope="module")
def comfyui(tmp_path_factory):
    """With the files of the Wan 2.2 example, at their real sizes."""
    models, needs = tmp_path_factory.mktemp("comfyui") / "models", needs_of(json.loads(WAN_22.read_bytes()))
    layers = {f"{kind}_attn.{name}": (WIDTH, WIDTH) for kind in ("self", "cross") for name in "qkvo"}
    layers |= {"ffn.0": (13824, WIDTH), "ffn.2": (WIDTH, 13824)}
    for name in needs.models:
        shapes = {f"blocks.{at}.{layer}.weight": shape for at in range(40) for layer, shape in layers.items()}
        write_sparse(models / "diffusion_models" / name, shapes)
    write_sparse(models / "text_encoders" / needs.encoders[0], {"all": (6700, 10**6)})
    write_sparse(models / "vae" / needs.vaes[0], {"all": (250, 10**6)})
    return models.parent


def plan(capsys, comfyui, *words):
    code = main(["plan", *map(str, words), "--comfyui", str(comfyui)])
    return code, "".join(capsys.readouterr())


def row(printed, title):
    return [
        int(each.replace(",", "")) for each in re.findall(r"([\d,]+) MB", re.search(rf"(?m)^ +{title}.*", printed)[0])
    ]


def test_it_says_where_a_workflows_models_go_and_what_the_second_card_gains(capsys, comfyui):
    code, printed = plan(
        capsys, comfyui, WAN_22, "--cards", "3090", "3090", "--width", 640, "--height", 480, "--frames", 17
    )
    assert code == 0 and "SIMULATED" in printed and "640 x 480, 17 frame(s)" in printed
    assert row(printed, "text encoder") == [6700, 0] and "It all stays loaded." in printed
    sizes = [
        row(printed, title) for title in ("wan2.2_t2v_high", "wan2.2_t2v_low", "activations", "text encoder", "VAE")
    ]
    assert all(sum(each) <= room for *each, room in zip(*sizes, row(printed, "room"), strict=True))
    assert 1.5 < float(re.search(r"Predicted gain over cuda:0 \(rtx3090, 24 GB\) alone: (\S+)", printed)[1]) <= 2


def test_a_slow_small_card_is_not_said_to_help(capsys, comfyui):
    model = needs_of(json.loads(WAN_22.read_bytes())).models[0]
    code, printed = plan(capsys, comfyui, model, "--cards", "3060:6,5090", "--width", 256, "--height", 256)
    assert code == 0 and "on worker 1 alone" in printed
    assert "over cuda:1 (rtx5090, 32 GB) alone: 1.00 times. So the others do not" in printed


@pytest.mark.parametrize("path", sorted((REPOSITORY / "tests" / "saved").rglob("*.prompt")), ids=lambda path: path.stem)
def test_both_formats_of_a_workflow_need_the_same(path):
    by_api, by_editor = (needs_of(json.loads(each.read_bytes())) for each in (path, path.with_suffix(".json")))
    assert by_api.models and by_api.encoders and {"width", "height"} <= by_api.sizes.keys()
    assert [sorted(each) for each in by_api[:3]] == [sorted(each) for each in by_editor[:3]]
    assert by_api.sizes == by_editor.sizes


@pytest.mark.parametrize(
    "words",
    [
        ["4090,3060:8"],
        ["4090:24", "3060:8"],
        ["RTX 4090 + NVIDIA GeForce RTX 3060 8GB"],
        ["rtx4090=24gb;", "rtx-3060: 8 GB"],
        ["1x 4090\uff0c3060:8,"],
    ],
)
def test_cards_are_read_as_people_write_them(words):
    assert read_cards(words) == [("rtx4090", 24), ("rtx3060", 8)]
    assert read_cards(["2x4060 Ti"]) == [("rtx4060ti", 16)] * 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([WAN_22, "--cards", "4090,1080"], "'1080', which is no known card.*3060:8"),
        ([WAN_22, "--cards", "4090:0"], "no memory"),
        ([WAN_22, "--cards", "99x4090"], "names 99 cards"),
        ([REPOSITORY / "tests" / "recorded" / "sd35.json", "--cards", "4090"], "not a workflow"),
    ],
)
def test_bad_input_is_named(capsys, comfyui, words, message):
    code, printed = plan(capsys, comfyui, *words)
    assert code == 1 and re.search(message, printed)
