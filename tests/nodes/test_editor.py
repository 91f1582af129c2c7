"""The editor's extension, in Chromium against a real server."""

import json
import os
import re
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from comfyui_parallel_dit.dist_backend.utils.system import usable_cores
from comfyui_parallel_dit.nodes.workflows.convert import STOCK
from support import stand_ins
from support.comfy import PACK_FOLDER, Server, wait_until
from support.editor import CHROMIUM, EXAMPLES, FLAGS, PARALLELISE, RESTORE, SMALL, Editor
from support.models import write_model
from support.templates import every_template, workflows

TEMPLATE_PARTS = 20

pytestmark = [pytest.mark.comfyui, pytest.mark.browser, pytest.mark.slow]
expect.set_options(timeout=90_000)

# Its loaders are in a subgraph, and get their files from outside it.
TEMPLATE = "flux_dev_full_text_to_image"
MARKUP = "<img src=x onerror=document.title='ran'>"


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
    """With the stock loaders, and with each Apply Parallel DiT replaced by a link."""
    applied = {
        at: node["inputs"].get("model") for at, node in prompt.items() if node["class_type"] == "ParallelDiTApply"
    }

    def source(value):
        return (
            applied.get(value[0], value) if isinstance(value, list) and value and isinstance(value[0], str) else value
        )

    return {
        at: {
            "class_type": STOCK.get(node["class_type"], node["class_type"]),
            "inputs": {name: source(value) for name, value in node["inputs"].items()},
        }
        for at, node in prompt.items()
        if at not in applied
    }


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

    assert "Parallelised: 2 node(s)" in editor.choose(PARALLELISE)
    assert loaders(editor) == ["ParallelDiTLoader", "ParallelDiTVAELoader"] and as_stock(editor.prompt()) == prompt
    expect(editor.findings().get_by_text("Will run in parallel")).to_be_in_viewport()
    editor.screenshot("converted")
    editor.menu("Edit", "Undo")
    wait_until(lambda: loaders(editor) == [], 10)
    assert graph(editor.saved()) == graph(before)
    editor.menu("Edit", "Redo")
    wait_until(lambda: len(loaders(editor)) == 2, 10)
    editor.menu("Edit", "Undo")
    wait_until(lambda: loaders(editor) == [], 10)
    editor.menu("Edit", "Redo")
    wait_until(lambda: len(loaders(editor)) == 2, 10)

    panel = editor.sidebar()
    expect(panel).to_contain_text("Stopped")
    editor.type_in(steps=500)
    faults.set("spin", "load", rank=None, seconds=0.02)
    page.get_by_test_id("queue-button").click()
    expect(page.locator(".pdit-progress")).to_contain_text("Starting 2 worker(s)")
    editor.screenshot("starting")
    page.locator(".pdit-progress:has(progress[value])", has_text="Loading flux1-dev.safetensors").wait_for()
    expect(panel.locator(".pdit-worker")).to_contain_text(["Computing", re.compile("Computing|Not needed")])
    expect(panel).to_contain_text(
        re.compile(r"Running.*step\(s\) so far.*Ran as.*The planner chose.*flux1-dev.safetensors")
    )
    expect(page.locator(".pdit-progress")).to_have_count(0)
    pace = panel.locator(".pdit-state").inner_text()
    expect(panel.locator(".pdit-state")).not_to_have_text(pace, use_inner_text=True)
    editor.screenshot("running")
    editor.command("Comfy.Interrupt")
    expect(panel).to_contain_text("Ready")
    *_, run = server.request("/history").values()
    assert run["status"]["messages"][-1][0] == "execution_interrupted"
    expect(panel).to_contain_text(re.compile("It was cancelled.*unfinished"))
    expect(panel.locator(".pdit-pace, .pdit-advice")).to_have_count(0)

    editor.type_in(**SMALL)
    page.evaluate("void app.extensionManager.command.execute('Comfy.SaveWorkflow')")
    page.get_by_role("dialog").get_by_role("textbox").fill("mine")
    page.keyboard.press("Enter")
    file = server.folder / "user" / "default" / "workflows" / "mine.json"
    assert wait_until(lambda: file.exists() and "ParallelDiTLoader" in file.read_text())
    page.wait_for_function("app.extensionManager.workflow.activeWorkflow.filename === 'mine'")
    editor.reload()
    assert len(loaders(editor)) == 2
    assert "Stock again: 2 node(s)" in editor.choose(RESTORE)
    assert editor.prompt() == prompt and graph(editor.saved()) == graph(before)


