// What a model is: its state, what went wrong, its signature and the batching verdict.

import { el, stateBadge } from "./dom.js";
import { messageBox, noticeBox, sentence } from "./feedback.js";
import { specTable } from "./specs.js";

export function isServing(model) {
  return model.outputs.length > 0;
}

export function summary(model) {
  const tags = [`version ${model.version}`, model.device, model.provider];
  if (model.encrypted) tags.push("encrypted");
  const heading = el(
    "div",
    { class: "row heading" },
    el("h1", {}, model.id),
    stateBadge(model.state),
    tags.map((tag) => tag && el("span", { class: "tag" }, tag)),
  );
  return [
    heading,
    model.reason && failure(model),
    model.notices?.map(noticeBox),
    model.cpu_operators?.length > 0 && noticeBox(`On the CPU: ${model.cpu_operators.join(", ")}`),
    isServing(model) && signature(model),
  ];
}

function failure(model) {
  const title = isServing(model)
    ? "The default version failed to load, so another is serving"
    : "This model failed to load";
  return messageBox("bad", el("strong", {}, title), el("p", {}, sentence(model.reason)));
}

function signature(model) {
  const { batching, padding, resize } = model;
  const defaults = (model.optional_inputs ?? []).map((spec) => ({ ...spec, optional: true }));
  const part = (title, ...content) => el("div", {}, el("h2", {}, title), content);
  const verdict = (word, reason) => el("p", {}, el("strong", {}, `${word}. `), sentence(reason));
  return el(
    "section",
    { class: "card signature", "aria-label": "Signature" },
    part("Inputs", specTable([...model.inputs, ...defaults], "Inputs")),
    part("Outputs", specTable(model.outputs, "Outputs")),
    part(
      "Batching",
      verdict(batching.enabled ? "On" : "Off", batching.reason),
      padding && verdict(padding.enabled ? "Padding on" : "Padding off", padding.reason),
      resize && verdict(`Resized, ${resize.method.replaceAll("_", " ")}`, resize.reason),
    ),
  );
}
