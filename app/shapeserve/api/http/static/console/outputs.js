// Chooses how to draw each output, and lets the user pick another view or another slice.

import { bars } from "./bars.js";
import { button, el, field, fill, muted } from "./dom.js";
import { noticeBox } from "./feedback.js";
import { formatCount } from "./format.js";
import { heatMap } from "./heat-map.js";
import { formatJson, reformatJson } from "./json.js";
import { shapeText } from "./specs.js";

const MOST_VALUES = 2000;
const MOST_CHARACTERS = 100_000;
const MOST_CHANNELS = 4;

/** `specs` give labels, and the order, which JavaScript loses for names that are numbers. */
export function outputViews(outputs, specs) {
  const labels = new Map(specs.map((spec) => [spec.name, spec.labels]));
  return [...new Set([...labels.keys(), ...Object.keys(outputs)])]
    .filter((name) => Object.hasOwn(outputs, name))
    .map((name) =>
      el("section", { "aria-label": name }, valueView(name, outputs[name], labels.get(name))),
    );
}

export function jsonView(text) {
  return textView(reformatJson(text, MOST_VALUES));
}

export function textView(text) {
  const cut = `Only the first ${formatCount(MOST_CHARACTERS)} characters are shown.`;
  return [
    el("pre", { tabindex: 0 }, text.slice(0, MOST_CHARACTERS)),
    text.length > MOST_CHARACTERS && muted(cut),
  ];
}

function valuesView(value) {
  return textView(formatJson(value, MOST_VALUES));
}

function valueView(name, value, labels) {
  if (value === null) return titled(name, "absent");
  if (Array.isArray(value)) {
    const item = ([at]) => valueView(`${name}[${at}]`, value[at], labels);
    const items = value.length > 0 && sliced([value.length], [], item, () => "Item");
    return titled(name, `sequence of ${formatCount(value.length)}`, null, items);
  }
  if (!Array.isArray(value.shape)) return titled(name, "map", null, valuesView(value));
  const about = `${value.dtype} ${shapeText(value)}`;
  if (value.shape.includes(0)) return titled(name, about, null, muted("Empty"));
  return titled(name, about, ...switchable(tensorViews(value, value.labels ?? labels)));
}

function titled(name, about, switches, content) {
  const title = [el("h3", {}, name), el("code", { class: "muted" }, about), switches];
  return el("div", { class: "output" }, el("div", { class: "row" }, title), content);
}

/** Ways to draw the tensor, by title, with the one that suits it first. */
function tensorViews({ dtype, shape, data }, labels) {
  const values = ["Values", () => valuesView(data)];
  const axes = [...shape.keys()].filter((axis) => shape[axis] > 1);
  if (dtype === "string" || !axes.length) return [values];

  // The element at `index`, moved to x along one axis and to y along another.
  const element = (index, xAxis, x, yAxis, y) =>
    index.reduce((list, at, axis) => list[axis === xAxis ? x : axis === yAxis ? y : at], data);
  const along = axes.findLast((axis) => shape[axis] === labels?.length) ?? axes.at(-1);
  const names = shape[along] === labels?.length ? labels : null;
  const drawBars = (index) => bars(shape[along], (x) => element(index, along, x), names);
  const [across, down] = planeAxes(axes, shape);
  const drawPlane = (index) =>
    heatMap(shape[down] ?? 1, shape[across], (y, x) => element(index, across, x, down, y));

  const asBars = ["Bars", () => sliced(shape, [along], drawBars)];
  const asPlane = ["Heat map", () => sliced(shape, [down, across], drawPlane)];
  return axes.length === 1 || names ? [asBars, asPlane, values] : [asPlane, asBars, values];
}

/** The last two axes, or the two before the channels of a picture that has them last. */
function planeAxes(axes, shape) {
  const [last, second, third] = axes.toReversed();
  const isPicture = Math.min(shape[second], shape[third]) > MOST_CHANNELS;
  return isPicture && shape[last] <= MOST_CHANNELS ? [second, third] : [last, second];
}

function switchable(views) {
  const content = el("div");
  const buttons = views.map(([title], at) => button(title, () => show(at)));
  function show(chosen) {
    buttons.forEach((each, at) => (each.ariaPressed = String(at === chosen)));
    fill(content, views[chosen][1]());
  }
  show(0);
  const switches = el("div", { class: "switch", role: "group", "aria-label": "View" }, buttons);
  return [views.length > 1 && switches, content];
}

/** What `draw(index)` gives, under a field for each axis that it does not show. */
function sliced(shape, shownAxes, draw, title = (axis) => `Axis ${axis}`) {
  const index = shape.map(() => 0);
  const content = el("div", {}, draw(index));
  const fields = shape.map((size, axis) => {
    if (size < 2 || shownAxes.includes(axis)) return null;
    const oninput = ({ target }) => {
      index[axis] = target.validity.valid ? target.valueAsNumber : null;
      const bad = index.indexOf(null);
      const advice = `${title(bad)} takes a whole number from 0 to ${shape[bad] - 1}.`;
      fill(content, bad < 0 ? draw(index) : noticeBox(advice));
    };
    const limits = { min: 0, max: size - 1, required: true };
    const input = el("input", { type: "number", value: 0, ...limits, oninput });
    return field(`${title(axis)} (0 to ${size - 1})`, input);
  });
  return el("div", { class: "output" }, el("div", { class: "row slices" }, fields), content);
}
