// One training job: how far it is, its loss, and how it ended.

import { el, muted, stateBadge } from "./dom.js";
import { messageBox, noticeBox, sentence } from "./feedback.js";
import { formatCount, formatNumber, formatShare } from "./format.js";
import { lineChart } from "./line-chart.js";
import { shareOf } from "./model.js";

const MOST_STEP_LOSSES = 1000;

// The server keeps only the latest step's loss, and a long epoch would have nothing to plot.
const stepLosses = new Map();

export function jobView(job, model) {
  const { state, step, steps, version, error } = job;
  const accuracy = job.history.at(-1)?.validation_accuracy ?? null;
  const skipped = Object.entries(job.skipped).map(([name, reason]) => `${name} (${reason})`);
  const progress =
    `From version ${job.base_version} · epoch ${job.epoch} of ${job.epochs} · ` +
    `step ${formatCount(step)} of ${formatCount(steps)}`;
  return [
    el("div", { class: "row" }, stateBadge(state), muted(progress)),
    state === "running" && el("progress", { value: step, max: steps || 1, "aria-label": "Steps" }),
    lossChart(job),
    accuracy !== null && muted(`Validation accuracy: ${formatShare(accuracy)}`),
    version && fate(version, model),
    error && messageBox("bad", sentence(error)),
    ["failed", "cancelled"].includes(state) && muted("This job published no version."),
    skipped.length > 0 && noticeBox(`Not trained: ${skipped.join(", ")}`),
  ];
}

/** The job's own record says only what it made, and not what has become of that. */
function fate(version, model) {
  const made = `Published version ${version}`;
  const share = shareOf(model, version);
  if (share === 100) return messageBox("good", `${made}, which is serving.`);
  if (share > 0) return messageBox("good", `${made}, which gets ${share}% of the requests.`);
  if (model.staged.includes(version)) return messageBox("plain", `${made}, which is staged.`);
  if (model.versions.includes(version))
    return messageBox("plain", `${made}, which is not serving.`);
  return noticeBox(`It made version ${version}, which has since been rolled back or deleted.`);
}

function lossChart(job) {
  const { history } = job;
  const line = (name, kind, key) => ({ name, kind, points: history.map((e) => [e.epoch, e[key]]) });
  const series = [
    line("training", "first", "loss"),
    line("validation", "second", "validation_loss"),
  ];
  const from = history.length < 2 ? 0 : history[0].epoch;
  const sampled = noteStepLoss(job).filter(([epoch]) => epoch >= from);
  if (sampled.length) series.push({ name: "step", kind: "faint", points: sampled });
  const to = Math.max(job.epoch, from + 1);
  const [fromText, toText] = [`epoch ${from}`, `epoch ${to}`];
  return lineChart({ title: "Loss", series, from, to, fromText, toText, format: formatNumber });
}

function noteStepLoss({ job, state, step, steps, epochs, loss }) {
  const earlier = state === "running" ? (stepLosses.get(job) ?? []) : [];
  const latest = state === "running" && loss !== null ? [[(step / steps) * epochs, loss]] : [];
  stepLosses.set(job, [...earlier, ...latest].slice(-MOST_STEP_LOSSES));
  return stepLosses.get(job);
}
