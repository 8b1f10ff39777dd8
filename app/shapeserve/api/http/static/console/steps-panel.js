// A pipeline's graph, with the time that each step's model takes.

import { WHOLE_MODEL } from "./counters.js";
import { el, field, fill, muted, onChange, option } from "./dom.js";
import { counted, formatSeconds } from "./format.js";
import { listing } from "./listing.js";
import { ageOf } from "./live-chart.js";
import { figuresOf, intervalsOf, lifetimeOf, watchSteps } from "./metrics.js";
import { pipelineGraph } from "./pipeline-graph.js";

const MOST_STEPS_AT_FIRST = 24; // with more, nested pipelines start closed
const MEANING =
  "A time is the mean over all the callers of that step's model, and not only this pipeline. " +
  "It includes waiting and failed requests, so the times need not add up to the pipeline's.";

export function stepsPanel(id) {
  const box = el("div", { class: "graph" });
  const age = muted("");
  const period = el(
    "select",
    { onchange: showTimes },
    option("lifetime", "Since the server started"),
    option("recent", "While this page has watched, up to 5 min"),
  );
  const toggled = new Map(); // whether a nested pipeline is open, by its path
  let times = [];
  let model;

  function timeOf(step) {
    times.push({ step, node: el("div", { class: "time live" }) });
    return times.at(-1).node;
  }

  function toggle({ path, inner }) {
    toggled.set(path, !inner);
    follow();
  }

  const draw = onChange((pipeline, width) => {
    const focused = box.contains(document.activeElement) && document.activeElement.dataset.key;
    times = [];
    fill(box, pipelineGraph(pipeline, width, { timeOf, toggle }));
    [...box.querySelectorAll("[data-key]")].find((each) => each.dataset.key === focused)?.focus();
  });

  /** Nested pipelines change without this one's description changing, so it looks each time. */
  function follow() {
    if (!box.clientWidth) return;
    const models = new Map(listing.models.map((each) => [each.id, each]));
    const whole = outline(model, models, (path) => toggled.get(path) ?? true);
    const isSmall = countOf(whole) <= MOST_STEPS_AT_FIRST;
    draw(isSmall ? whole : outline(model, models, (path) => toggled.get(path)), box.clientWidth);
    watchSteps(id, [...new Set(times.map(({ step }) => step.model))]);
    showTimes();
  }

  function showTimes() {
    const read = period.value === "recent" ? intervalsOf : lifetimeOf;
    const all = times.map(({ step }) => figuresOf(read(step.model), step.version ?? WHOLE_MODEL));
    const longest = Math.max(...all.map(({ meanSeconds }) => meanSeconds || 0));
    times.forEach(({ step, node }, at) => {
      const { meanSeconds, answered, failed } = all[at];
      const isRead = lifetimeOf(step.model).length > 0;
      const text = meanSeconds >= 0 ? formatSeconds(meanSeconds) : isRead ? "no requests" : "…";
      if (node.textContent !== text) fill(node, text);
      const requests = counted(answered + failed, "request");
      node.title = `${requests} to ${step.model}, from all its callers`;
      node.style.setProperty("--share", `${(100 * meanSeconds) / longest || 0}%`);
    });
    const [reading] = lifetimeOf(id);
    const old = reading && ageOf(reading.time);
    fill(age, old && `These times are from ${old}.`).hidden = !old;
  }

  function update(latest) {
    model = latest;
    follow();
  }

  // In the next frame, since drawing changes the size that is being observed.
  new ResizeObserver(() => requestAnimationFrame(follow)).observe(box);
  const about = el("div", { class: "graph-about" }, field("Times", period), muted(MEANING));
  return { node: el("div", { class: "stack" }, about, age, box), update, redraw: follow };
}

/** What is to be drawn. `above` guards against a listing in which two pipelines run each other. */
function outline(pipeline, models, isOpen, prefix = "", above = []) {
  const inside = [...above, pipeline.id];
  const steps = pipeline.steps.map(({ name, model, version, inputs, outputs }) => {
    const [path, its] = [prefix + name, models.get(model)];
    const stepCount = inside.includes(model) ? 0 : (its?.steps?.length ?? 0);
    const inner = stepCount && isOpen(path) && outline(its, models, isOpen, `${path}/`, inside);
    const [takes, makes] = [inputs, outputs].map((names) => [...new Set(Object.values(names))]);
    return { name, model, version, takes, makes, path, stepCount, inner: inner || null };
  });
  const names = (specs) => specs.map(({ name }) => name);
  const inputs = names([...pipeline.inputs, ...(pipeline.optional_inputs ?? [])]);
  return { inputs, steps, outputs: names(pipeline.outputs) };
}

function countOf({ steps }) {
  return steps.reduce((sum, { inner }) => sum + 1 + (inner ? countOf(inner) : 0), 0);
}
