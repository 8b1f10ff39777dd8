// What a model is: its state, what went wrong, its signature and the batching verdict.

import { el, stateBadge } from "./dom.js";
import { messageBox, noticeBox, sentence } from "./feedback.js";
import { hasFailure, hasSignature, isOnlyAHook, isPipeline, isServing, isSplit } from "./model.js";
import { specTable } from "./specs.js";

export function summary(model) {
  const shares = Object.entries(model.split).map(([version, share]) => `${share}% to ${version}`);
  const tags = [
    model.version && `version ${model.version}`,
    isSplit(model) && `split: ${shares.join(", ")}`,
    model.shadow && `shadow ${model.shadow}`,
    isPipeline(model) && (isOnlyAHook(model) ? "handle hook" : "pipeline"),
    model.stateful && "stateful",
    model.task,
    model.device,
    model.provider,
    model.precision?.mode,
    model.encrypted && "encrypted",
  ];
  const heading = el(
    "div",
    { class: "row heading" },
    el("h1", {}, model.id),
    healthBadge(model),
    tags.filter(Boolean).map((tag) => el("span", { class: "tag" }, tag)),
  );
  return [
    heading,
    model.reason && failure(model),
    model.notices?.map(noticeBox),
    model.cpu_operators?.length > 0 && noticeBox(`On the CPU: ${model.cpu_operators.join(", ")}`),
    hasSignature(model) && signature(model),
  ];
}

/** A model that serves on after a failed load is not plain green. */
export function healthBadge(model) {
  const { state } = model;
  if (state === "failed") return stateBadge(state);
  if (hasFailure(model)) return stateBadge("failed", `${state}, load failed`);
  return model.notices?.length ? stateBadge("warning", `${state}, notice`) : stateBadge(state);
}

function failure(model) {
  const title = isServing(model)
    ? "The default version failed to load, so an earlier one is serving"
    : "This model failed to load";
  return messageBox("bad", el("strong", {}, title), el("p", {}, sentence(model.reason)));
}

function signature(model) {
  const { batching, padding, resize } = model;
  const defaults = (model.optional_inputs ?? []).map((spec) => ({ ...spec, optional: true }));
  const state = (model.state_tensors ?? []).map((tensor) => ({ ...tensor, name: tensor.input }));
  const part = (title, ...content) => el("div", {}, el("h2", {}, title), content);
  const verdict = (word, reason) => el("p", {}, el("strong", {}, `${word}. `), sentence(reason));
  return el(
    "section",
    { class: "card signature", "aria-label": "Signature" },
    part(
      "Inputs",
      specTable([...model.inputs, ...defaults], "Inputs"),
      state.length > 0 && [el("h2", {}, "State, kept by the server"), specTable(state, "State")],
    ),
    part("Outputs", specTable(model.outputs, "Outputs")),
    batching &&
      part(
        "Batching",
        verdict(isPipeline(model) ? "By step" : batching.enabled ? "On" : "Off", batching.reason),
        padding && verdict(padding.enabled ? "Padding on" : "Padding off", padding.reason),
        resize && verdict(`Resized, ${resize.method.replaceAll("_", " ")}`, resize.reason),
      ),
  );
}
