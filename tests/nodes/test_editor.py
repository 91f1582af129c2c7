"""The editor's extension, in Chromium against a real server."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from comfyui_parallel_dit.nodes.workflows.convert import STOCK
from support import stand_ins
from support.comfy import PACK_FOLDER, REPOSITORY, Server, wait_until
from support.editor import CHROMIUM, FLAGS, PARALLELISE, RESTORE, Editor
from support.faults import Faults
from support.models import write_model
from support.templates import every_template, workflows
from support.workflow import host_is_old

TEMPLATE_PARTS = 20

pytestmark = [pytest.mark.comfyui, pytest.mark.browser, pytest.mark.slow]
expect.set_options(timeout=90_000)

EXAMPLES = sorted((REPOSITORY / "example_workflows").glob("*.json"))
# What each release's examples were, with what the editor made of them. Never change these.
SAVED = sorted((REPOSITORY / "tests" / "saved").glob("*/*.json"))
SMALL = {"width": 48, "height": 32, "length": 5, "steps": 4}
# Its loaders are in a subgraph, and get their files from outside it.
TEMPLATE = "flux_dev_full_text_to_image"
MARKUP = "<img src=x onerror=document.title='ran'>"


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def shared_editor(tmp_path_factory, faults):
    with (
        Server(tmp_path_factory.mktemp("editor"), environment=faults.environment) as server,
        sync_playwright() as driver,
    ):
        stand_ins.write(server)
        write_model("flux_dev", server.models / f"{MARKUP}.safetensors")
        (server.models / f"{MARKUP} cut short.safetensors").write_bytes(b"\x40" + bytes(7) + b"{")
        yield Editor(driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS), server)


@pytest.fixture
def editor(shared_editor, faults):
    faults.clear()
    shared_editor.errors.clear()
    yield shared_editor
    assert shared_editor.errors == []


def as_stock(prompt):
    return {at: node | {"class_type": STOCK.get(node["class_type"], node["class_type"])} for at, node in prompt.items()}


def loaders(editor):
    return sorted(node["class_type"] for node in editor.prompt().values() if node["class_type"] in STOCK)


def graph(saved):
    """Without what the editor works out again at each load: sizes, the order of execution, and a 3D view's camera."""

    def derived(node):
        return {"size": None, "order": None} | ({"properties": None} if "3D" in node["type"] else {})

    graphs = [saved, *saved.get("definitions", {}).get("subgraphs", [])]
    nodes = [{node["id"]: node | derived(node) for node in each["nodes"]} for each in graphs]
    return nodes, [(each["links"], each["groups"], each.get("inputs"), each.get("outputs")) for each in graphs]


def example(start):
    return json.loads(next(path for path in EXAMPLES if path.name.startswith(start)).read_text())


