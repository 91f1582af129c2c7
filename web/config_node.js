// The config node's picture of which device does what. The server validates the config and supplies the data.
import { api } from "../../scripts/api.js";
import { element, fill, muted } from "./dom.js";
import { modelFiles } from "./graph.js";
import { keepSizeOutOfHistory } from "./history.js";
import { ask } from "./server.js";

const SETTLE_MILLISECONDS = 150;
const RETRY_MILLISECONDS = 3000;
const PADDING = 20;
// The devices that fit side by side on a node of the usual width.
const COLUMNS = 4;
const UNCONNECTED =
  "Not connected, so it has no effect. Link it to a loader's config, or choose Parallelise this workflow.";
// For each thing that is shared out: its row's label, and the name of one part where that is not a fraction.
const SHARED = {
  blocks: ["Blocks"],
  batch: ["Batch"],
  prompts: ["Prompt", ["pos.", "neg."]],
  work: ["Work"],
  tokens: ["Tokens"],
  layers: ["Layers"],
  weights: ["Weights"],
};

function picture(workers) {
  const cell = ({ what, part, of }) =>
    element("td", { style: { "--hue": 210 + (360 * part) / of } }, SHARED[what][1]?.[part] ?? `${part + 1}/${of}`);
  const name = (device) => device.replace("cuda:", "GPU ").replace("cpu", "CPU");
  return element(
    "table",
    { "aria-label": "What each device takes" },
    workers[0].machine != null &&
      element("tr", {}, element("th", {}, "Machine"), workers.map(({ machine }) => element("th", {}, `${machine + 1}`))),
    element("tr", {}, element("th"), workers.map(({ device }) => element("th", {}, name(device)))),
    workers[0].parts.map(({ what }, at) =>
      element("tr", {}, element("th", {}, SHARED[what][0]), workers.map(({ parts }) => cell(parts[at]))),
    ),
  );
}

const warningCard = (text) => element("div.pdit-card.pdit-warning", { role: "status" }, text);

function planView({ problem, workers, remarks, warnings }) {
  if (problem) return element("div.pdit-card.pdit-error", { role: "alert" }, problem);
  const rows = workers.flatMap((_, at) => (at % COLUMNS ? [] : [workers.slice(at, at + COLUMNS)]));
  return [warnings.map(warningCard), rows.map(picture), remarks.map((text) => muted(text))];
}

/** The classic canvas takes no notice of an input's `advanced`. It only leaves out what is `hidden`. */
function foldAdvanced(node, widgets, isLinked) {
  for (const widget of widgets.filter((each) => each.options.advanced)) {
    widget.advanced = true;
    Object.defineProperty(widget, "hidden", { get: () => !node.showAdvanced && !isLinked(widget), set() {} });
  }
}

export function explainConfig(node) {
  const widgets = [...node.widgets];
  const isLinked = (widget) => node.inputs.some((input) => input.widget?.name === widget.name && input.link != null);
  const fit = () => node.setSize([node.size[0], node.computeSize()[1]]);
  const toggle = element("button.pdit-more", { type: "button", click: () => (node.toggleAdvanced(), fit()) }, "Advanced inputs");
  const view = element("div.pdit-part");
  const warning = element("div.pdit-part");
  const content = element("div.pdit-part", {}, toggle, warning, view);
  let height = 110;
  const root = element("div.pdit.pdit-config", {}, content);
  // This widget comes last and saves no value, so it does not shift the inputs' saved values.
  node.addDOMWidget("plan", "parallel_dit_plan", root, { serialize: false, getMinHeight: () => height }).serialize = false;
  foldAdvanced(node, widgets, isLinked);
  node.setSize([320, node.computeSize()[1]]);
  const observer = new ResizeObserver(() => {
    if (!content.offsetHeight || !node.graph) return;
    height = content.offsetHeight + PADDING;
    fit();
    keepSizeOutOfHistory(node);
    node.setDirtyCanvas(true, true);
  });

  let timer;
  let latest = 0;
  let models = [];
  async function explain() {
    const turn = ++latest;
    fill(warning, !node.outputs[0].links?.length && warningCard(UNCONNECTED));
    const linked = widgets.find(isLinked);
    const values = Object.fromEntries(widgets.map((widget) => [widget.name, widget.value]));
    models = modelFiles(node);
    const shown = linked
      ? muted(`${linked.name} comes from a link, so the degrees are checked when the workflow runs.`)
      : await ask("plan", { ...values, models }).then(planView, (error) => (later(RETRY_MILLISECONDS), muted(error.message)));
    if (turn === latest) fill(view, shown);
  }
  function later(milliseconds = SETTLE_MILLISECONDS) {
    clearTimeout(timer);
    timer = setTimeout(() => node.graph && explain(), milliseconds);
  }

  const after = (owner, hook, action) => {
    const before = owner[hook];
    owner[hook] = function (...parameters) {
      const result = before?.apply(this, parameters);
      action();
      return result;
    };
  };
  widgets.forEach((widget) => after(widget, "callback", later));
  ["onConfigure", "onConnectionsChange"].forEach((hook) => after(node, hook, later));
  const followModels = () => node.graph && `${modelFiles(node)}` !== `${models}` && later();
  after(node, "onAdded", () => (observer.observe(content), api.addEventListener("graphChanged", followModels), later()));
  after(node, "onRemoved", () => (observer.disconnect(), api.removeEventListener("graphChanged", followModels), clearTimeout(timer)));
}
