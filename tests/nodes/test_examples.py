"""The example workflows, and those that releases saved, in the editor. ComfyUI has no flags, and two GPUs."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from playwright.sync_api import sync_playwright

from support import stand_ins
from support.cases import rms_distance
from support.comfy import PACK_FOLDER, REPOSITORY, Server
from support.editor import CHROMIUM, EXAMPLES, FLAGS, PARALLELISE, RESTORE, SMALL, Editor
from support.workflow import host_is_old

pytestmark = [pytest.mark.comfyui, pytest.mark.browser, pytest.mark.slow]

# What each release's editor saved, with the prompt that it made of that. Never change these.
SAVED = sorted((REPOSITORY / "tests" / "saved").glob("*/*.json"))
SIZE = SMALL | {"width": 80, "height": 48, "control_after_generate": "fixed"}


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    with Server(folder, environment={"TEST_AS_IF_FULL_SIZE": "1"}) as server, sync_playwright() as driver:
        stand_ins.write(server)
        yield (editor := Editor(driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS), server))
        assert editor.errors == []


def pictures(server, prompt):
    """What the VAE decodes when the prompt is queued, and when it is queued again."""
    decoder = next(at for at, node in prompt.items() if node["class_type"] == "VAEDecode")
    empty = next(at for at, node in prompt.items() if node["class_type"].startswith("Empty"))
    prompt, results = copy.deepcopy(prompt), []
    prompt["as latent"] = {"class_type": "TestAsLatent", "inputs": {"image": [decoder, 0]}}
    for _ in range(2):
        # An input that the node ignores has ComfyUI sample again, and keep the rest.
        prompt[empty]["inputs"]["again"] = name = server.new_name()
        prompt["save"] = {"class_type": "TestSave", "inputs": {"latent": ["as latent", 0], "name": name}}
        server.finish(server.queue(prompt))
        results.append(server.download(name))
    return results


def in_fp32(prompt):
    prompt = copy.deepcopy(prompt)
    for at, node in list(prompt.items()):
        if node["class_type"] == "UNETLoader":
            prompt[f"{at} loader"] = node
            prompt[at] = {"class_type": "ModelComputeDtype", "inputs": {"model": [f"{at} loader", 0], "dtype": "fp32"}}
        if node["class_type"] == "KSampler" and "flux1-dev" in json.dumps(prompt):
            # This is what bf16 makes of the default, 3.5. That rounding would dwarf all others.
            inputs = {"conditioning": node["inputs"]["positive"], "guidance": 3.504}
            prompt["guidance"], node["inputs"]["positive"] = (
                {"class_type": "FluxGuidance", "inputs": inputs},
                ["guidance", 0],
            )
    return prompt


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_in_the_template_browser_and_gives_stocks_picture(editor, path):
    server, address = editor.server, f"{editor.page.url.split('#')[0]}api/workflow_templates/{PACK_FOLDER}/{path.stem}"
    assert path.stem in server.request("/workflow_templates")[PACK_FOLDER]
    assert editor.page.request.get(f"{address}.jpg").headers["content-type"] == "image/jpeg"
    editor.open(editor.page.request.get(f"{address}.json").json())
    assert editor.page.evaluate("app.canvas.ds.scale") >= 0.75
    editor.screenshot(path.stem)
    editor.type_in(**SIZE)
    editor.choose(RESTORE)
    expected, exact = (pictures(server, each)[1] for each in (editor.prompt(), in_fp32(editor.prompt())))
    assert len(expected[0]) == {"Variations": 4, "Flux": 1}.get(path.stem.split()[0], SIZE["length"])

    editor.choose(PARALLELISE)
    for ours in pictures(server, editor.prompt()):
        # Two runs that each round as stock does are 1.4 times as far from each other as from the exact one.
        assert rms_distance(ours, expected) < 2 * rms_distance(expected, exact) < 0.1 * torch.std(expected[0])
    status = server.status()
    split, workers = status["split"], status["last_run"]["workers"]
    assert (status["transport"], status["way"]["engine"], status["plan"]["automatic"]) == ("nccl", "comfyui", True)
    assert split["teams"] * split["rows"] * split["ring"] * split["ulysses"] == 2, split
    assert [each["device"] for each in status["workers"]] == ["cuda:0", "cuda:1"]
    assert all(each["compute_seconds"] for each in workers)


@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name} {path.stem}")
def test_a_workflow_that_a_release_saved_opens_whole(editor, path):
    if host_is_old():
        pytest.skip("the stock nodes had other inputs before ComfyUI 0.33")
    editor.open(json.loads(path.read_text()))
    then = json.loads(path.with_suffix(".prompt").read_text())
    for _ in ("as it was saved", "as it is saved now"):
        now = editor.prompt()
        assert now.keys() == then.keys()
        for at, node in then.items():
            inputs = {name: each for name, each in node["inputs"].items() if name != "merge_lora"}
            assert now[at]["class_type"] == node["class_type"] and "merge_lora" not in now[at]["inputs"]
            assert {name: now[at]["inputs"].get(name) for name in inputs} == inputs
        editor.open(editor.saved())


@pytest.mark.parametrize("path", [each for each in SAVED if "config" in each.stem], ids=lambda path: path.stem)
def test_a_prompt_that_sets_merge_lora_still_runs(editor, path):
    editor.server.finish(editor.server.queue(json.loads(path.with_suffix(".prompt").read_text())))
    assert editor.server.status()["plan"]["exchange"] == "keys"


def test_the_api_example_saves_a_picture(editor, tmp_path):
    client = [sys.executable, REPOSITORY / "example_workflows" / "api" / "client.py", "a fox", "--size", "32"]
    subprocess.run([*client, "--server", f"http://127.0.0.1:{editor.server.port}"], cwd=tmp_path, check=True)
    assert [path.read_bytes()[1:4] for path in tmp_path.iterdir()] == [b"PNG"]
