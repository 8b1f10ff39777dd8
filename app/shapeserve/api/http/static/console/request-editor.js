// The body of a request: text to edit, or a file that is sent as it is.

import { button, el, field, fill } from "./dom.js";
import { formatBytes } from "./format.js";

/** `asText(file)` may give a file's text, which then goes into the editor. */
export function requestEditor({ label, placeholder, accept, asText }) {
  const text = el("textarea", { "aria-label": label, placeholder, spellcheck: "false" });
  const chosen = el("div", { class: "chosen-file", hidden: true });
  const picker = el("input", { type: "file", accept, hidden: true, onchange: pick });
  let file = null;

  async function pick() {
    const [picked] = picker.files;
    if (!picked) return;
    picker.value = ""; // or choosing the same file again would be no change
    const content = await asText?.(picked);
    if (typeof content === "string") return setText(content);
    const remove = button("Remove", () => {
      setFile(null);
      text.focus();
    });
    fill(chosen, el("strong", {}, picked.name), formatBytes(picked.size), remove);
    setFile(picked);
  }

  function setFile(picked) {
    file = picked;
    text.hidden = file !== null;
    chosen.hidden = file === null;
    text.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function setText(content) {
    text.value = content;
    setFile(null);
  }

  return {
    node: el("div", {}, text, chosen, picker),
    chooseFile: button("Choose a file", () => picker.click()),
    body: () => file ?? text.value,
    setText,
  };
}

/** Query parameters, as they are written in a URL. */
export function queryEditor(label, placeholder) {
  const input = el("input", { placeholder, autocomplete: "off", spellcheck: "false" });
  const parameters = () => Object.fromEntries(new URLSearchParams(input.value.trim()));
  return { node: field(label, input), parameters };
}
