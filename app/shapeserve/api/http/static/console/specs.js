// A tensor's spec, to text and back. A dim is written as on the command line: 8, -1, 1..32, 224..

import { el, muted } from "./dom.js";
import { Problem } from "./problem.js";

const FREE = "-1";
const RANGE = /^(\d*)\s*(?:\.\.|~)\s*(\d*)$/;

export function specTable(specs, label) {
  if (!specs.length) return muted("None");
  const row = (spec) =>
    el(
      "tr",
      {},
      el("th", { scope: "row" }, spec.name),
      el("td", { class: "muted" }, typeText(spec)),
      el("td", {}, el("code", {}, shapeText(spec))),
    );
  const table = el("table", { "aria-label": label }, el("tbody", {}, specs.map(row)));
  return el("div", { class: "specs" }, table);
}

/** On one line, such as `a [N, 5], b [N, 5]`. */
export function shapesText(specs) {
  return specs.map((spec) => `${spec.name} ${shapeText(spec)}`).join(", ");
}

/** Each dim's `text` and `name`. */
export function dimsOf({ shape, shape_range, dim_names }) {
  const ranges = [...(shape_range ?? [])];
  return shape.map((size, axis) => ({
    text: size < 0 ? rangeText(...(ranges.shift() ?? [0, -1])) : String(size),
    name: dim_names?.[axis],
  }));
}

/** The spec that a resize takes. */
export function readSpec(name, texts) {
  const dims = texts.map((text, axis) => readDim(text.trim(), `input '${name}', axis ${axis}`));
  const shape = dims.map(({ size }) => size);
  if (!dims.some(({ range }) => range)) return { name, shape };
  const free = dims.filter(({ size }) => size < 0);
  return { name, shape, shape_range: free.map(({ range }) => range ?? [0, -1]) };
}

function readDim(text, where) {
  if (text === "" || text === FREE) return { size: -1 };
  if (/^\d+$/.test(text)) return { size: Number(text) };
  const [isRange, low, high] = RANGE.exec(text) ?? [];
  if (isRange) return { size: -1, range: [Number(low), high ? Number(high) : -1] };
  throw new Problem(`${where}: '${text}' is not a dim`, {
    hint: "write a size such as 8, a range such as 1..32 or 224.., or -1 for any size",
  });
}

function rangeText(low, high) {
  return low === 0 && high < 0 ? FREE : `${low}..${high < 0 ? "" : high}`;
}

function typeText({ dtype, kind, optional }) {
  return [optional && "optional", kind && `${kind} of`, dtype].filter(Boolean).join(" ");
}

export function shapeText(spec) {
  if (!spec.shape) return "any rank";
  const dims = dimsOf(spec).map(({ text, name }) => {
    if (!name) return text;
    return text === FREE ? name : `${name}=${text}`;
  });
  return dims.length ? `[${dims.join(", ")}]` : "scalar";
}
