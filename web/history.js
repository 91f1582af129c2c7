// Keeping the editor's undo history true to the canvas.
// The editor takes any difference between the canvas and its stored state for an edit, and spends the next undo on it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { nextFrame } from "./graph.js";

export const activeWorkflow = () => app.extensionManager.workflow.activeWorkflow;
const converted = new WeakSet();

/** Returns a test of whether this workflow is still the open one, with nothing undone that has been done so far. */
export function untilUndone() {
  const workflow = activeWorkflow();
  const steps = workflow.changeTracker.undoQueue.length;
  return () => workflow === activeWorkflow() && workflow.changeTracker.undoQueue.length >= steps;
}

/** Applying it as a redo makes it one undo step, and keeps the tab, the view and the open subgraph. */
export async function applyAsOneStep(workflow) {
  const history = activeWorkflow().changeTracker;
  converted.add(history);
  history.redoQueue = [workflow];
  await history.redo();
}

/** The editor fills in sizes, orders and the shapes of slots as it loads and draws a state. Those are no edits. */
export function settleRestoredStates() {
  api.addEventListener("graphChanged", async () => {
    const history = activeWorkflow()?.changeTracker;
    if (!history?._restoringState) return;
    if (!converted.has(history) && !JSON.stringify(history.activeState).includes('"ParallelDiT')) return;
    const adopt = () => (history.activeState = JSON.parse(JSON.stringify(app.rootGraph.serialize())));
    const adopted = adopt();
    await nextFrame().then(nextFrame);
    if (history === activeWorkflow()?.changeTracker && history.activeState === adopted && !history._restoringState) adopt();
  });
}

/** For a size that a node gave itself. */
export function keepSizeOutOfHistory(node) {
  const state = activeWorkflow()?.changeTracker?.activeState;
  const graph = node.graph.isRootGraph ? state : state?.definitions?.subgraphs?.find(({ id }) => id === node.graph.id);
  const saved = graph?.nodes?.find(({ id, type }) => `${id}` === `${node.id}` && type === node.type);
  if (saved) saved.size = [...node.size];
}
