// Each version's requests, errors and latency, side by side.

import { el, fill, muted } from "./dom.js";
import { formatCount, formatSeconds, formatShare, formatSpan } from "./format.js";
import { ageOf, formatBound, liveChart } from "./live-chart.js";
import { figuresOf, intervalsOf } from "./metrics.js";
import { candidates, defaultVersion } from "./model.js";
import { refill, sheet } from "./sheet.js";

const COLUMNS = ["Version", "Requests", "Errors", "Mean", "p95"];
const COLOURS = ["first", "second", "third", "fourth"];
const NONE = "–";

export function colourOf(model, version) {
  const at = [defaultVersion(model), ...candidates(model).toReversed()].indexOf(version);
  return COLOURS[at] ?? "faint";
}

export function versionTraffic(id) {
  const totals = sheet("Traffic by version", COLUMNS);
  const rest = el("div", { class: "stack" });
  let model;

  function redraw() {
    const intervals = intervalsOf(id);
    const onTrial = [defaultVersion(model), ...candidates(model)];
    const all = model.versions
      .map((version) => ({ version, ...figuresOf(intervals, version) }))
      .filter(({ version, answered, failed }) => onTrial.includes(version) || answered + failed);
    const chart = (title, format, value) => {
      const line = ({ version }) => {
        return { name: `version ${version}`, kind: colourOf(model, version), version, value };
      };
      return liveChart(title, intervals, format, all.map(line));
    };
    refill(totals, all.map(row));
    fill(
      rest,
      all.map(errorCodes),
      muted(coverage(intervals)),
      el(
        "div",
        { class: "pair" },
        chart("Errors", formatShare, errorShare),
        chart("Mean latency", formatSeconds, ({ meanSeconds }) => meanSeconds),
      ),
    );
  }

  function update(latest) {
    model = latest;
    redraw();
  }

  return { node: [totals, rest], update, redraw };
}

function errorShare({ answered, failed }) {
  return failed / (answered + failed);
}

function errorCodes({ version, errors }) {
  const codes = errors.map(([code, count]) => `${formatCount(count)} ${code}`).join(", ");
  return errors.length > 0 && el("p", { class: "errors" }, `Version ${version}: ${codes}`);
}

function row(figures) {
  const { version, seconds, answered, failed, meanSeconds, tailSeconds } = figures;
  if (!(answered + failed)) return [version, seconds ? "0" : NONE, NONE, NONE, NONE];
  return [
    version,
    formatCount(answered + failed),
    el("span", { class: failed > 0 && "errors" }, formatShare(errorShare(figures))),
    formatSeconds(meanSeconds),
    formatBound(tailSeconds),
  ];
}

function coverage(intervals) {
  const known = intervals.filter(({ gains }) => gains);
  if (!known.length) return "Waiting for the server's figures…";
  const seconds = known.reduce((sum, each) => sum + each.seconds, 0);
  const age = ageOf(known.at(-1).time);
  const until = age ? `, until ${age}` : "";
  return `Over the ${formatSpan(seconds)} that this page has watched${until}.`;
}
