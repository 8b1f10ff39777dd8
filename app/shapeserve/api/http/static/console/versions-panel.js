// The versions that a model keeps; and loading, unloading and deleting the model.

import { button, el, field, fill, form, muted, onChange, stateBadge, submitButton } from "./dom.js";
import { defaultVersion, isPipeline, isSplit, shareOf } from "./model.js";
import { linkTo } from "./place.js";
import { addVersion } from "./upload.js";
import {
  deleteDefault,
  deleteModel,
  deleteVersion,
  load,
  restoreVersions,
  unload,
} from "./version-changes.js";

export function versionsPanel(id) {
  const versions = el("ul", { class: "versions", "aria-label": "Versions" });
  const actions = el("div", { class: "row" });
  const file = el("input", { type: "file", required: true });
  let model;

  function row(version) {
    const removal =
      version === defaultVersion(model)
        ? model.previous_version && button("Delete and roll back", () => deleteDefault(id, version))
        : button("Delete", () => deleteVersion(id, version));
    const name = el("strong", {}, `Version ${version}`);
    return el("li", { class: "row" }, name, roleBadges(model, version), removal);
  }

  const draw = onChange(() => {
    const isUnloaded = model.state === "unloaded";
    [upload.hidden, noUpload.hidden] = [isPipeline(model), !isPipeline(model)];
    fill(versions, model.versions.toReversed().map(row));
    fill(
      actions,
      isUnloaded || model.reason
        ? button(isUnloaded ? "Load" : "Retry the load", () => load(id), "primary")
        : !isPipeline(model) && button("Restore versions", () => restoreVersions(id)),
      !isUnloaded && button("Unload", () => unload(id)),
      button("Delete model", () => deleteModel(id)),
    );
  });

  const rollout = el("a", { href: linkTo(id, "rollout") }, "roll it out");
  const upload = form(
    { class: "stack" },
    () => addVersion(id, file.files[0]),
    el("h2", {}, "Next version"),
    field("Model file", file),
    muted(["It is checked, and then serves at once. To try it first, ", rollout, "."]),
    el("div", { class: "row" }, submitButton("Upload")),
  );
  const noUpload = muted("It has no model file. Change its settings, or the models that it runs.");
  const kept = el("div", { class: "stack" }, el("h2", {}, "Kept versions"), versions, actions);
  const node = el("div", { class: "columns" }, kept, upload, noUpload);
  return { node, update: (latest) => draw((model = latest)) };
}

export function roleBadges(model, version) {
  const share = shareOf(model, version);
  return [
    share > 0 && stateBadge("ready", isSplit(model) ? `serving ${share}%` : "serving"),
    model.staged.includes(version) && stateBadge("idle", "staged"),
    version === model.shadow && stateBadge("idle", "shadow"),
  ];
}
