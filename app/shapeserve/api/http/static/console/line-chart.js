// Lines over a shared x axis. The SVG stretches to its box, and the text around it does not.

import { el } from "./dom.js";

const SIZE = 100;
const ROUND_TOPS = [1, 1.5, 2, 3, 4, 5, 6, 8, 10];

/**
 * Each of `series` is `{ name, kind, points }`, where a point is `[x, y]` and a y of null is a gap.
 * `kind` is a class of plots.css. The legend has each series' latest value, in the series' own
 * `format` if it has one. `ageOf(x)` gives the words for a value that is no longer current.
 */
export function lineChart({ title, series, from, to, fromText, toText, format, ageOf }) {
  const values = series.flatMap(({ points }) => points.map(([, y]) => y).filter(Number.isFinite));
  const [least, most] = [Math.min(0, ...values), Math.max(0, ...values)];
  const bottom = least < 0 ? -roundUp(-least) : 0; // a graph's own loss may be negative
  const top = most > 0 || bottom === 0 ? roundUp(most || 1) : 0;
  const place = ([x, y]) =>
    [(x - from) / (to - from || 1), (top - y) / (top - bottom)]
      .map((share) => (SIZE * share).toFixed(2))
      .join(" ");

  const lines = series.map(({ kind, points }) => [
    el("path", { class: `line ${kind}`, d: pathThrough(points, place) }),
    el("path", { class: `dots ${kind}`, d: loneDots(points, place) }),
  ]);
  const grid = [0, SIZE / 2, SIZE].map((y) => `M0 ${y}H${SIZE}`).join("");
  const box = {
    viewBox: `0 0 ${SIZE} ${SIZE}`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  };
  const ticks = (kind, texts) =>
    el(
      "div",
      { class: kind, "aria-hidden": "true" },
      texts.map((text) => el("span", {}, text)),
    );
  const legend = series.map(({ name, kind, points, format: own = format }) => {
    const [x, latest] = points.findLast(([, y]) => Number.isFinite(y) || y === Infinity) ?? [];
    if (latest === undefined) return el("span", { class: `key ${kind}` }, name);
    const age = ageOf?.(x);
    const value = el(age ? "span" : "strong", {}, own(latest));
    return el("span", { class: `key ${kind}` }, value, ` ${name}`, age && `, ${age}`);
  });
  return el(
    "figure",
    { class: "chart", "aria-label": title },
    el("figcaption", {}, el("h2", {}, title), el("div", { class: "row" }, legend)),
    ticks("y-ticks", values.length ? [format(top), format(bottom)] : []),
    el("svg", box, el("path", { class: "grid", d: grid }), lines.toReversed()),
    !values.length && el("p", { class: "no-data" }, "Nothing yet"),
    ticks("x-ticks", [fromText, toText]),
  );
}

function pathThrough(points, place) {
  const step = (point, at) => (isDrawn(points[at - 1]) ? "L" : "M") + place(point);
  return points.map((point, at) => (isDrawn(point) ? step(point, at) : "")).join("");
}

/** A point between two gaps is a step of no length, which a round cap draws as a dot. */
function loneDots(points, place) {
  const isLone = (point, at) => isDrawn(point) && ![points[at - 1], points[at + 1]].some(isDrawn);
  return points
    .filter(isLone)
    .map((point) => `M${place(point)}h0`)
    .join("");
}

function isDrawn(point) {
  return Number.isFinite(point?.[1]);
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  const top = power * (ROUND_TOPS.find((each) => each * power >= value) ?? 10);
  return Number(top.toPrecision(2)); // 3 × 0.1 is not 0.3
}
