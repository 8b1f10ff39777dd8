// The sidebar: how many models are in each state, a filter, and a way to add one.

import { button, el, fill, muted, onChange } from "./dom.js";
import { formatBytes, formatCount } from "./format.js";
import { modelLinks } from "./model-links.js";
import { candidates, hasFailure } from "./model.js";
import { addModel } from "./upload.js";

const FILTER_FROM = 8;
const inState = (wanted) => (model) => model.state === wanted;
const GROUPS = [
  { title: "failing", tone: "failed", has: hasFailure },
  { title: "in memory", tone: "ready", has: inState("ready") },
  { title: "available", tone: "available", has: inState("available") },
  { title: "loading", tone: "loading", has: inState("loading") },
  { title: "unloaded", tone: "unloaded", has: inState("unloaded") },
  { title: "in rollout", tone: "trial", has: (model) => candidates(model).length > 0 },
];

export function modelList() {
  const links = modelLinks();
  const filter = el("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter the models",
    oninput: show,
    onkeydown: enterList,
  });
  const chips = GROUPS.map((each) => button("", () => narrowTo(each), "chip"));
  const matches = el("p", { class: "muted", "aria-live": "polite" });
  const memory = muted("");
  // On a phone the list is folded away, so that the model is on the first screen.
  const unfold = button("", () => setOpen(unfold.ariaExpanded !== "true"), "unfold");
  const total = el("h2");
  const drawer = el("div", { class: "drawer" }, filter, matches, links.node, memory);
  let models = [];
  let chosen = null;
  let group = null;

  function setOpen(isOpen) {
    unfold.ariaExpanded = String(isOpen);
    drawer.classList.toggle("open", isOpen);
    links.reveal();
  }

  function narrowTo(wanted) {
    group = group === wanted ? null : wanted;
    show();
    setOpen(true);
  }

  function enterList(event) {
    if (event.key !== "ArrowDown" && event.key !== "Enter") return;
    event.preventDefault();
    links.first()?.focus();
    if (event.key === "Enter") links.first()?.click();
  }

  const drawCounts = onChange((all, counts, pressed) => {
    fill(total, `Models (${formatCount(all)})`);
    fill(unfold, `Models (${formatCount(all)})`);
    GROUPS.forEach(({ title, tone }, at) => {
      const text = `${formatCount(counts[at])} ${title}`;
      fill(chips[at], el("span", { class: `state ${tone}` }, text));
      chips[at].hidden = !counts[at] && at !== pressed;
      chips[at].ariaPressed = String(at === pressed);
    });
  });
  const sayMatches = onChange((text) => fill(matches, text));

  function show() {
    const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const fits = (model) =>
      (group?.has(model) ?? true) && words.every((word) => model.id.toLowerCase().includes(word));
    const shown = models.filter(fits);
    const counts = GROUPS.map(({ has }) => models.filter(has).length);
    const found = shown.length ? `${formatCount(shown.length)} shown` : "No model matches.";
    filter.hidden = models.length < FILTER_FROM && !filter.value;
    drawCounts(models.length, counts, GROUPS.indexOf(group));
    sayMatches(Boolean(group || words.length) && found);
    links.update(shown, chosen);
  }

  function update(latest, id) {
    [models, chosen] = [latest, id];
    show();
  }

  links.node.addEventListener("click", () => {
    if (!unfold.checkVisibility()) return;
    setOpen(false);
    document.getElementById("content").focus();
  });
  setOpen(false);
  const node = el(
    "nav",
    { class: "models", "aria-label": "Models" },
    el("div", { class: "row apart" }, total, unfold, button("Add model", addModel)),
    el("div", { class: "row chips live", role: "group", "aria-label": "Show only" }, chips),
    drawer,
  );
  const showMemory = onChange((bytes) => {
    fill(memory, bytes !== null && `${formatBytes(bytes)} of models in memory`);
  });
  return { node, update, showMemory };
}
