// Try a request with tensors, from the generated example or from a file.

import { modelPath, sendForJson, withQuery } from "./api.js";
import { button, el, fill, onChange } from "./dom.js";
import { problemBox } from "./feedback.js";
import { formatJson } from "./json.js";
import { requestEditor } from "./request-editor.js";
import { tensorReply } from "./tensor-reply.js";
import { workbench } from "./workbench.js";

const MOST_EDITED_BYTES = 200_000;

export function predictPanel(id) {
  const editor = requestEditor({ label: "Request", accept: ".json,.npy,.npz", asText: smallJson });
  const exampleProblem = el("div", { "aria-live": "polite" });
  let model;
  let example = "";
  let latestExample = 0;

  async function loadExample(overwrite = false) {
    const turn = ++latestExample;
    const path = withQuery(modelPath(id, "example"), { version: bench.version() || undefined });
    // Inputs that did not run still show the shapes to fill in.
    const [body, problem] = await sendForJson(path).then(
      (reply) => [reply, null],
      (refusal) => [refusal.inputs && { inputs: refusal.inputs }, refusal],
    );
    if (turn < latestExample) return;
    fill(exampleProblem, problem && problemBox(problem));
    if (!body) return;
    const isUntouched = editor.body() === example;
    delete body.sequence; // the page numbers the steps, and says so in the query
    example = formatJson(body);
    if (overwrite || isUntouched) editor.setText(example);
  }

  // The text goes as it was typed, so JavaScript rounds no integer in it.
  function request() {
    const body = editor.body();
    const type = body instanceof File ? "application/octet-stream" : "application/json";
    return { route: "predict", body, headers: { "content-type": type }, mayNameSequence: true };
  }

  const bench = workbench({
    id,
    fields: [editor.node, exampleProblem],
    controls: [editor.chooseFile, button("Use the example", () => loadExample(true))],
    request,
    show: (reply) => tensorReply(reply, model),
    onVersion: loadExample,
  });
  const followModel = onChange(() => loadExample());

  function update(latest) {
    bench.update((model = latest));
    followModel(model.version, model.inputs);
  }

  return { node: bench.node, update };
}

/** Anything else, such as NumPy's files or UTF-16, is for the server to read. */
async function smallJson(file) {
  if (file.size > MOST_EDITED_BYTES) return null;
  const text = await file.text();
  return /^\s*\{/.test(text) && !/[\0\uFFFD]/.test(text) ? text : null;
}
