// An error's first paragraph is its cause and the remedy. Whatever follows is for a bug report.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";

const TOAST_MILLISECONDS = 4000;
let lastToast = null;

function split(text) {
  const [summary, ...rest] = text.trim().split("\n\n");
  return [summary, rest.join("\n\n")];
}

export function errorCard(text, heading) {
  const [summary, details] = split(text);
  return element(
    "div.pdit-card.pdit-error",
    { role: "alert" },
    heading && element("div", {}, heading),
    element("div", {}, summary),
    details && element("details", {}, element("summary", {}, "Details"), element("pre", {}, details)),
  );
}

/** Short and brief, because toasts lie over the editor's own error card. The sidebar has the rest. */
export function toast(severity, summary, detail) {
  removeToast();
  app.extensionManager.toast.add((lastToast = { severity, summary, detail, life: TOAST_MILLISECONDS }));
}

const removeToast = () => lastToast && app.extensionManager.toast.remove(lastToast);

/** Calls `reveal` at each of our errors. The editor itself says only that a node failed, and keeps the message in its log. */
export function watchErrors(reveal) {
  api.addEventListener("execution_error", ({ detail }) => {
    removeToast();
    if (detail.exception_type?.startsWith("parallel_dit.")) reveal();
  });
}
