// Drawing the last prompt's report: how it ended, how each model ran, and where the time went.
import { bar, element, muted, row, seconds, section } from "./dom.js";
import { errorCard } from "./errors.js";
import { nameOf, nodeLink, withNodeLinks } from "./graph.js";

const link = (each) => nodeLink(each.node, nameOf(each));

export const leftOut = (way) =>
  Object.entries(way?.left_out ?? {}).map(([name, reason]) => muted(`Left out: ${name}, because ${reason}.`));

function gain({ way, speedup, one_device_seconds_a_step: alone, parallel_seconds_a_step: parallel, workers }, device) {
  if (way.engine === "stock" || workers?.length === 1) {
    return speedup && `The last parallel run took ${seconds(parallel)} a step: ${speedup.toFixed(1)}× this speed.`;
  }
  if (!parallel) return null;
  if (!speedup) return `The gain over one ${device} has not been measured.`;
  return `${speedup.toFixed(1)}× the speed of one ${device}, which took ${seconds(alone)} a step.`;
}

function modelView(model, device) {
  const { way, complete, samplings, steps, seconds_a_step: pace } = model;
  const how = way.engine === "stock" ? "It ran as stock." : model.split?.words.join(" ");
  const fallback = way.reason && [
    element("strong", {}, "This model ran as stock, on one GPU"),
    element("div", {}, `The cause is ${way.reason}.`, way.node && [" It comes from ", withNodeLinks(way.node), "."]),
    complete && muted("The result is the same, but it is no faster."),
  ];
  return element(
    `div.pdit-card.pdit-sampling${fallback ? ".pdit-warning.pdit-stock" : ""}`,
    {},
    element("div", {}, model.model),
    link(model),
    fallback,
    complete && pace && element("strong.pdit-pace", {}, `${seconds(pace)} a step`),
    element("div.pdit-gain", {}, gain(model, device)),
    !fallback && how && muted(how),
    muted(`${steps} step(s)${samplings > 1 ? ` of ${samplings} results` : ""} in ${seconds(model.seconds)}${complete ? "" : ", unfinished"}`),
    model.beside && muted("It was sampled ahead, beside an earlier prompt."),
    leftOut(way),
    complete && model.advice && element("div.pdit-advice", {}, element("strong", {}, "What would help most: "), model.advice),
  );
}

function timeView({ nodes, seconds: total }) {
  const rows = nodes.map((each) => [row(link(each), seconds(each.seconds)), bar(seconds(each.seconds), ["computing", each.seconds / total])]);
  return element("details.pdit-card.pdit-time", {}, element("summary", {}, `Where the ${seconds(total)} went`), rows);
}

/** `timer` is the button that times one device. */
export function promptView(prompt, timer) {
  const { outcome, error, models, timing, device } = prompt;
  timer.textContent = timing.queued ? `Timing one ${device}…` : `Time a few steps on one ${device}`;
  timer.disabled = timing.queued;
  return section(
    "Last prompt",
    error && errorCard(error.message || "It failed.", link(error)),
    outcome === "cancelled" && element("div.pdit-card.pdit-cancelled", { role: "status" }, "It was cancelled."),
    outcome === "success" && !models.length && muted("Nothing was sampled. ComfyUI may have had the result already."),
    models.map((model) => modelView(model, device)),
    timing.possible && timer,
    timing.error && errorCard(timing.error, "The timing failed."),
    prompt.nodes.length > 0 && timeView(prompt),
  );
}