def test_undo_goes_back_past_a_move_and_a_conversion(editor):
    editor.open(workflows()[TEMPLATE])
    editor.choose(PARALLELISE)
    editor.close_toasts()
    editor.look_at("SaveImage")
    x, y = editor.title_of("SaveImage")
    before = graph(editor.saved())
    editor.page.mouse.move(x, y)
    editor.page.mouse.down()
    editor.page.mouse.move(x + 40, y + 40, steps=4)
    editor.page.mouse.up()
    wait_until(lambda: graph(editor.saved()) != before, 10)
    editor.menu("Edit", "Undo")
    wait_until(lambda: graph(editor.saved())[1] == before[1] and editor.title_of("SaveImage") == [x, y], 10)
    editor.menu("Edit", "Undo")
    wait_until(lambda: loaders(editor) == [], 10)


def test_the_config_node_draws_its_plan_and_says_at_once_what_does_not_fit(editor):
    editor.open(example("Quantised"))
    editor.look_at("ParallelDiTConfig")
    view = editor.page.locator(".pdit-config")
    expect(view).to_contain_text("Work1/22/2")
    height = "app.rootGraph.findNodesByType('ParallelDiTConfig')[0].size[1]"
    usual = editor.page.evaluate(height)
    editor.type_in(devices="cpu", ulysses_degree=16)
    expect(view.locator("td")).to_have_count(16)
    assert ("16 CPU workers on" in view.inner_text()) == (usable_cores() < 16)
    editor.page.wait_for_function(f"{height} > {usual}")
    editor.type_in(devices="auto", ulysses_degree=0)
    editor.page.wait_for_function(f"{height} <= {usual}")
    editor.type_in(pipefusion_parallel_degree=2, attn_layer_num_for_pp="20,20")
    expect(view.get_by_role("alert")).to_contain_text(
        re.compile("adds up to 40 blocks, but wan.* has 2. Set it to 1,1")
    )
    editor.type_in(pipefusion_parallel_degree=1, attn_layer_num_for_pp="")
    editor.type_in(devices="cpu", ulysses_degree=4, use_cfg_parallel=True, fsdp_degree=2)
    expect(view.locator("td")).to_have_count(3 * 8)
    assert view.evaluate(
        "view => [view, ...view.querySelectorAll('*')].every(each => each.scrollWidth <= view.clientWidth)"
    )
    editor.screenshot("config")
    editor.type_in(ulysses_degree=2)
    expect(view).to_contain_text("Promptpos.pos.neg.neg.Tokens1/22/21/22/2Weights1/22/21/22/2")
    editor.type_in(fsdp_degree=3)
    expect(view.get_by_role("alert")).to_contain_text("fsdp_degree is 3, but there are 4 worker(s)")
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
    editor.choose(RESTORE)
    expect(editor.findings()).to_contain_text("Its config was disconnected")
    expect(editor.page.locator(".pdit-config")).to_contain_text("Not connected")
    assert loaders(editor) == []
    editor.screenshot("unconnected")
    editor.choose(PARALLELISE)
    assert editor.prompt() == prompt
    expect(editor.page.locator(".pdit-config")).to_contain_text("Work1/22/2")
    expect(editor.page.locator(".pdit-config")).not_to_contain_text("Not connected")

    editor.page.mouse.click(900, 870)
    editor.page.keyboard.press("Control+z")
    wait_until(lambda: loaders(editor) == [], 10)
    expect(editor.findings()).to_be_empty()


def test_converting_again_connects_a_config_and_asks_which_of_two(editor):
    def config():
        return editor.prompt()["2"]["inputs"].get("config")

    editor.open(example("Flux"))
    first = editor.add("ParallelDiTConfig")
    editor.choose(PARALLELISE)
    assert config() == [first, 0]

    editor.open(example("Flux"))
    *_, second = (editor.add("ParallelDiTConfig", title) for title in ("Both cards", MARKUP))
    assert "Which config?" in editor.choose(PARALLELISE) and config() is None
    editor.screenshot("which-config")
    editor.findings().locator(".pdit-choice", has_text=MARKUP).get_by_text("Connect this one").click()
    expect(editor.findings().locator(".pdit-choice")).to_have_count(0)
    assert config() == [second, 0]


