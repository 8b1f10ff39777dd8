// Values as bars.

import { el, muted } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";
import { shareOfSpan } from "./scale.js";

const MOST_IN_ORDER = 16;
const LARGEST_SHOWN = 10;

/** One row of a tensor: all of a short row, or the largest of a long one. */
export function bars(length, valueAt, labels) {
  const numberAt = (at) => Number(valueAt(at));
  const isWhole = length <= MOST_IN_ORDER;
  const { largest, least, nans } = survey(length, numberAt);
  const shown = isWhole ? [...Array(length).keys()] : largest;
  const finite = shown.map(numberAt).filter(Number.isFinite);
  // In a ranking of negative values, such as logits, bars from 0 would make the best the shortest.
  const origin = !isWhole && finite.some((number) => number < 0) ? least : 0;
  const [low, high] = [Math.min(origin, ...finite), Math.max(origin, ...finite)];

  const row = (at) =>
    barRow(String(labels?.[at] ?? at), valueAt(at), at === largest[0], { origin, low, high });

  const notes = [
    `The ${shown.length} largest of ${formatCount(length)}`,
    nans && `${formatCount(nans)} NaN`,
    origin && `bars start at the least, ${formatNumber(origin)}`,
  ];
  return [
    el("table", { class: "bars" }, el("tbody", {}, shown.map(row))),
    !isWhole && muted(notes.filter(Boolean).join("; ")),
  ];
}

/** Each of `results` has a `label` and a `score`, and the best is first. A full bar is 1. */
export function scoreBars(results) {
  const finite = results.map(({ score }) => Number(score)).filter(Number.isFinite);
  const scale = { origin: 0, low: Math.min(0, ...finite), high: Math.max(1, ...finite) };
  const rows = results.map(({ label, score }, at) => barRow(label, score, at === 0, scale));
  return el("table", { class: "bars scores" }, el("tbody", {}, rows));
}

export function bestOf(shown, all) {
  const isCut = all?.length > shown.length;
  return isCut && muted(`The best ${shown.length} of ${formatCount(all.length)} labels`);
}

function barRow(label, value, isTop, { origin, low, high }) {
  const number = Number(value);
  const bar = el("div", { class: isTop ? "mark top" : "mark" });
  const ends = [origin, Number.isFinite(number) ? number : origin].map((end) =>
    shareOfSpan(end, low, high),
  );
  bar.style.marginLeft = `${100 * Math.min(...ends)}%`;
  bar.style.width = `${100 * Math.abs(ends[1] - ends[0])}%`;
  return el(
    "tr",
    {},
    el("th", { scope: "row", title: typeof label === "string" && label }, el("span", {}, label)),
    el("td", { class: "track" }, el("div", {}, bar)),
    el("td", { title: String(value) }, formatNumber(value)),
  );
}

/** In one pass, since a row may have millions of elements. */
function survey(length, numberAt) {
  const largest = [];
  let least = Infinity;
  let nans = 0;
  for (let at = 0; at < length; at++) {
    const number = numberAt(at);
    if (Number.isFinite(number)) least = Math.min(least, number);
    if (Number.isNaN(number)) {
      nans += 1;
    } else if (largest.length < LARGEST_SHOWN || number > largest.at(-1).number) {
      const before = largest.findIndex((other) => number > other.number);
      largest.splice(before < 0 ? largest.length : before, 0, { at, number });
      largest.splice(LARGEST_SHOWN);
    }
  }
  return { largest: largest.map(({ at }) => at), least, nans };
}
