// A resize, and its undoing. Each ends by saying which shapes the model really has.

import { change } from "./changes.js";
import { button, el } from "./dom.js";
import { candidates } from "./model.js";
import { insist } from "./problem.js";
import { dimsOf, shapesText } from "./specs.js";

// What a refusal's hint may ask the user to say.
const CHOICES = [
  { key: "force", value: true, label: "Force the resize" },
  { key: "row_by_row", value: true, label: "Answer each row alone" },
  { key: "row_by_row", value: false, label: "Use the graph's own answer" },
];

/** `readEdits()` gives specs, made from the inputs `seen`. `onRetry` gets any further attempt. */
export function resize(id, seen, readEdits, onRetry, options = {}) {
  return change(id, `Resize ${id}`, (model) => {
    const inputs = readEdits();
    insist(inputs.length, "no dim has been edited");
    insist(shapesText(model.inputs) === shapesText(seen), "its shapes changed while you edited");
    const edited = (specs) => specs.filter(({ name }) => inputs.some((spec) => spec.name === name));
    const chosen = CHOICES.filter(({ key, value }) => options[key] === value);
    const isEmpty = ({ shape, shape_range }) =>
      shape.includes(0) || shape_range?.some(([, high]) => high === 0);

    function done(reply) {
      const isAsAsked = dimsText(edited(reply.inputs)) === dimsText(inputs);
      const now = `It takes ${shapesText(reply.inputs)}.`;
      return isAsAsked ? `Resized. ${now}` : { warning: `Not quite as you asked. ${now}` };
    }

    function remedies(problem, dismiss) {
      const retry = ({ key, value, label }) =>
        button(label, () => {
          dismiss();
          onRetry(resize(id, seen, () => inputs, onRetry, { ...options, [key]: value }));
        });
      const buttons = CHOICES.filter(({ key }) => problem.hint?.includes(key)).map(retry);
      return buttons.length > 0 && el("div", { class: "row" }, buttons);
    }

    return {
      question: `Resize ${id}?`,
      consequences: [
        `Now: ${shapesText(edited(model.inputs))}.`,
        `Then: ${shapesText(inputs)}.`,
        "Requests of other shapes are refused from then on.",
        inputs.some(isEmpty) && el("strong", {}, "A dim of 0 lets only empty tensors through."),
        ...chosen.map(({ label }) => `You chose: ${label}.`),
        reach(model),
      ],
      accept: "Resize",
      request: { method: "POST", route: ["resize"], body: JSON.stringify({ inputs, ...options }) },
      done,
      remedies,
    };
  });
}

export function undoResize(id) {
  return change(id, `Reset the shapes of ${id}`, (model) => ({
    question: `Undo any resize of ${id}?`,
    consequences: [
      "It goes back to the shapes of its file, or to those that its settings give.",
      "Requests that only the resize lets through are refused from then on.",
      reach(model),
    ],
    accept: "Reset",
    request: { method: "DELETE", route: ["resize"] },
    done({ inputs }) {
      const isSame = shapesText(inputs) === shapesText(model.inputs);
      return `${isSame ? "Its shapes are as they were" : "Reset"}. It takes ${shapesText(inputs)}.`;
    },
  }));
}

function reach(model) {
  return candidates(model).length > 0 && "This also reaches the versions on trial.";
}

function dimsText(specs) {
  return JSON.stringify(specs.map((spec) => spec.shape && dimsOf(spec).map(({ text }) => text)));
}
