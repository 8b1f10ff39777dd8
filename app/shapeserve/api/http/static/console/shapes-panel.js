// Edit the inputs' dims, see the outputs that they would give, and apply them as a resize.

import { modelPath, sendForJson } from "./api.js";
import { button, el, field, fill, form, muted, onChange } from "./dom.js";
import { noticeBox, problemBox } from "./feedback.js";
import { isPipeline } from "./model.js";
import { resize, undoResize } from "./shape-changes.js";
import { dimsOf, readSpec, specTable } from "./specs.js";

const TYPING_PAUSE_MS = 200;
const HELP =
  "A dim is a size such as 8, a range such as 1..32, or -1 for any. " +
  "Dims of one name change together.";

export function shapesPanel(id) {
  const fields = el("div", { class: "stack", oninput: edited });
  const preview = el("div", { "aria-live": "polite" });
  const notice = el("div", { "aria-live": "polite" });
  let model, timer;
  let editors = [];
  let latestPreview = 0;
  let ownChanges = 0;

  function startOver() {
    const losesEdits = !ownChanges && editors.some((each) => each.isEdited());
    fill(notice, losesEdits && noticeBox("The model's shapes changed, and replaced your edits."));
    editors = model.inputs.filter((spec) => !spec.kind).map(editor);
    fill(fields, editors.length ? editors.map(({ node }) => node) : muted("No input is a tensor."));
    showPreview();
  }

  const editedSpecs = () => editors.filter((each) => each.isEdited()).map((each) => each.spec());

  function edited({ target }) {
    // The server takes what two dims of one name have in common, so one left behind would hold.
    for (const other of target.dataset.dim ? fields.querySelectorAll("input") : []) {
      if (other !== target && other.dataset.dim === target.dataset.dim) other.value = target.value;
    }
    fill(notice);
    latestPreview += 1;
    preview.ariaBusy = "true";
    clearTimeout(timer);
    timer = setTimeout(showPreview, TYPING_PAUSE_MS);
  }

  async function showPreview() {
    const turn = ++latestPreview;
    const shown = await previewOutputs().then(
      (outputs) => specTable(outputs, "Predicted outputs"),
      problemBox,
    );
    if (turn === latestPreview) fill(preview, shown).ariaBusy = null;
  }

  async function previewOutputs() {
    const inputs = editedSpecs();
    if (!inputs.length) return model.outputs;
    const body = JSON.stringify({ inputs });
    return (await sendForJson(modelPath(id, "shapes"), { method: "POST", body })).outputs;
  }

  async function own(changing) {
    ownChanges += 1;
    if (await changing) startOver();
    ownChanges -= 1;
  }

  const apply = () => own(resize(id, model.inputs, editedSpecs, own));
  const reset = () => own(undoResize(id));
  const help = muted("");
  const buttons = [button("Apply resize", apply, "primary"), button("Reset", reset)];
  const actions = el("div", { class: "row" }, buttons);
  const node = el(
    "div",
    { class: "columns" },
    form(
      { class: "stack" },
      showPreview,
      el("h2", {}, "Input dims"),
      notice,
      fields,
      help,
      actions,
    ),
    el("div", { class: "stack" }, el("h2", {}, "Outputs with these dims"), preview),
  );
  const followInputs = onChange(startOver);
  const followOutputs = onChange(showPreview);

  function update(latest) {
    model = latest;
    actions.hidden = isPipeline(model);
    const effect = actions.hidden
      ? "A pipeline has no resize: resize the models of its steps."
      : "Nothing is resized until you apply it.";
    fill(help, `${HELP} ${effect}`);
    followInputs(model.inputs);
    followOutputs(model.outputs);
  }

  return { node, update };
}

function editor(spec) {
  const isRanked = Boolean(spec.shape);
  const dims = isRanked ? dimsOf(spec) : [{ text: "", name: "dims, with commas between" }];
  const inputs = dims.map(({ text, name }) =>
    el("input", {
      value: text,
      class: isRanked && "dim",
      "data-dim": isRanked && name,
      autocomplete: "off",
      spellcheck: "false",
    }),
  );
  const texts = () => (isRanked ? inputs.map(({ value }) => value) : inputs[0].value.split(","));
  const labelled = inputs.map((input, axis) => field(dims[axis].name ?? `axis ${axis}`, input));
  return {
    node: el(
      "fieldset",
      {},
      el("legend", {}, spec.name),
      dims.length ? el("div", { class: "row bottom" }, labelled) : muted("A scalar has no dims."),
    ),
    isEdited: () => inputs.some((input) => input.value.trim() !== input.defaultValue),
    spec: () => readSpec(spec.name, texts()),
  };
}
