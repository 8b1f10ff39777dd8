// A model's live plots: throughput, latency and batch size.

import { WHOLE_MODEL } from "./counters.js";
import { el } from "./dom.js";
import { formatMeasure, formatSeconds } from "./format.js";
import { formatBound, liveChart } from "./live-chart.js";
import { figuresOf, intervalsOf } from "./metrics.js";

export function traffic(id, hasBatches) {
  const intervals = intervalsOf(id);
  const line = (name, kind, value, format) => ({ name, kind, value, format, version: WHOLE_MODEL });
  const chart = (title, format, ...lines) =>
    el("div", { class: "card" }, liveChart(title, intervals, format, lines.filter(Boolean)));
  return [
    chart(
      "Throughput",
      formatMeasure,
      line("requests/s", "first", ({ answered, seconds }) => answered / seconds),
      figuresOf(intervals, WHOLE_MODEL).failed > 0 &&
        line("errors/s", "alarm", ({ failed, seconds }) => failed / seconds),
    ),
    chart(
      "Latency",
      formatSeconds,
      line("mean", "first", ({ meanSeconds }) => meanSeconds),
      line("p95", "second", ({ tailSeconds }) => tailSeconds, formatBound),
    ),
    hasBatches &&
      chart(
        "Batch size",
        formatMeasure,
        line("rows/run", "first", ({ rows }) => rows),
      ),
  ];
}