def test_a_conversion_says_which_model_will_run_as_stock_and_a_click_selects_it(editor):
    editor.open(workflows()[TEMPLATE])
    editor.type_in(unet_name="old.ckpt")
    editor.choose(PARALLELISE)
    forecast = editor.findings().locator(".pdit-forecast")
    expect(forecast).to_contain_text(re.compile("Will run as stock.*pickle"))
    forecast.get_by_role("button").click()
    wait_until(lambda: editor.selected() in (["UNETLoader"], ["ParallelDiTLoader"]), 10)
    editor.screenshot("forecast")


def test_the_sidebar_shows_a_gain_only_once_it_is_measured_and_then_beside_a_stock_run(editor):
    panel, server = editor.sidebar(), editor.server
    editor.open(example("Quantised"))
    editor.type_in(**SMALL | {"steps": 8, "width": 64}, ulysses_degree=2)
    editor.run()
    card = panel.locator(".pdit-sampling")
    expect(card).to_contain_text(re.compile(r"s a step.*has not been measured.*2 parts.*8 step\(s\).*would help most"))
    expect(panel.locator(".pdit-plan")).to_contain_text(re.compile("cut into 2 parts.*Ran as: Ulysses 2"))
    first = server.status()["last_run"]["workers"][0]
    share = first["compute_seconds"] / (first["compute_seconds"] + first["wait_seconds"])
    expect(panel.locator(".pdit-worker").first).to_contain_text(f"Computing {share:.0%}")
    panel.get_by_text(re.compile("Where the .* went")).click()
    expect(panel.locator(".pdit-time")).to_contain_text("KSampler")

    panel.get_by_role("button", name="Time a few steps on one GPU").click()
    expect(card).to_contain_text(re.compile(r"\d. the speed of one GPU, which took [\d.]+ s a step.*8 step"))
    editor.screenshot("gain")
    editor.choose(RESTORE)
    editor.run()
    expect(card).to_contain_text(re.compile("s a stepThe last parallel run took .*It ran as stock"))
    expect(panel.locator(".pdit-plan, .pdit-stock, .pdit-waiting")).to_have_count(0)


def test_the_sharded_example_runs_on_one_device(editor):
    editor.open(example("Quantised"))
    editor.type_in(**SMALL, devices="0")
    editor.server.finish(editor.server.queue(editor.prompt()))
    expect(editor.sidebar().locator(".pdit-sampling")).to_contain_text("One GPU does all the work")


def test_the_sidebar_warns_of_the_first_of_two_models_and_shows_a_later_error_in_its_place(editor):
    panel = editor.sidebar()
    editor.open(example("Wan 2.2"))
    editor.type_in(**SMALL, devices="0")
    patch = editor.add("TestHoldsLock", MARKUP)
    connect = """id => {
        const [patch, sampler] = [app.rootGraph.getNodeById(id), app.rootGraph.findNodesByType("KSamplerAdvanced")[0]];
        sampler.getInputNode(0).connect(0, patch, 0);
        patch.connect(0, sampler, 0);
    }"""
    editor.page.evaluate(connect, patch)
    editor.run()
    editor.server.request("/parallel_dit/release", {})
    expect(panel).to_contain_text("Stopped")
    expect(panel.locator(".pdit-sampling")).to_contain_text(["high_noise", re.compile("low_noise.*One GPU does all")])
    warning = panel.locator(".pdit-stock")
    expect(warning).to_contain_text(re.compile(rf"as stock.*thread's lock.*{re.escape(MARKUP)} \(node {patch}\).*same"))
    warning.get_by_role("button").last.click()
    assert editor.selected() == ["TestHoldsLock"]
    editor.screenshot("stock")

    # Stock's Wan fails on a latent of another model.
    prompt = editor.prompt()
    empty = next(node for node in prompt.values() if node["class_type"].startswith("Empty"))
    empty |= {"class_type": "EmptyLatentAudio", "inputs": {"seconds": 1, "batch_size": 1}}
    editor.server.queue(prompt)
    expect(panel.get_by_role("alert")).to_contain_text("KSampler")
    expect(panel).not_to_contain_text("The result is the same")


