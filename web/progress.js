// A progress bar for starting, loading and compiling. They happen in a sampler's first step, while its bar stands still.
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
