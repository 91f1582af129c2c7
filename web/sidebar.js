// The sidebar tab. It asks for the status once a second, and only while it can be seen.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element, fill, muted, part, section } from "./dom.js";
import { errorCard } from "./errors.js";
import { promptView } from "./last_prompt.js";
import { phaseView } from "./progress.js";
import { ask } from "./server.js";
import { doctorView, modelsView, planView, shownIn, stateView, workersView } from "./status.js";

const TAB = "parallel-dit";
const POLL_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = 5000;

export class Sidebar {
  parts = {
    error: part((text) => section("Last error", errorCard(text))),
    prompt: part((prompt) => promptView(prompt, this.timer)),
    state: part(stateView),
    phase: part(phaseView),
    plan: part(planView),
    workers: part(workersView),
    models: part(modelsView),
  };
  // The answer to the user's last command, and whether it still holds.
  findings = element("div.pdit-part.pdit-findings");
  holds = () => true;
  // The number of the current polling loop. A loop ends when this changes.
  turn = 0;

  constructor(commands) {
    this.release = this.button("Release the workers", () => this.releaseWorkers());
    this.timer = this.button("Time one device", () => ask("time", {}));
    this.doctor = this.button("Run the doctor", () => this.runDoctor());
    const converters = commands.map((command) => this.button(command.label, command.function));
    converters[0].classList.add("pdit-primary");
    const [error, ...others] = Object.values(this.parts).map((each) => each.root);
    this.root = element(
      "div.pdit.pdit-panel",
      {},
      element("h2", {}, "Parallel DiT"),
      element("div.pdit-buttons", {}, converters),
      error,
      this.findings,
      others,
      element("div.pdit-buttons", {}, this.release, this.doctor),
    );
    // What the run shows takes the top.
    api.addEventListener("execution_start", () => fill(this.findings));
  }

  get tab() {
    return {
      id: TAB,
      title: "Parallel DiT",
      label: "Parallel",
      tooltip: "Parallel DiT",
      icon: "pi pi-microchip",
      type: "custom",
      // The editor calls this at each of its own redraws.
      render: (container) => {
        if (this.root.parentNode === container) return;
        container.replaceChildren(this.root);
        this.poll();
      },
      destroy: () => {
        this.turn++;
        this.root.remove();
      },
    };
  }

  /** Opens the tab at its top. */
  reveal() {
    app.extensionManager.sidebarTab.activeSidebarTabId = TAB;
    this.root.scrollIntoView({ block: "start" });
  }

  show(view, holds = () => true) {
    const close = element("button.pdit-close", { type: "button", "aria-label": "Dismiss", click: () => fill(this.findings) }, "×");
    fill(this.findings, close, view);
    this.holds = holds;
    this.reveal();
  }

  button(label, action) {
    const click = async ({ currentTarget: button }) => {
      if (button.ariaBusy) return;
      button.ariaBusy = "true";
      try {
        await action();
      } catch (error) {
        this.show(section(label, errorCard(error.message)));
      }
      button.ariaBusy = null;
      await this.refresh();
    };
    return element("button", { type: "button", click }, label);
  }

  async releaseWorkers() {
    const { state, run } = await ask("status");
    // Otherwise the run would end in an error, or start the workers again at its next step.
    if (run || !["idle", "stopped"].includes(state)) await api.interrupt(null);
    await ask("release", {});
    fill(this.findings);
  }

  async runDoctor() {
    this.show(section("The doctor", muted("Checking the devices, the kernels and the links…")));
    this.show(doctorView(await ask("doctor", {})));
  }

  async refresh() {
    const status = await ask("status", null, { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) }).catch(() => null);
    const data = shownIn(status);
    Object.entries(this.parts).forEach(([name, each]) => each.update(data[name] || null));
    if (!this.holds()) fill(this.findings);
    const { state } = data.state;
    this.release.disabled = !status?.workers.length;
    this.release.title = state === "idle" ? "Ends them, and frees their memory." : "A run that is under way is cancelled.";
    this.doctor.disabled = !["idle", "stopped", "failed"].includes(state);
  }

  async poll() {
    for (const turn = ++this.turn; turn === this.turn; ) {
      if (!document.hidden) await this.refresh();
      await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    }
  }
}
