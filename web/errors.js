// An error's first paragraph is its cause and the remedy. Whatever follows is for a bug report.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";

const TOAST_MILLISECONDS = 20000;
let lastOfARun = null;

function split(text) {
  const [summary, ...rest] = text.trim().split("\n\n");
  return [summary, rest.join("\n\n")];
}

export function errorCard(text) {
  const [summary, details] = split(text);
  return element(
    "div.pdit-card.pdit-error",
    { role: "alert" },
    element("div", {}, summary),
    details && element("details", {}, element("summary", {}, "Details"), element("pre", {}, details)),
  );
}

export function toast(severity, summary, detail) {
  app.extensionManager.toast.add({ severity, summary, detail, life: severity === "success" ? 5000 : TOAST_MILLISECONDS });
}

export const toastError = (text) => toast("error", "Parallel DiT", split(text)[0]);

/** The pool's last error, or a later one that never reached the pool, such as a loader's refusal. */
export function lastError(ofThePool) {
  if (lastOfARun) lastOfARun.ofThePool ??= ofThePool ?? "";
  return lastOfARun?.ofThePool === (ofThePool ?? "") ? lastOfARun.text : ofThePool;
}

/** Shows our errors as toasts. The editor itself says only that a node failed, and keeps the message in its log. */
export function watchErrors() {
  api.addEventListener("execution_error", ({ detail }) => {
    if (!detail.exception_type?.startsWith("parallel_dit.")) return;
    lastOfARun = { text: detail.exception_message };
    toastError(detail.exception_message);
  });
}
