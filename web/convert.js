// The commands that make a workflow parallel, and stock again. The server decides what changes, since it can read the models' files.
import { app } from "../../scripts/app.js";
import { element, muted, section } from "./dom.js";
import { errorCard, toast } from "./errors.js";
import { nameOf, nodeLink } from "./graph.js";
import { activeWorkflow, applyAsOneStep } from "./history.js";
import { ask } from "./server.js";

let isBusy = false;

/** `show` is given a view of what was done, or of why nothing was. `config` answers the question of which to connect. */
export async function convert(to, show, config) {
  if (isBusy) return;
  isBusy = true;
  document.body.classList.add("pdit-busy");
  try {
    const report = await swap(to, config);
    announce(to, report);
    show(reportView(report, (chosen) => convert(to, show, chosen)));
  } catch (error) {
    show(section("Nothing was changed", errorCard(error.message)));
  } finally {
    isBusy = false;
    document.body.classList.remove("pdit-busy");
  }
}

async function swap(to, config) {
  const active = activeWorkflow();
  const history = active.changeTracker;
  const current = () => {
    (history.captureCanvasState ?? history.checkState).call(history);
    return JSON.stringify(history.activeState);
  };
  const { output } = await app.graphToPrompt();
  const before = current();
  const { workflow, ...report } = await ask("convert", { to, workflow: JSON.parse(before), prompt: output, config });
  if (active !== activeWorkflow() || current() !== before) {
    throw new Error("The workflow changed while it was being converted, so it was left as it is. Try again.");
  }
  if (report.changed.length) await applyAsOneStep(workflow);
  return report;
}

// A muted or bypassed loader is reported too, but will not run.
const isActive = (model) => model.active !== false;

function announce(to, { changed, models = [], configs = [] }) {
  const asStock = models.filter((each) => isActive(each) && !each.parallel).length;
  if (configs.length) toast("warn", "Which config?", "Choose one in the sidebar.");
  else if (!changed.length) toast("info", "Nothing was changed");
  else if (to === "stock") toast("success", `Stock again: ${changed.length} node(s) changed`, "Undo takes it back in one step.");
  else {
    const detail = asStock ? `${asStock} model(s) will run as stock.` : "Undo takes it back in one step.";
    toast(asStock ? "warn" : "success", `Parallelised: ${changed.length} node(s) changed`, detail);
  }
}

function reportView({ changed, kept, models = [], configs = [] }, connect) {
  const list = (title, items, draw) => items.length && section(title, items.map(draw));
  const link = (each) => nodeLink(each.node, nameOf(each));
  const remark = (each) => element("div.pdit-card", {}, link(each), each.file && muted(each.file), each.text && muted(each.text));
  const forecast = (each) =>
    element(
      `div.pdit-card.pdit-forecast${each.parallel ? "" : ".pdit-warning"}`,
      {},
      link(each),
      each.file && muted(each.file),
      element("strong", {}, each.parallel ? "Will run in parallel" : "Will run as stock, on one GPU"),
      each.reason && element("div", {}, each.reason),
      each.note && muted(each.note),
    );
  const choice = (each) =>
    element(
      "div.pdit-card.pdit-warning.pdit-choice",
      {},
      link(each),
      element("button", { type: "button", click: () => connect(each.node) }, "Connect this one"),
    );
  const lists = [
    list("Which config should the models use?", configs, choice),
    list("What will happen", models.filter(isActive), forecast),
    list("Left alone", kept, remark),
    list("Changed", changed, remark),
  ];
  return lists.some(Boolean) ? lists : section("Nothing was changed", muted("This workflow has no loader to swap."));
}
