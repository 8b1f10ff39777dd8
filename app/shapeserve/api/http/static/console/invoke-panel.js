// Try a model's hooks with text, JSON or a file.

import { el, muted } from "./dom.js";
import { jsonView, textView } from "./outputs.js";
import { briefUrl } from "./reply.js";
import { queryEditor, requestEditor } from "./request-editor.js";
import { workbench } from "./workbench.js";

const PICTURE = /^image\/(png|jpeg|gif|webp)\b/;

export function invokePanel(id) {
  const editor = requestEditor({
    label: "Text or JSON",
    placeholder: "Text or JSON for the hooks, or choose a file",
  });
  const query = queryEditor("Query", "threshold=0.5&top=3");
  const request = () => {
    const body = editor.body();
    const headers = { "content-type": mediaType(body) };
    return { route: "invoke", query: query.parameters(), body, headers };
  };
  const fields = [editor.node, query.node];
  return workbench({ id, fields, controls: editor.chooseFile, request, show, isForHooks: true });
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

async function show({ blob }) {
  if (PICTURE.test(blob.type)) return el("img", { src: briefUrl(blob), alt: "The hook's reply" });
  if (!/^text\/|json/.test(blob.type)) return muted(`The reply is ${blob.type || "binary"}.`);
  const text = await blob.text();
  return blob.type.includes("json") && isJson(text) ? jsonView(text) : textView(text);
}
