"""ComfyUI's editor in a real Chromium."""

import os
import shutil
from pathlib import Path

from .comfy import PACK_FOLDER

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# So that nothing that the editor links to is fetched.
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Graph.CanvasInfo": False, "Comfy.Minimap.Visible": False}
PARALLELISE, RESTORE = "Parallelise this workflow", "Use the stock loaders again"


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
        if any(ours in text for ours in (PACK_FOLDER, "parallel_dit", "ParallelDiT")):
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

    def choose(self, label):
        """One of our commands, from the main menu. Returns the text of its toast."""
        self.close_toasts()
        self.page.locator(".comfy-menu-button-wrapper").click()
        self.page.get_by_role("menuitem", name="Parallel DiT").hover()
        self.page.get_by_role("menuitem", name=label).click()
        return self.toast().inner_text()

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
