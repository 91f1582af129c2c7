// Finding the user's nodes in the editor, and keeping its undo history true to the canvas.
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";

export const activeWorkflow = () => app.extensionManager.workflow.activeWorkflow;
export const nextFrame = () => new Promise(requestAnimationFrame);

/** Returns a test of whether this workflow is still the open one, with nothing undone that has been done so far. */
export function untilUndone() {
  const workflow = activeWorkflow();
  const steps = workflow.changeTracker.undoQueue.length;
  return () => workflow === activeWorkflow() && workflow.changeTracker.undoQueue.length >= steps;
}

/** `id` is as a prompt has it: "12", or "7:3" for node 3 of the subgraph that node 7 stands for. */
function findNode(id) {
  return String(id)
    .split(":")
    .reduce((outer, each) => outer?.subgraph?.getNodeById(each), { subgraph: app.rootGraph });
}

/** A node by the title that the editor shows. The server's `title` serves if the node has gone. */
export const nameOf = ({ node, title }) => `${findNode(node)?.title ?? title} #${node}`;

async function select(id) {
  const node = findNode(id);
  if (!node) return;
  if (app.canvas.graph !== node.graph) {
    app.canvas.subgraph = node.graph.isRootGraph ? undefined : node.graph;
    app.canvas.setGraph(node.graph);
    // The editor first restores the view that this graph last had.
    await nextFrame().then(nextFrame);
  }
  app.canvas.selectItems([node]);
  app.canvas.centerOnNode(node);
}

export function nodeLink(id, text) {
  return element("button.pdit-link", { type: "button", title: "Show this node", click: () => select(id) }, text);
}

/** The server's text, with each "Title (node 4)" of its list made a link. */
export function withNodeLinks(text) {
  return text.split(/(?<=\(node [^()]+\))( or )/).map((piece) => {
    const id = piece.match(/\(node ([^()]+)\)$/)?.[1];
    return id ? nodeLink(id, piece) : piece;
  });
}

/** The editor would take a size that a node gave itself for an edit, and spend the next undo on it. */
export function keepSizeOutOfHistory(node) {
  const state = activeWorkflow()?.changeTracker?.activeState;
  const graph = node.graph.isRootGraph ? state : state?.definitions?.subgraphs?.find(({ id }) => id === node.graph.id);
  const saved = graph?.nodes?.find(({ id, type }) => `${id}` === `${node.id}` && type === node.type);
  if (saved) saved.size = [...node.size];
}
