// Draws a pipeline: its inputs, its steps and its outputs, with nested pipelines in place.

import { el } from "./dom.js";
import { counted } from "./format.js";
import { layOut } from "./graph-layout.js";
import { linkTo } from "./place.js";

// In pixels, as is the type in pipeline.css.
const STEP_WIDTH = { least: 124, most: 196 };
const TENSOR = { height: 24, character: 7.3, padding: 24, mostWidth: 180 };
const LINE = 18;
const PADDING = 7;
const TOGGLE = 26;

/**
 * `pipeline` is an outline, as steps-panel.js makes it. `timeOf(step)` gives the node for a step's
 * time, and `toggle(step)` opens or closes a nested pipeline.
 */
export function pipelineGraph(pipeline, mostWidth, parts) {
  const { node, width, height } = drawing(pipeline, mostWidth, parts);
  return el("svg", { width, height, role: "group", "aria-label": "Graph" }, node);
}

function drawing(pipeline, mostWidth, parts) {
  const makers = new Map();
  const made = (box, names) => {
    for (const name of names) makers.set(name, box);
    return box;
  };
  const after = (names) => [...new Set(names.map((name) => makers.get(name)).filter(Boolean))];
  const inputs = pipeline.inputs.map((name) =>
    made({ ...tensorBox(name, "input"), stage: 0, after: [] }, [name]),
  );
  const steps = pipeline.steps.map((step) =>
    made({ ...stepBox(step, mostWidth, parts), stage: 1, after: after(step.takes) }, step.makes),
  );
  const outputs = pipeline.outputs.map((name) => {
    return { ...tensorBox(name, "output"), stage: 2, after: after([name]) };
  });
  const { width, height, places, edges } = layOut([...inputs, ...steps, ...outputs], mostWidth);
  const lines = edges.map(({ points }) => el("path", { class: "edge", d: arrow(points) }));
  const boxes = places.map(({ box, x, y }) => {
    const own = lines.filter((_, at) => edges[at].from === box || edges[at].to === box);
    const light = (isLit) => () => own.forEach((line) => line.classList.toggle("lit", isLit));
    const [on, off] = [light(true), light(false)];
    const listeners = { onpointerenter: on, onpointerleave: off, onfocusin: on, onfocusout: off };
    return el("g", { transform: `translate(${x} ${y})`, ...listeners }, box.node);
  });
  return { node: [lines, boxes], width, height };
}

function tensorBox(name, kind) {
  const { height, character, padding, mostWidth } = TENSOR;
  const width = Math.min(Math.ceil(name.length * character) + padding, mostWidth);
  const label = `${kind} ${name}`;
  const pill = el("div", { class: `tensor ${kind}`, role: "img", title: label }, name);
  return { node: el("foreignObject", { width, height }, pill), width, height };
}

function stepBox(step, mostWidth, parts) {
  const { name, model, version, takes, makes, path, stepCount, inner } = step;
  const runs = [name.split("#")[0] !== model && model, version && `version ${version}`];
  const details = [runs.filter(Boolean).join(", "), `${takes.join(", ")} → ${makes.join(", ")}`];
  const lines = [
    el("a", { href: linkTo(model), title: name, "data-key": `link ${path}` }, name),
    ...details.filter(Boolean).map((text) => el("div", { class: "muted", title: text }, text)),
    parts.timeOf(step),
  ];
  const toggle = {
    type: "button",
    class: "link",
    "aria-expanded": String(Boolean(inner)),
    "data-key": `toggle ${path}`,
    onclick: () => parts.toggle(step),
  };
  const head = lines.length * LINE + 2 * PADDING + (stepCount ? TOGGLE : 0);
  const inside = inner && drawing(inner, mostWidth - 2 * PADDING, parts);
  // Two fit side by side on a phone.
  const half = Math.floor(mostWidth / 2) - 22;
  const own = Math.min(Math.max(half, STEP_WIDTH.least), STEP_WIDTH.most);
  const width = inside ? inside.width : own;
  const height = head + (inside ? inside.height + PADDING : 0);
  const content = el(
    "div",
    { class: "step-text" },
    lines,
    stepCount > 0 && el("button", toggle, counted(stepCount, "step")),
  );
  const node = el(
    "g",
    { role: "group", "aria-label": `Step ${path}` },
    el("rect", { class: inside ? "step open" : "step", width, height, rx: 7 }),
    el("foreignObject", { width, height: head }, content),
    inside && el("g", { transform: `translate(0 ${head})` }, inside.node),
  );
  return { node, width, height };
}

/** Straight through each row, and curved between them. */
function arrow([first, ...rest]) {
  const TIP = 6;
  const [x, y] = rest.at(-1);
  const parts = rest.with(-1, [x, y - TIP]).map(([toX, toY], at) => {
    const [fromX, fromY] = rest[at - 1] ?? first;
    const middle = (fromY + toY) / 2;
    return `C${fromX} ${middle} ${toX} ${middle} ${toX} ${toY}`;
  });
  return `M${first.join(" ")}${parts.join("")}V${y - 1}m-3 -4l3 4l3 -4`;
}
