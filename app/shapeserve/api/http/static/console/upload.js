// Sends a model file, as a new model or as the next version of one.

import { beginActivity } from "./activity.js";
import { carryOut, change } from "./changes.js";
import { ask } from "./dialogs.js";
import { el, field, muted } from "./dom.js";
import { problemLines } from "./feedback.js";
import { listing, refresh } from "./listing.js";
import { isPipeline, isSplit } from "./model.js";
import { linkTo } from "./place.js";

const NEW_ID = /^\w[\w.-]{0,127}$/;
const ID_RULE =
  "Use up to 128 letters, digits, _, . and -, and start with neither of the last two.";
const PRUNING = "The server keeps a limited number of uploads, and may delete the oldest.";

export async function addModel() {
  const chosen = await askForModel();
  if (!chosen) return;
  const { id, file } = chosen;
  const place = location.hash;
  const isDone = await add(id, file);
  const hasMovedOn = location.hash !== place || document.querySelector("dialog");
  if (isDone && !hasMovedOn) location.hash = linkTo(id);
}

export function addVersion(id, file) {
  return change(id, `Upload to ${id}`, (model) => ({
    question: `Upload a new version of ${id}?`,
    consequences: [
      `${file.name} serves in place of version ${model.version} as soon as it has loaded.`,
      isSplit(model) && "The split ends.",
      PRUNING,
    ],
    accept: "Upload",
    request: { method: "PUT", body: file },
    done: (reply) => `Uploaded ${id} as version ${reply.version}.${lost(model, reply)}`,
  }));
}

export function stageVersion(id, file) {
  return change(id, `Stage a version of ${id}`, (model) => ({
    question: `Stage a new version of ${id}?`,
    consequences: [
      `${file.name} is kept in memory, and answers only requests that name it.`,
      PRUNING,
    ],
    accept: "Stage",
    kind: "primary",
    request: { method: "PUT", body: file, query: { stage: true } },
    done: (reply) => `Staged version ${reply.staged_version} of ${id}.${lost(model, reply)}`,
  }));
}

function lost(before, after) {
  const gone = before.versions.filter((version) => !after.versions.includes(version));
  return gone.length ? ` No longer kept: version ${gone.join(", ")}.` : "";
}

async function add(id, file) {
  const activity = beginActivity(`Add ${id}`);
  activity.progress("Checking the id…");
  await refresh(); // it may have been taken while the form was open
  if (listing.failure) {
    activity.end("bad", problemLines(listing.failure), el("p", {}, "Nothing was sent."));
    return false;
  }
  if (listing.models.some((model) => model.id === id)) {
    activity.drop();
    return addVersion(id, file);
  }
  const done = ({ version, versions }) =>
    versions.length > 1
      ? { warning: `Someone else added ${id} meanwhile. Yours serves, as version ${version}.` }
      : `Uploaded ${id} as version ${version}.`;
  const planned = { request: { method: "PUT", body: file }, done };
  return carryOut(id, activity, planned, () => ({ "if-none-match": "*" }));
}

async function askForModel() {
  const id = el("input", { required: true, spellcheck: "false", oninput: check });
  const file = el("input", { type: "file", required: true, onchange: suggest });
  const verdict = el("p", { class: "muted", "aria-live": "polite" });
  let suggested = "";

  function suggest() {
    if (id.value && id.value !== suggested) return; // the user's own stays
    id.value = suggested = idFor(file.files[0]?.name ?? "");
    check();
  }

  function check() {
    id.setCustomValidity(id.value ? objection(id.value) : "");
    verdict.textContent = id.value && id.validationMessage;
  }

  const content = [
    field("Model file", file),
    field("Id", id),
    verdict,
    muted("ONNX, MindIR or an operator description; or a zip or tar archive of its folder."),
  ];
  const isAccepted = await ask({ title: "Add a model", content, accept: "Upload" });
  return isAccepted && { id: id.value, file: file.files[0] };
}

function idFor(fileName) {
  const words = fileName.replace(/(\.tar)?\.[^.]*$/, "").split(/[^\w.-]+/);
  const joined = words.filter(Boolean).join("-");
  return joined.replace(/^[.-]+/, "").slice(0, 128);
}

/** The server's rules, so that the form is still open to put it right. */
function objection(id) {
  const ids = listing.models.map((model) => model.id);
  const same = listing.models.find((model) => model.id === id);
  if (same) return isPipeline(same) ? "That is a pipeline, which has no model file." : "";
  if (!NEW_ID.test(id)) return ID_RULE;
  const twin = ids.find((other) => other.toLowerCase() === id.toLowerCase());
  return twin ? `It differs from the model ${twin} only by letter case.` : "";
}
