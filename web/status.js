// Drawing the pool's status, and the doctor's report.
import { bar, bytes, element, muted, percent, row, seconds, section } from "./dom.js";
import { leftOut } from "./last_prompt.js";

const STATES = {
  stopped: ["Stopped", "The workers start with the first run that needs them."],
  failed: ["The workers ended with an error", "The next run starts them again."],
  unreachable: ["The server does not answer", "Trying again every second."],
  starting: ["Starting"],
  loading: ["Loading"],
  calibrating: ["Calibrating"],
  running: ["Running"],
  idle: ["Ready"],
};

/** The state to show. The pool reports "idle" between a run's steps too, which is shown as running. */
function stateOf(status) {
  if (!status) return "unreachable";
  if (status.failed) return "failed";
  return status.state === "idle" && status.run ? "running" : status.state;
}

export function stateView({ state, run }) {
  const [name, hint] = STATES[state] ?? [state];
  const pace = run && `${run.steps} step(s) so far, ${seconds(run.seconds_a_step)} each`;
  return element("div.pdit-state", { "data-state": state }, element("strong", {}, name), muted(pace ?? hint));
}

function workerView(worker) {
  const { compute_seconds: computing, wait_seconds: waiting, total_bytes: total } = worker;
  const used = Math.max(worker.peak_bytes ?? 0, worker.weight_bytes);
  const share = computing / (computing + waiting);
  return element(
    "div.pdit-card.pdit-worker",
    {},
    row(element("strong", {}, `${worker.rank} · ${worker.device}${worker.host ? ` on ${worker.host}` : ""}`), worker.name),
    element("div.pdit-muted.pdit-line", { title: worker.place }, worker.place),
    row("Memory", `${bytes(used)}${total ? ` of ${bytes(total)}` : ""}`),
    total && bar(`${percent(used / total)} of the memory at the last peak`, ["used", used / total]),
    worker.kernels?.length > 0 && row("Attention", worker.kernels.join(", ")),
    computing === 0 && muted("Not needed for the last step"),
    computing > 0 && [
      row(`Computing ${percent(share)}`, `waiting ${percent(1 - share)}`),
      bar(`${seconds(computing)} computing and ${seconds(waiting)} waiting`, ["computing", share], ["waiting", 1 - share]),
    ],
  );
}

export const workersView = (workers) => workers.length && section("Workers", workers.map(workerView));

function modelView({ name, family, dtype, weight_bytes: size, placement, patched_weights: patched }) {
  const facts = [
    `${family} in ${dtype}`,
    size ? `${bytes(size)} on the fullest device` : "off the devices",
    size && placement?.text,
    patched && `${patched} weights under a LoRA`,
  ];
  return element("div.pdit-card.pdit-model", {}, element("div", {}, name), muted(facts.filter(Boolean).join(", ")));
}

export const modelsView = (models) => models.length && section("Models", models.map(modelView));

export function planView({ allowed, split, way }) {
  const reason = split && (split.reason ? `The planner chose ${split.reason}.` : "The config leaves one way to split it.");
  const gathers = way?.gathers_in_a_block;
  return section(
    "Plan",
    element(
      "div.pdit-card.pdit-plan",
      {},
      element("div", {}, split ? split.words.join(" ") : "The work is shared out at the model's first step."),
      gathers && muted(`Each worker needs all the tokens ${gathers} time(s) in a block, for ${way.gathered_for.join(", ")}.`),
      leftOut(way),
      element(
        "details",
        {},
        element("summary", {}, "Details"),
        split ? [element("div", {}, `Ran as: ${split.text}`), muted(reason)] : muted(`The config allows ${allowed}.`),
      ),
    ),
  );
}

/** What each part of the sidebar draws. `status` is null if the server does not answer. */
export function shownIn(status) {
  const state = { state: stateOf(status), run: status?.run };
  if (!status) return { state };
  const { way, plan, split, run, phase, models, last_prompt: prompt, last_error: error } = status;
  // A worker's own figures are for its last request, which may be the VAE's or an older prompt's.
  const last = prompt?.models.findLast((model) => model.workers && model.complete);
  const times = (rank) => (last?.workers.length === status.workers.length ? last.workers[rank] : { compute_seconds: null });
  const isPlanCurrent = plan && way?.engine !== "stock" && (run || phase || last);
  const device = prompt?.models.some((model) => model.workers?.[0].device === "cpu") ? "CPU worker" : "GPU";
  return {
    state,
    phase,
    models,
    // One that ended a prompt is in its report.
    error: status.failed && error?.trim() !== prompt?.error?.message && error,
    prompt: !run && prompt && { ...prompt, device },
    plan: isPlanCurrent && { allowed: plan.text, split: split && { ...split, speeds: null }, way: split && way },
    workers: status.workers.map((worker, rank) => ({ ...worker, ...(run ? {} : times(rank)) })),
  };
}

export function doctorView({ versions, workers, advice }) {
  const findings = workers.map((worker, rank) => {
    const kernels = Object.keys(worker.kernels).filter((name) => !worker.kernels[name]);
    const links = worker.bandwidth.map((speed, to) => speed && muted(`To ${to}: ${(speed / 1e9).toFixed(2)} GB/s`));
    return element("div.pdit-card", {}, row(`${rank} · ${worker.device}`, worker.name), muted(`Kernels: ${kernels.join(", ")}`), links);
  });
  return section(
    "The doctor says",
    (advice.length ? advice : ["Nothing needs changing."]).map((text) => element("div.pdit-card.pdit-advice", {}, text)),
    findings,
    element("div.pdit-card", {}, Object.entries(versions).map((pair) => row(...pair))),
  );
}
