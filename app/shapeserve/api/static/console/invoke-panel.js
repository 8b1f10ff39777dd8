// Try a model's hooks with text, JSON or a file.

import { modelPath } from "./api.js";
import { el, form, muted, submitButton } from "./dom.js";
import { outcome } from "./feedback.js";
import { parseJson } from "./json.js";
import { textView, valuesView } from "./outputs.js";
import { briefUrl, sendAndShow } from "./reply.js";
import { requestEditor } from "./request-editor.js";

const PICTURE = /^image\/(png|jpeg|gif|webp)\b/;

export function invokePanel(id) {
  const editor = requestEditor({ label: "Text or JSON", placeholder: "Text, or JSON" });
  const result = outcome(el("div", { class: "blank" }, muted("Send something to see the reply.")));

  const run = () =>
    result.run("Running…", () => {
      const body = editor.body();
      return sendAndShow(modelPath(id, "invoke"), { body, type: mediaType(body) }, show);
    });

  const node = el(
    "div",
    { class: "columns" },
    form(
      { class: "stack" },
      run,
      el("h2", {}, "For the model's hooks"),
      editor.node,
      el("div", { class: "row" }, submitButton("Run"), editor.chooseFile),
    ),
    el("section", { class: "stack", "aria-label": "Reply" }, el("h2", {}, "Reply"), result.node),
  );
  return { node };
}

function mediaType(body) {
  if (body instanceof Blob) return body.type || "application/octet-stream";
  return /^\s*["[{]/.test(body) && isJson(body) ? "application/json" : "text/plain; charset=utf-8";
}

function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

async function show(blob) {
  if (PICTURE.test(blob.type)) return el("img", { src: briefUrl(blob), alt: "The hook's reply" });
  if (!/^text\/|json/.test(blob.type)) return muted(`The reply is ${blob.type || "binary"}.`);
  const text = await blob.text();
  return blob.type.includes("json") && isJson(text) ? valuesView(parseJson(text)) : textView(text);
}
