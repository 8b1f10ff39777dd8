// Upload, stage, promote or roll back a version, and load, unload or delete the model.

import { modelPath, sendAsAdmin } from "./api.js";
import { sendUnlessBreaking } from "./breaking.js";
import { confirm } from "./dialogs.js";
import { button, el, field, fill, form, muted, onChange, submitButton } from "./dom.js";
import { changeBox, outcome } from "./feedback.js";
import { isServing } from "./summary.js";
import { addVersion } from "./upload.js";

const LOSS = "An upload or a trained version is deleted for good. Your own files stay on disk.";

export function versionsPanel(id, refresh) {
  const versions = el("ul", { class: "versions", "aria-label": "Versions" });
  const actions = el("div", { class: "row" });
  const file = el("input", { type: "file", required: true });
  const stage = el("input", { type: "checkbox" });
  const result = outcome();

  function change(method, path, send = sendAsAdmin) {
    return result.run("Working…", async () => {
      const reply = await send(method, modelPath(id, ...path));
      await refresh();
      const isReady = reply.state === "ready";
      const now = isReady ? `Version ${reply.version} is serving.` : `The model is ${reply.state}.`;
      return changeBox(now, reply);
    });
  }

  function confirmedButton(text, question, consequence, method, ...path) {
    return button(text, async () => {
      if (await confirm(question, consequence, text)) await change(method, path);
    });
  }

  function promotion(version) {
    return button("Promote", async () => {
      const consequence = "It gets every request that names no version, and any split ends.";
      if (await confirm(`Promote version ${version} of ${id}?`, consequence, "Promote")) {
        await change("POST", ["versions", version, "promote"], sendUnlessBreaking);
      }
    });
  }

  function removal(version, isDefault, previous) {
    const remove = (text, question) =>
      confirmedButton(text, question, LOSS, "DELETE", "versions", version);
    return isDefault
      ? remove("Roll back", `Roll ${id} back from version ${version} to ${previous}?`)
      : remove("Delete", `Delete version ${version} of ${id}?`);
  }

  const draw = onChange((all, previous, serving, state, hasFailure, trial) => {
    const { staged = [], split = {}, shadow } = trial;
    const last = all.findLast((version) => !staged.includes(version));
    const tag = (text) => el("span", { class: "state" }, text);
    const row = (version) =>
      el(
        "li",
        { class: "row" },
        el("strong", {}, `Version ${version}`),
        version === serving && el("span", { class: "state ready" }, "serving"),
        staged.includes(version) && tag("staged"),
        version in split && tag(`${split[version]}%`),
        version === shadow && tag("shadow"),
        staged.includes(version) && promotion(version),
        Boolean(previous || version !== last) && removal(version, version === last, previous),
      );
    const refused = "Its requests are refused until it is loaded again.";
    const isUnloaded = state === "unloaded";
    fill(versions, all.toReversed().map(row));
    fill(
      actions,
      (isUnloaded || hasFailure) &&
        button(isUnloaded ? "Load" : "Retry the load", () => change("POST", ["load"]), "primary"),
      !isUnloaded && confirmedButton("Unload", `Unload ${id}?`, refused, "POST", "unload"),
      confirmedButton(
        "Delete model",
        `Delete ${id}?`,
        "An uploaded model is deleted for good. One from your own file is only unloaded.",
        "DELETE",
      ),
    );
  });

  const node = el(
    "div",
    { class: "columns" },
    el("div", { class: "stack" }, el("h2", {}, "Kept versions"), versions, actions),
    form(
      { class: "stack" },
      () => addVersion(id, file.files[0], stage.checked, result, refresh),
      el("h2", {}, "Next version"),
      field("Model file", file),
      el("label", { class: "row" }, stage, "Stage it, with no traffic until it is promoted"),
      muted("It is loaded aside and checked first. If that fails, nothing changes."),
      el("div", { class: "row" }, submitButton("Upload")),
    ),
    result.node,
  );
  const update = (model) =>
    draw(
      model.versions,
      model.previous_version,
      isServing(model) && model.version,
      model.state,
      Boolean(model.reason),
      { staged: model.staged, split: model.split, shadow: model.shadow },
    );
  return { node, update };
}