def test_a_help_page_is_not_cut_off(editor):
    editor.open(example("Quantised"))
    editor.look_at("ParallelDiTConfig")
    editor.page.evaluate("app.canvas.selectItems(app.rootGraph.findNodesByType('ParallelDiTConfig'))")
    editor.page.get_by_test_id("info-button").click()
    page = editor.page.locator(".markdown-content", has_text="pipefusion_parallel_degree")
    fits = "page => [page, ...page.querySelectorAll('*')].every(each => each.scrollWidth <= each.clientWidth + 1)"
    editor.screenshot("help")
    assert page.evaluate(fits)
    editor.page.get_by_role("button", name="Toggle properties panel").click()


def test_markup_in_a_name_or_an_error_is_shown_as_text(editor):
    panel, bad = editor.sidebar(), f"{MARKUP} cut short.safetensors"
    editor.open(workflows()[TEMPLATE])
    editor.type_in(**SMALL, unet_name=bad)
    editor.choose(PARALLELISE)
    expect(editor.findings()).to_contain_text(bad)
    editor.type_in(unet_name=f"{MARKUP}.safetensors")
    editor.choose(PARALLELISE)
    editor.command("Comfy.QueuePrompt")
    expect(panel.locator(".pdit-model").filter(has_text=MARKUP)).to_have_count(1)
    editor.type_in(unet_name=bad)
    editor.command("Comfy.QueuePrompt")
    expect(panel.get_by_role("alert")).to_contain_text(bad)
    editor.type_in(unet_name=f"{MARKUP}.safetensors", steps=2)
    editor.run()
    expect(panel.get_by_role("alert")).to_have_count(0)
    assert editor.page.locator("img[src=x]").count() == 0 and editor.page.title() != "ran"


def test_the_sidebar_explains_a_failure_and_recovers_from_a_dead_pool_and_a_dead_server(editor, faults):
    panel, server = editor.sidebar(), editor.server
    editor.open(example("Flux"))
    editor.type_in(**SMALL)
    faults.set("kill", "block", rank=0)
    editor.choose(PARALLELISE)
    editor.page.locator(".side-bar-button[aria-label='Parallel DiT']").click()
    editor.command("Comfy.QueuePrompt")
    alert = panel.get_by_role("alert")
    expect(alert).to_contain_text(re.compile("was killed by SIGKILL.*starts the workers again.*Details"))
    assert "Its last output" not in panel.inner_text() and editor.is_on_top(alert)
    expect(editor.toast()).to_have_count(0, timeout=2000)
    editor.screenshot("error")
    faults.clear()

    server.finish(server.queue(editor.prompt()))
    expect(alert).to_have_count(0)
    assert server.status()["last_error"] is None
    panel.get_by_role("button", name="Run the doctor").click()
    expect(panel).to_contain_text(re.compile(r"The doctor says.*To 1: [\d.]+ GB/s"))
    assert editor.is_on_top(editor.findings().locator(".pdit-advice").first)
    editor.screenshot("doctor")
    os.kill(server.pids()[1], signal.SIGKILL)
    expect(panel).to_contain_text(re.compile(r"rank 1 \(cuda:1\) was killed.*ended with an error", re.DOTALL))
    editor.screenshot("dead")

    assert editor.errors == []
    server.stop()
    expect(panel).to_contain_text("The server does not answer")
    server.start()
    expect(panel).to_contain_text("Stopped")
    editor.errors[:] = [text for text in editor.errors if "Failed to load resource" not in text]
    editor.type_in(steps=5000)
    editor.command("Comfy.QueuePrompt")
    expect(panel).to_contain_text("step(s) so far")
    panel.get_by_role("button", name="Release the workers").click()
    (run,) = wait_until(lambda: server.request("/history")).values()
    assert run["status"]["messages"][-1][0] == "execution_interrupted"
    expect(panel.locator(".pdit-state")).to_contain_text("Stopped")
    expect(panel.locator(".pdit-worker").or_(alert)).to_have_count(0)


def test_every_input_has_a_tooltip_and_every_node_a_help_page(editor):
    ours = {
        name: node for name, node in editor.server.request("/object_info").items() if name.startswith("ParallelDiT")
    }
    assert len(ours) == 11
    for name, node in ours.items():
        page = editor.page.request.get(f"http://127.0.0.1:{editor.server.port}/extensions/{PACK_FOLDER}/docs/{name}.md")
        for key, (_, options) in (node["input"].get("required", {}) | node["input"].get("optional", {})).items():
            assert options["tooltip"] and (f"`{key}`" in page.text() or "Sampler" in name or key == "model")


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
