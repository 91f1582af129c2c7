// An error's first paragraph is its cause and the remedy. Whatever follows is for a bug report.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { ask } from "./server.js";

const TOAST_MILLISECONDS = 4000;
const RELEASED = "The workers were released";
let lastRun = null;
let lastToast = null;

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

/** Short and brief, because toasts lie over the editor's own error card. The sidebar has the rest. */
export function toast(severity, summary, detail) {
  removeToast();
  app.extensionManager.toast.add((lastToast = { severity, summary, detail, life: TOAST_MILLISECONDS }));
}

const removeToast = () => lastToast && app.extensionManager.toast.remove(lastToast);

/** The pool's last error, unless a run has ended since: well, or with an error that never reached the pool. */
export function lastError(ofThePool) {
  if (lastRun) lastRun.ofThePool ??= ofThePool ?? "";
  if (lastRun?.ofThePool !== (ofThePool ?? "")) lastRun = null;
  return lastRun ? lastRun.error : ofThePool;
}

/** Calls `reveal` at each of our errors. The editor itself says only that a node failed, and keeps the message in its log. */
export function watchErrors(reveal) {
  api.addEventListener("execution_success", async () => {
    // Asked for at once, so that a worker which dies later is not taken for old news.
    const ended = (lastRun = { error: null });
    ended.ofThePool = (await ask("status").catch(() => null))?.last_error ?? "";
  });
  api.addEventListener("execution_error", ({ detail }) => {
    removeToast();
    if (!detail.exception_type?.startsWith("parallel_dit.") || detail.exception_message.startsWith(RELEASED)) return;
    lastRun = { error: detail.exception_message };
    reveal();
  });
}