def test_a_stock_template_is_converted_run_cancelled_saved_and_converted_back(editor, faults):
    page, server = editor.page, editor.server
    editor.open(workflows()[TEMPLATE])
    editor.type_in(**SMALL, control_after_generate="fixed")
    before, prompt = editor.saved(), editor.prompt()

    assert "2 loader(s) made parallel" in editor.choose(PARALLELISE)
    assert loaders(editor) == ["ParallelDiTLoader", "ParallelDiTVAELoader"] and as_stock(editor.prompt()) == prompt
    editor.command("Comfy.Undo")
    assert graph(editor.saved()) == graph(before)
    editor.command("Comfy.Redo")

    panel = editor.sidebar()
    expect(panel).to_contain_text("Stopped")
    editor.type_in(steps=500)
    faults.set("spin", "load", rank=None, seconds=0.02)
    page.get_by_test_id("queue-button").click()
    expect(page.locator(".pdit-progress")).to_contain_text("Starting 2 worker(s)")
    editor.screenshot("starting")
    page.locator(".pdit-progress:has(progress[value])", has_text="Loading flux1-dev.safetensors").wait_for()
    expect(panel.locator(".pdit-worker")).to_contain_text(["Computing", re.compile("Computing|Not needed")])
    expect(panel).to_contain_text(re.compile(r"Running.*step\(s\) so far.*The planner chose.*flux1-dev.safetensors"))
    expect(page.locator(".pdit-progress")).to_have_count(0)
    pace = panel.locator(".pdit-state").inner_text()
    expect(panel.locator(".pdit-state")).not_to_have_text(pace, use_inner_text=True)
    editor.screenshot("running")
    editor.command("Comfy.Interrupt")
    expect(panel).to_contain_text("Ready")
    *_, run = server.request("/history").values()
    assert run["status"]["messages"][-1][0] == "execution_interrupted"

    editor.type_in(**SMALL)
    page.evaluate("void app.extensionManager.command.execute('Comfy.SaveWorkflow')")
    page.get_by_role("dialog").get_by_role("textbox").fill("mine")
    page.keyboard.press("Enter")
    file = server.folder / "user" / "default" / "workflows" / "mine.json"
    assert wait_until(lambda: file.exists() and "ParallelDiTLoader" in file.read_text())
    page.wait_for_function("app.extensionManager.workflow.activeWorkflow.filename === 'mine'")
    editor.reload()
    assert len(loaders(editor)) == 2
    assert "2 loader(s) made stock again" in editor.choose(RESTORE)
    assert editor.prompt() == prompt and graph(editor.saved()) == graph(before)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_in_the_template_browser_and_runs(editor, path):
    assert path.stem in editor.server.request("/workflow_templates")[PACK_FOLDER]
    address = f"{editor.page.url.split('#')[0]}api/workflow_templates/{PACK_FOLDER}/{path.stem}"
    assert editor.page.request.get(f"{address}.jpg").headers["content-type"] == "image/jpeg"
    editor.open(editor.page.request.get(f"{address}.json").json())
    editor.type_in(**SMALL)
    editor.server.finish(job := editor.server.queue(editor.prompt()))
    (output,) = editor.server.request(f"/history/{job}")[job]["outputs"].values()
    assert len(output["images"]) == (4 if path.stem.startswith("Variations") else 1)
    assert len(editor.server.status()["workers"]) == 2


@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name} {path.stem}")
def test_a_workflow_that_a_release_saved_opens_whole(editor, path):
    if host_is_old():
        pytest.skip("the stock nodes had other inputs before ComfyUI 0.33")
    editor.open(json.loads(path.read_text()))
    now, then = editor.prompt(), json.loads(path.with_suffix(".prompt").read_text())
    assert now.keys() == then.keys()
    for at, node in then.items():
        assert now[at]["class_type"] == node["class_type"]
        assert {name: now[at]["inputs"].get(name) for name in node["inputs"]} == node["inputs"]


def test_the_api_example_saves_a_picture(editor, tmp_path):
    client = [sys.executable, REPOSITORY / "example_workflows" / "api" / "client.py", "a fox", "--size", "32"]
    subprocess.run([*client, "--server", f"http://127.0.0.1:{editor.server.port}"], cwd=tmp_path, check=True)
    assert [path.read_bytes()[1:4] for path in tmp_path.iterdir()] == [b"PNG"]


def test_the_config_node_draws_its_plan_and_says_at_once_what_does_not_fit(editor):
    editor.open(example("Quantised"))
    editor.look_at("ParallelDiTConfig")
    view = editor.page.locator(".pdit-config")
    expect(view).to_contain_text("Weights1/22/2")
    editor.type_in(ulysses_degree=2, use_cfg_parallel=True)
    expect(view).to_contain_text("Promptpos.pos.neg.neg.Tokens1/22/21/22/2Weights1/22/21/22/2")
    editor.screenshot("config")
    editor.type_in(fsdp_degree=3)
    expect(view.get_by_role("alert")).to_contain_text("fsdp_degree is 3, which does not divide the 4 worker(s)")
    editor.type_in(devices=MARKUP)
    expect(view.get_by_role("alert")).to_contain_text(MARKUP)

    shown = "app.rootGraph.findNodesByType('ParallelDiTConfig')[0].getLayoutWidgets().map(widget => widget.name)"
    assert "devices" in editor.page.evaluate(shown) and "warmup_steps" not in editor.page.evaluate(shown)
    view.get_by_role("button", name="Advanced inputs").click()
    assert "warmup_steps" in editor.page.evaluate(shown)
    editor.screenshot("config-advanced")


