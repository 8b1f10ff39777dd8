// Sends a model file, as a new model or as the next version of one.

import { modelPath } from "./api.js";
import { sendUnlessBreaking } from "./breaking.js";
import { ask, confirm } from "./dialogs.js";
import { el, field, muted } from "./dom.js";
import { changeBox } from "./feedback.js";
import { formatBytes } from "./format.js";
import { linkTo } from "./place.js";

export async function addModel(ids, outcome, refresh) {
  // The server has the rules for an id; these would change the URL before it saw them.
  const id = el("input", { required: true, pattern: "[^.\\/][^\\/]*", spellcheck: "false" });
  const onchange = () => (id.value ||= file.files[0]?.name.replace(/\.[^.]*$/, "") ?? "");
  const file = el("input", { type: "file", required: true, onchange });
  const content = [
    field("Model file", file),
    field("Id", id),
    muted("ONNX, MindIR or an operator description; or a zip or tar archive of its folder."),
  ];
  if (!(await ask({ title: "Add a model", content, accept: "Upload" }))) return;
  if (ids.includes(id.value) && !(await confirmReplacing(id.value, file.files[0]))) return;
  await upload(id.value, file.files[0], outcome, async () => {
    await refresh();
    location.hash = linkTo(id.value);
  });
}

export async function addVersion(id, file, stage, outcome, refresh) {
  if (stage || (await confirmReplacing(id, file))) await upload(id, file, outcome, refresh, stage);
}

function confirmReplacing(id, file) {
  const consequence =
    `${file.name} serves as soon as it has loaded. ` +
    "The server keeps a limited number of uploads, and deletes the oldest.";
  return confirm(`Upload a new version of ${id}?`, consequence, "Upload");
}

function upload(id, file, outcome, afterwards, stage = false) {
  return outcome.run(`Uploading ${file.name} (${formatBytes(file.size)})…`, async () => {
    const reply = await sendUnlessBreaking("PUT", modelPath(id), file, { stage });
    await afterwards();
    const done = stage
      ? `Staged version ${reply.staged_version} of ${id}.`
      : `Uploaded ${id} as version ${reply.version}.`;
    return changeBox(done, reply);
  });
}
