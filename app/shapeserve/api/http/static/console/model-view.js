// One model's page: what it is, a panel for each thing to do with it, and its traffic.

import { modelPath, send } from "./api.js";
import { el, fill, muted, onChange } from "./dom.js";
import { invokePanel } from "./invoke-panel.js";
import { refresh } from "./listing.js";
import { hasSignature, isOnlyAHook, isPipeline, isServing } from "./model.js";
import { photoPanel } from "./photo-panel.js";
import { linkTo } from "./place.js";
import { predictPanel } from "./predict-panel.js";
import { rolloutPanel } from "./rollout-panel.js";
import { shapesPanel } from "./shapes-panel.js";
import { stepsPanel } from "./steps-panel.js";
import { summary } from "./summary.js";
import { isMadeForTables, tablePanel, takesTables } from "./table-panel.js";
import { tabList } from "./tabs.js";
import { textPanel } from "./text-panel.js";
import { traffic } from "./traffic.js";
import { trainingPanel } from "./training-panel.js";
import { versionsPanel } from "./versions-panel.js";

const mayHaveAGraph = (model) => hasSignature(model) || !isServing(model);
const mayTrain = (model) => mayHaveAGraph(model) && !isPipeline(model);
const mayRollOut = (model) => model.versions.length > 0 && !isPipeline(model);
const alsoTakesTables = (model) => takesTables(model) && !isMadeForTables(model);

// A panel is made as `(id) => { node, update(model), poll(), redraw() }`; the methods are optional.
// The first that suits a model is the one that opens.
const TABS = [
  { name: "steps", title: "Steps", make: stepsPanel, suits: (model) => model.steps?.length },
  { name: "invoke", title: "Invoke", make: invokePanel, suits: (model) => model.hooks },
  { name: "text", title: "Text", make: textPanel, suits: (model) => model.text },
  { name: "photo", title: "Photo", make: photoPanel, suits: (model) => model.image },
  { name: "table", title: "Table", make: tablePanel, suits: isMadeForTables },
  { name: "predict", title: "Predict", make: predictPanel, suits: (model) => !isOnlyAHook(model) },
  { name: "table", title: "Table", make: tablePanel, suits: alsoTakesTables },
  { name: "shapes", title: "Shapes", make: shapesPanel, suits: mayHaveAGraph },
  { name: "rollout", title: "Rollout", make: rolloutPanel, suits: mayRollOut },
  {
    name: "versions",
    title: "Versions",
    make: versionsPanel,
    suits: () => true,
    worksUnloaded: true,
  },
  { name: "training", title: "Training", make: trainingPanel, suits: mayTrain },
];

export function modelView(id) {
  const about = el("div", { class: "stack" });
  const tabs = tabList((name) => location.replace(linkTo(id, name)));
  const body = el("div", { class: "panel", role: "tabpanel" });
  const plots = el("section", { class: "plots", "aria-label": "Traffic" });
  const panels = new Map(); // kept, so that edits outlast a look at another tab
  const unusable = { node: muted("This model is not serving. Versions is the place to load it.") };
  let open = null;
  let openTab = null;
  let visits = 0;
  let hasBatches = true;

  const draw = onChange((model, wanted) => {
    fill(about, summary(model));
    hasBatches = !isPipeline(model);
    fill(plots, traffic(id, hasBatches));
    const offered = TABS.filter((tab) => tab.suits(model));
    const isUsable = (tab) => tab.worksUnloaded || isServing(model);
    const tab = offered.find(({ name }) => name === wanted) ?? offered.find(isUsable);
    // Only a load tells its signature. The list reports a failure, so that is not shown twice.
    const isUnknown = model.state === "available" && !isServing(model);
    const look = () => refresh();
    if (isUnknown) send(modelPath(id, "example"), { background: true }).then(look, look);
    // Otherwise the page would leave Versions at the moment that it loads the model.
    if (!isServing(model) && model.state !== "loading" && !isUnknown) {
      history.replaceState(null, "", linkTo(id, tab.name));
    }
    openTab = isServing(model) ? tab.name : null;
    tabs.update(offered, tab.name);
    body.ariaLabel = tab.title;
    if (isUsable(tab) && !panels.has(tab.name)) panels.set(tab.name, tab.make(id));
    const panel = isUsable(tab) ? panels.get(tab.name) : unusable;
    if (panel !== open) fill(body, (open = panel).node);
    open.update?.(model);
  });

  const work = el("section", { class: "card" }, tabs.node, body);
  return {
    node: el("div", { class: "stack wide" }, about, work, plots),
    update: (model, wanted) => draw(model, wanted ?? openTab, visits),
    poll: () => open?.poll?.(),
    reopened() {
      visits += 1; // so that it is drawn again, and a panel fetches its own data again
    },
    redraw() {
      fill(plots, traffic(id, hasBatches));
      open?.redraw?.();
    },
  };
}
