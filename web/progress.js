// Starting, loading and compiling happen inside a sampler's first step, where its own bar stands still.
import { api } from "../../scripts/api.js";
import { element, part } from "./dom.js";

export function phaseView({ text, share }) {
  return [element("div", {}, text), element("progress", { max: 1, value: share, "aria-label": text })];
}

export function showProgress() {
  const { root, update } = part((phase) => element("div.pdit.pdit-progress", { role: "status" }, phaseView(phase)));
  document.body.append(root);
  api.addEventListener("parallel_dit.phase", ({ detail }) => update(detail.phase));
  api.addEventListener("reconnecting", () => update(null));
}
