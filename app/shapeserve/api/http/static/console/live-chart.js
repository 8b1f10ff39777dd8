// A plot of recent traffic that ends at the present, whether or not readings still come.

import { formatSeconds, formatSpan } from "./format.js";
import { lineChart } from "./line-chart.js";
import { figuresOf, KEPT_SECONDS, now } from "./metrics.js";

const SPANS_SECONDS = [30, 60, 120, KEPT_SECONDS];
const CURRENT_SECONDS = 3;

/** Each of `lines` has a `name`, a `kind`, a `version`, and `value(figures)`. */
export function liveChart(title, intervals, format, lines) {
  const to = now();
  const watched = to - (intervals[0]?.time ?? to);
  const span = SPANS_SECONDS.find((seconds) => seconds >= watched) ?? KEPT_SECONDS;
  const series = lines.map(({ version, value, ...line }) => ({
    ...line,
    points: intervals.map((each) => [each.time, value(figuresOf([each], version))]),
  }));
  const ends = { from: to - span, to, fromText: `${formatSpan(span)} ago`, toText: "now" };
  return lineChart({ title, format, series, ageOf, ...ends });
}

/** False for a time that still counts as the present. */
export function ageOf(time) {
  return now() - time > CURRENT_SECONDS && `${formatSpan(now() - time)} ago`;
}

export function formatBound(seconds) {
  return seconds === Infinity ? "off the scale" : `≤ ${formatSeconds(seconds)}`;
}
