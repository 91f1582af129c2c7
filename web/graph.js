// Finding the user's nodes in the editor.
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";

export const nextFrame = () => new Promise(requestAnimationFrame);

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

/** The files of the models that a config node is linked to, as far as the nodes' own values show them. */
export function modelFiles(config) {
  const fileOf = (node, seen = new Set()) => {
    if (!node || seen.has(node)) return [];
    seen.add(node);
    const own = node.widgets?.find(({ name }) => name === "unet_name" || name === "ckpt_name");
    if (own) return [own.value];
    if (node.subgraph) return node.subgraph.nodes.filter(({ type }) => type.startsWith("ParallelDiT")).flatMap((each) => fileOf(each, seen));
    const slot = node.inputs.findIndex(({ type }) => type === "MODEL" || type === "*");
    return slot < 0 ? [] : fileOf(node.getInputNode(slot), seen);
  };
  return (config.getOutputNodes(0) ?? []).flatMap((node) => fileOf(node));
}
