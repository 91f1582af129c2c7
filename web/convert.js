// The commands that swap a workflow's loaders for ours, and back. The server decides what is swapped, since it can read the models' files.
import { app } from "../../scripts/app.js";
import { element, muted, section } from "./dom.js";
import { toast, toastError } from "./errors.js";
import { ask } from "./server.js";

let report = null;
let isBusy = false;

/** What the last conversion did, while its workflow is the one that is open. */
export const lastReport = () => (report?.workflow === app.extensionManager.workflow.activeWorkflow ? report.data : null);

const named = ({ title, node, file }) => `${title} #${node}${file && ` (${file})`}`;

export function reportView({ changed, kept }) {
  const list = (title, remarks) =>
    remarks.length && section(title, remarks.map((each) => element("div.pdit-card", {}, named(each), each.text && muted(each.text))));
  return [list("Swapped", changed), list("Left alone", kept)];
}

export async function convert(to) {
  if (isBusy) return;
  isBusy = true;
  document.body.classList.add("pdit-busy");
  try {
    announce(to, await swap(to));
  } catch (error) {
    toastError(error.message);
  } finally {
    isBusy = false;
    document.body.classList.remove("pdit-busy");
  }
}

async function swap(to) {
  const active = app.extensionManager.workflow.activeWorkflow;
  const history = active.changeTracker;
  const current = () => {
    (history.captureCanvasState ?? history.checkState).call(history);
    return JSON.stringify(history.activeState);
  };
  const { output } = await app.graphToPrompt();
  const before = current();
  const { workflow, ...data } = await ask("convert", { to, workflow: JSON.parse(before), prompt: output });
  if (active !== app.extensionManager.workflow.activeWorkflow || current() !== before) {
    throw new Error("The workflow changed while it was being converted, so it was left as it is. Try again.");
  }
  if (data.changed.length) {
    // Applying the result as a redo makes it one undo step, and keeps the tab, the view and the open subgraph.
    history.redoQueue = [workflow];
    await history.redo();
  }
  report = { workflow: active, data };
  return data;
}

function announce(to, { changed, kept }) {
  const lines = [
    ...changed.filter((each) => each.text).map((each) => `${named(each)}: ${each.text}`),
    ...kept.map((each) => `Left alone: ${named(each)}. ${each.text}`),
  ];
  if (changed.length) {
    const summary = `${changed.length} loader(s) ${to === "parallel" ? "made parallel" : "made stock again"}`;
    toast(lines.length ? "warn" : "success", summary, lines.join("\n\n") || "Undo takes it back in one step.");
  } else {
    const none = `This workflow has no ${to === "parallel" ? "stock model" : "Parallel DiT"} loader.`;
    toast("info", "Nothing was changed", lines.join("\n\n") || none);
  }
}