def test_a_config_survives_the_way_to_stock_and_back(editor):
    editor.open(example("Wan 2.2"))
    prompt = editor.prompt()
    assert "Its config was disconnected" in editor.choose(RESTORE)
    assert loaders(editor) == []
    editor.choose(PARALLELISE)
    assert editor.prompt() == prompt


def test_markup_in_a_name_or_an_error_is_shown_as_text(editor):
    panel, bad = editor.sidebar(), f"{MARKUP} cut short.safetensors"
    editor.open(workflows()[TEMPLATE])
    editor.type_in(**SMALL, unet_name=bad)
    assert f"({bad})" in editor.choose(PARALLELISE)
    expect(panel).to_contain_text(re.compile(f"Left alone.*{re.escape(bad)}"))
    editor.type_in(unet_name=f"{MARKUP}.safetensors")
    editor.choose(PARALLELISE)
    editor.command("Comfy.QueuePrompt")
    expect(panel.locator(".pdit-model").filter(has_text=MARKUP)).to_have_count(1)
    editor.type_in(unet_name=bad)
    editor.command("Comfy.QueuePrompt")
    expect(panel.get_by_role("alert")).to_contain_text(bad)
    expect(editor.toast()).to_contain_text(bad)
    assert editor.page.locator("img[src=x]").count() == 0 and editor.page.title() != "ran"


def test_the_sidebar_explains_a_failure_and_recovers_from_a_dead_pool_and_a_dead_server(editor, faults):
    panel, server = editor.sidebar(), editor.server
    editor.open(example("Flux"))
    editor.type_in(**SMALL)
    faults.set("raise", "block", rank=0)
    editor.command("Comfy.QueuePrompt")
    expect(editor.toast()).to_contain_text(re.compile("a bug in a block. Queue the prompt again"))
    expect(panel.get_by_role("alert")).to_contain_text(re.compile("Queue the prompt again.*Details.*Traceback"))
    assert "Traceback" not in panel.inner_text() + editor.toast().inner_text()
    editor.screenshot("error")
    faults.clear()

    server.finish(server.queue(editor.prompt()))
    panel.get_by_role("button", name="Run the doctor").click()
    expect(panel).to_contain_text(re.compile(r"The doctor says.*run on the CPU.*To 1: [\d.]+ GB/s"))
    os.kill(server.pids()[1], signal.SIGKILL)
    expect(panel).to_contain_text(re.compile(r"ended with an error.*rank 1 \(cpu\) was killed"))
    editor.screenshot("dead")

    assert editor.errors == []
    server.stop()
    expect(panel).to_contain_text("The server does not answer")
    server.start()
    expect(panel).to_contain_text("Stopped")
    editor.errors[:] = [text for text in editor.errors if "Failed to load resource" not in text]
    editor.command("Comfy.QueuePrompt")
    expect(panel.locator(".pdit-worker")).to_have_count(2)
    panel.get_by_role("button", name="Release the workers").click()
    expect(panel.locator(".pdit-worker")).to_have_count(0)


def test_every_input_has_a_tooltip_and_every_node_a_help_page(editor):
    ours = {
        name: node for name, node in editor.server.request("/object_info").items() if name.startswith("ParallelDiT")
    }
    assert len(ours) == 7
    for name, node in ours.items():
        page = editor.page.request.get(f"http://127.0.0.1:{editor.server.port}/extensions/{PACK_FOLDER}/docs/{name}.md")
        for key, (_, options) in (node["input"].get("required", {}) | node["input"].get("optional", {})).items():
            assert options["tooltip"] and (f"`{key}`" in page.text() or name == "ParallelDiTSampler" or key == "model")


@pytest.mark.rotating("templates in the editor")
@pytest.mark.parametrize("part", range(TEMPLATE_PARTS))
def test_in_the_editor_too_every_template_comes_back_the_same(editor, part):
    for name, template in sorted(every_template().items())[part::TEMPLATE_PARTS]:
        if re.search("UNETLoader|CheckpointLoaderSimple|VAELoader", json.dumps(template)):
            editor.open(template)
            before, prompt = editor.saved(), editor.prompt()
            editor.command("ParallelDiT.Parallelise")
            assert as_stock(editor.prompt()) == prompt, name
            editor.command("ParallelDiT.Restore")
            assert editor.prompt() == prompt and graph(editor.saved()) == graph(before), name
            editor.close_toasts()
