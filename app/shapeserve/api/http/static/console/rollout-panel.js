// A rollout from end to end: stage a version, compare it, split the traffic, watch, and decide.

import { adminFeed } from "./admin-feed.js";
import { modelPath } from "./api.js";
import { button, el, field, fill, form, muted, onChange, option } from "./dom.js";
import { candidates, defaultVersion, isSplit, shareOf } from "./model.js";
import { shadowReport } from "./shadow-report.js";
import { endSplit, setShare, splitText, startShadow, stopShadow } from "./traffic-changes.js";
import { stageVersion } from "./upload.js";
import { deleteDefault, deleteVersion, goBackTo, promote } from "./version-changes.js";
import { colourOf, versionTraffic } from "./version-traffic.js";

const FIRST_SHARE = 10;

export function rolloutPanel(id) {
  const chooser = el("select", { onchange: draw });
  const choice = field("Version on trial", chooser);
  const steps = [
    stageStep(id, choice),
    compareStep(id),
    splitStep(id),
    watchStep(id),
    lastStep(id),
  ];
  let model;
  let offered = [];

  // A version that has just been staged is the one to try. Otherwise the choice stays.
  const offer = onChange((versions) => {
    const isNew = (version) => !offered.includes(version);
    const isInUse = (version) => version === model.shadow || shareOf(model, version) > 0;
    const added = versions.filter(isNew);
    const chosen = added.find(isInUse) ?? added[0] ?? chooser.value;
    fill(
      chooser,
      versions.map((version) => option(version, `Version ${version}`)),
    );
    if (versions.includes(chosen)) chooser.value = chosen;
    choice.hidden = !versions.length;
    offered = versions;
  });

  function draw() {
    for (const step of steps) step.update?.(model, chooser.value);
  }

  function update(latest) {
    offer(candidates((model = latest)));
    draw();
  }

  const item = ({ title, content }) =>
    el("li", { "aria-label": title }, el("h2", {}, title), el("div", { class: "stack" }, content));
  return {
    node: el("ol", { class: "steps" }, steps.map(item)),
    update,
    poll: () => Promise.all(steps.map((step) => step.poll?.())),
    redraw: () => steps.forEach((step) => step.redraw?.()),
  };
}

function stageStep(id, choice) {
  const file = el("input", { type: "file", required: true });
  const upload = form(
    { class: "row bottom" },
    () => stageVersion(id, file.files[0]),
    field("Model file, or an archive of its folder", file),
    el("button", {}, "Stage"),
  );
  return { title: "Stage", content: el("div", { class: "row bottom apart" }, upload, choice) };
}

function compareStep(id) {
  const report = shadowReport();
  const actions = el("div", { class: "row" });
  const feed = adminFeed(modelPath(id, "traffic"), report.show);
  let shadow;

  const offer = onChange((version, shadow, isAnswering, isStateful) => {
    const canStart = Boolean(version) && version !== shadow && !isAnswering && !isStateful;
    const why = isStateful
      ? "A stateful model has no shadow, since a copy of a request would lack its sequence's state."
      : !version
        ? "Stage a version, and it can get copies of the real requests."
        : `Version ${version} answers callers, so it cannot be the shadow.`;
    fill(
      actions,
      canStart && button(`Shadow version ${version}`, () => startShadow(id, version)),
      canStart && !shadow && muted("It gets copies of the requests, and its answers go to nobody."),
      shadow ? button("Stop the shadow", () => stopShadow(id)) : !canStart && muted(why),
    );
  });

  const forget = onChange(() => report.show(null));

  function update(model, version) {
    ({ shadow } = model);
    offer(version, shadow, shareOf(model, version) > 0, model.stateful);
    forget(shadow, model.version);
    feed.node.hidden = !shadow;
    if (shadow) feed.load();
  }

  const poll = () => shadow && feed.poll();
  return { title: "Compare", content: [report.node, feed.node, actions], update, poll };
}

function splitStep(id) {
  const now = el("div", { class: "stack live" });
  const limits = { min: 0, max: 100 };
  const slider = el("input", { type: "range", ...limits, "aria-label": "Share", oninput: follow });
  const percent = el("input", { type: "number", ...limits, step: "any", required: true });
  const name = el("span");
  const end = button("End the split", () => endSplit(id));
  const editor = form(
    { class: "row" },
    () => setShare(id, chosen, percent.valueAsNumber),
    slider,
    el("label", { class: "row" }, percent, name),
    el("button", {}, "Set the split"),
    end,
  );
  let chosen;
  percent.addEventListener("input", follow);

  function follow({ target }) {
    (target === slider ? percent : slider).value = target.value;
  }

  const startFrom = onChange((version, share) => {
    slider.value = percent.value = share || FIRST_SHARE;
    fill(name, `% to version ${version}`);
  });

  function update(model, version) {
    chosen = version;
    fill(now, shareBar(model), el("p", {}, `Now ${splitText(model)}.`));
    startFrom(version, shareOf(model, version));
    editor.hidden = !version;
    end.hidden = !isSplit(model);
  }

  return { title: "Split", content: [now, editor], update };
}

function shareBar(model) {
  const part = (version) => {
    const node = el("div", { class: colourOf(model, version) });
    node.style.flexGrow = shareOf(model, version);
    return node;
  };
  const answering = model.versions.filter((version) => shareOf(model, version) > 0);
  return el("div", { class: "shares", "aria-hidden": "true" }, answering.map(part));
}

function watchStep(id) {
  const figures = versionTraffic(id);
  return { title: "Watch", content: figures.node, update: figures.update, redraw: figures.redraw };
}

function lastStep(id) {
  const actions = el("div", { class: "row" });

  const offer = onChange((version, now, previous, isKept) => {
    // A version policy hides the previous version until the default is deleted.
    const rollBack = () => (isKept ? goBackTo(id, previous) : deleteDefault(id, now));
    fill(
      actions,
      version !== "" && [
        button(`Promote version ${version}`, () => promote(id, version), "primary"),
        button(`Delete version ${version}`, () => deleteVersion(id, version)),
      ],
      previous && button(`Roll back to version ${previous}`, rollBack),
      !version && !previous && muted("There is no other version to promote or go back to."),
    );
  });

  function update(model, version) {
    const previous = model.previous_version;
    offer(version, defaultVersion(model), previous, model.versions.includes(previous));
  }

  return { title: "Decide", content: actions, update };
}
