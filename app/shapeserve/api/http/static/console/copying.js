// Copies a request as code, and shows what was copied.

import { button, el, fill, muted } from "./dom.js";
import { problemBox } from "./feedback.js";
import { isSameRequest } from "./reply.js";
import { asCurl, asPython } from "./snippets.js";

/** `asCode(request)` adds what only the code needs. */
export function copyButtons(request, asCode) {
  const result = el("div", { class: "stack", "aria-live": "polite" });
  let copied = null;

  async function copy(write) {
    try {
      copied = request();
    } catch (problem) {
      return fill(result, problemBox(problem));
    }
    const code = el(
      "pre",
      { tabindex: 0, "aria-label": "Code", "aria-live": "off" },
      write(asCode(copied)),
    );
    const verdict = muted("");
    const where =
      copied.body instanceof File ? ` Run it in the folder of ${copied.body.name}.` : "";
    fill(result, verdict, code);
    try {
      await navigator.clipboard.writeText(code.textContent);
      fill(verdict, `Copied.${where}`);
    } catch {
      // A page from plain HTTP has no clipboard, unless it is from this machine.
      getSelection().selectAllChildren(code);
      fill(verdict, `The browser would not copy it, so it is selected for you to copy.${where}`);
    }
  }

  const buttons = [
    button("Copy as curl", () => copy(asCurl), "link"),
    button("Copy as Python", () => copy(asPython), "link"),
  ];
  return {
    node: [el("div", { class: "row links" }, buttons), result],
    compare: (current) => isSameRequest(copied, current) || fill(result),
  };
}
