// The data and the settings of a new training job.

import { checkbox, el, field, form, muted, option, submitButton } from "./dom.js";

const LOSSES = ["cross_entropy", "binary_cross_entropy", "mse"];

/** A field that is left empty takes the server's default. */
export function jobForm(start) {
  const file = el("input", { type: "file", accept: ".npz,.json", required: true });
  const choice = (name, values) =>
    el(
      "select",
      { name },
      values.map((value) => option(value)),
    );
  const number = (name, step) =>
    el("input", { name, type: "number", min: 0, step, placeholder: "default" });
  const submit = () => {
    const given = [...new FormData(node)].filter(([, value]) => value !== "");
    start(file.files[0], Object.fromEntries(given));
  };
  const node = form(
    { class: "stack" },
    submit,
    el("h2", {}, "New job"),
    field("Data: an .npz with an array for each input, and label", file),
    el(
      "div",
      { class: "row" },
      field("Loss", choice("loss", LOSSES)),
      field("Optimiser", choice("optimizer", ["sgd", "adam"])),
    ),
    el(
      "div",
      { class: "row" },
      field("Learning rate", number("learning_rate", "any")),
      field("Epochs", number("epochs", 1)),
      field("Batch size", number("batch_size", 1)),
    ),
    checkbox("Stage the result, for a rollout", el("input", { name: "stage", value: "true" })),
    muted("The result becomes the next version, unless its loss ends worse."),
    el("div", { class: "row" }, submitButton("Start training")),
  );
  return node;
}
