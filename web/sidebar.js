// The sidebar tab. It asks for the status once a second, and only while it can be seen.
import { lastReport, reportView } from "./convert.js";
import { element, fill, muted, part, section } from "./dom.js";
import { errorCard, lastError } from "./errors.js";
import { phaseView } from "./progress.js";
import { ask } from "./server.js";
import { doctorView, modelsView, planView, stateOf, stateView, workersView } from "./status.js";

const POLL_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = 5000;

class Panel {
  parts = {
    state: part(stateView),
    phase: part(phaseView),
    error: part((text) => section("Last error", errorCard(text))),
    workers: part(workersView),
    plan: part(planView),
    models: part(modelsView),
  };
  report = part(reportView);
  outcome = element("div.pdit-part");
  // The number of the current polling loop. A loop ends when this changes.
  turn = 0;

  constructor(commands) {
    this.release = this.button("Release the workers", () => this.releaseWorkers());
    this.doctor = this.button("Run the doctor", () => this.runDoctor());
    this.converters = commands.map((command) => this.button(command.label, command.function));
    this.converters[0].classList.add("pdit-primary");
    this.root = element(
      "div.pdit.pdit-panel",
      {},
      element("h2", {}, "Parallel DiT"),
      element("div.pdit-buttons", {}, this.converters),
      Object.values(this.parts).map((each) => each.root),
      element("div.pdit-buttons", {}, this.release, this.doctor),
      this.outcome,
      this.report.root,
    );
  }

  button(label, action) {
    const click = async ({ currentTarget: button }) => {
      if (button.ariaBusy) return;
      button.ariaBusy = "true";
      try {
        await action();
      } catch (error) {
        fill(this.outcome, errorCard(error.message));
      }
      button.ariaBusy = null;
      await this.refresh();
    };
    return element("button", { type: "button", click }, label);
  }

  async releaseWorkers() {
    await ask("release", {});
    fill(this.outcome);
  }

  async runDoctor() {
    fill(this.outcome, muted("Checking the devices, the kernels and the links…"));
    fill(this.outcome, doctorView(await ask("doctor", {})));
  }

  async refresh() {
    const status = await ask("status", null, { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) }).catch(() => null);
    const state = stateOf(status);
    const data = {
      ...status,
      state: { state, run: status?.run },
      error: status && lastError(status.last_error),
      plan: status?.plan && { text: status.plan.text, split: status.split },
    };
    Object.entries(this.parts).forEach(([name, each]) => each.update(data[name] ?? null));
    this.report.update(lastReport());
    this.release.disabled = !status?.workers.length;
    this.release.title = state === "idle" ? "Ends them, and frees their memory." : "A run that is under way will fail.";
    this.doctor.disabled = !["idle", "stopped", "failed"].includes(state);
  }

  async poll() {
    for (const turn = ++this.turn; turn === this.turn; ) {
      if (!document.hidden) await this.refresh();
      await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    }
  }
}

export function sidebarTab(commands) {
  const panel = new Panel(commands);
  return {
    id: "parallel-dit",
    title: "Parallel DiT",
    label: "Parallel",
    tooltip: "Parallel DiT",
    icon: "pi pi-microchip",
    type: "custom",
    // The editor calls this at each of its own redraws.
    render(container) {
      if (panel.root.parentNode === container) return;
      container.replaceChildren(panel.root);
      panel.poll();
    },
    destroy() {
      panel.turn++;
      panel.root.remove();
    },
  };
}
