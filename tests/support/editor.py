"""ComfyUI's editor in a real Chromium."""

import os
import shutil
from pathlib import Path

from .comfy import PACK_FOLDER, REPOSITORY, wait_until

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# So that nothing that the editor links to is fetched.
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Graph.CanvasInfo": False, "Comfy.Minimap.Visible": False}
PARALLELISE, RESTORE = "Parallelise this workflow", "Use the stock loaders again"
EXAMPLES = sorted((REPOSITORY / "example_workflows").glob("*.json"))
SMALL = {"width": 48, "height": 32, "length": 5, "steps": 4}


class Editor:
    def __init__(self, browser, server):
        self.server, self.errors = server, []
        server.request("/settings", SETTINGS)
        self.page = browser.new_page(viewport={"width": 1440, "height": 900}, reduced_motion="reduce")
        self.page.set_default_timeout(90_000)
        self.page.on("console", self._on_console)
        self.page.on("pageerror", lambda error: self._note(error.stack or error.message))
        self.page.goto(f"http://127.0.0.1:{server.port}")
        self._wait()

    def _on_console(self, message):
        if message.type in ("error", "warning"):
            self._note(f"{message.text} at {message.location['url']}")

    def _note(self, text):
        # The editor asks for a help page in its own language first.
        if not text.endswith("/en.md") and any(ours in text for ours in (PACK_FOLDER, "parallel_dit", "ParallelDiT")):
            self.errors.append(text)

    def _wait(self):
        self.page.wait_for_function(
            "window.app?.extensionManager?.workflow.activeWorkflow && !app.extensionManager.spinner"
        )
        self.page.locator("#splash-loader").wait_for(state="hidden")

    def reload(self):
        self.page.reload()
        self._wait()

    def command(self, name):
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)

    def set(self, setting, value):
        self.page.evaluate("([setting, value]) => app.extensionManager.setting.set(setting, value)", [setting, value])

    def open(self, workflow):
        script = "workflow => app.loadGraphData(workflow, true, true, null, {openSource: 'template'})"
        self.page.evaluate(script, workflow)

    def saved(self):
        return self.page.evaluate("JSON.parse(JSON.stringify(app.rootGraph.serialize()))")

    def prompt(self):
        """What the editor would queue, without the titles."""
        nodes = self.page.evaluate("app.graphToPrompt().then(({output}) => JSON.parse(JSON.stringify(output)))")
        return {at: {"class_type": node.get("class_type"), "inputs": node["inputs"]} for at, node in nodes.items()}

    def type_in(self, **values):
        """Into every node that has such a widget."""
        script = """values => {
            for (const graph of [app.rootGraph, ...app.rootGraph.subgraphs.values()])
                for (const widget of graph.nodes.flatMap(node => node.widgets ?? []))
                    if (widget.name in values) { widget.value = values[widget.name]; widget.callback?.(widget.value); }
        }"""
        self.page.evaluate(script, values)

    def look_at(self, kind):
        script = "kind => { app.canvas.setZoom(1); app.canvas.centerOnNode(app.rootGraph.findNodesByType(kind)[0]); }"
        self.page.evaluate(script, kind)

    def title_of(self, kind):
        """The point of the window at which to drag such a node."""
        script = """kind => {
            const { pos, size } = app.rootGraph.findNodesByType(kind)[0];
            return [...app.canvasPosToClientPos([pos[0] + size[0] / 2, pos[1] - 15])].map(Math.round);
        }"""
        return self.page.evaluate(script, kind)

    def choose(self, label):
        """One of our commands, from the main menu. Returns the text of its toast."""
        self.close_toasts()
        self.page.evaluate("document.querySelector('.pdit-close')?.click()")
        self.menu("Parallel DiT", label)
        toast = self.toast().inner_text()
        self.findings().wait_for()
        return toast

    def menu(self, name, label):
        self.page.locator(".comfy-menu-button-wrapper").click()
        self.page.get_by_role("menuitem", name=name, exact=True).hover()
        self.page.get_by_role("menuitem", name=label).click()

    def findings(self):
        return self.page.locator(".pdit-findings")

    def add(self, kind, title=None):
        """A node that is connected to nothing. Returns its id."""
        script = """([kind, title]) => {
            const node = LiteGraph.createNode(kind, title ?? undefined);
            node.pos = [-400, 420 * app.rootGraph.findNodesByType(kind).length];
            app.rootGraph.add(node);
            return `${node.id}`;
        }"""
        return self.page.evaluate(script, [kind, title])

    def selected(self):
        return self.page.evaluate("[...app.canvas.selectedItems].map(node => node.type)")

    def run(self):
        """Queues the workflow as the user does, and waits for its end."""
        before = len(self.server.request("/history"))
        self.command("Comfy.QueuePrompt")
        wait_until(lambda: len(self.server.request("/history")) > before)

    def is_on_top(self, locator):
        """Whether its middle is in the window, with nothing over it."""
        script = """element => {
            const { x, y, width, height } = element.getBoundingClientRect();
            return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }"""
        return locator.evaluate(script)

    def toast(self):
        return self.page.locator(".p-toast-message").last

    def close_toasts(self):
        self.page.evaluate("document.querySelectorAll('.p-toast-close-button').forEach(button => button.click())")
        self.toast().wait_for(state="detached")

    def sidebar(self):
        panel = self.page.locator(".pdit-panel")
        if not panel.is_visible():
            self.page.locator(".side-bar-button[aria-label='Parallel DiT']").click()
        return panel

    def screenshot(self, name):
        """In both themes, if PARALLEL_DIT_SCREENSHOTS names a folder."""
        if folder := os.environ.get("PARALLEL_DIT_SCREENSHOTS"):
            for theme in ("light", "dark"):
                self.set("Comfy.ColorPalette", theme)
                self.page.wait_for_timeout(700)
                self.page.screenshot(path=Path(folder) / f"{name}-{theme}.png")
