// The one way to change a model: read it afresh, ask, and send only if it is still as it was.

import { beginActivity } from "./activity.js";
import { jsonOf, modelPath, requireAdmin, send, sendForJson, withQuery } from "./api.js";
import { ask, pose } from "./dialogs.js";
import { el } from "./dom.js";
import { problemLines } from "./feedback.js";
import { formatBytes } from "./format.js";
import { refresh } from "./listing.js";
import { completed } from "./model.js";
import { Problem } from "./problem.js";

const NOT_STORED = "The state folder is read-only, so this will not outlast a restart.";
const LEFT = "You left the question, so nothing was sent.";
const reading = new Set();

/**
 * `plan(model)` is given the model as it is now, and throws a Problem if the change no longer fits.
 * It returns the `question`, its `consequences`, the word to `accept` it, the `request`, and
 * `done(reply)`, which gives a sentence or `{ warning }`. It may add `remedies(problem, dismiss)`
 * and a `signal` that withdraws the question. Resolves to whether the change was made.
 */
export async function change(id, title, plan) {
  if (reading.has(title)) return false; // a double click
  reading.add(title);
  const activity = beginActivity(title);
  let planned, seen;
  try {
    activity.progress("Reading the model…");
    seen = await read(id);
    planned = await plan(seen.model);
  } catch (problem) {
    await refresh();
    activity.end("bad", problemLines(problem), el("p", {}, "Nothing was changed."));
    return false;
  } finally {
    reading.delete(title);
  }
  activity.progress("Waiting for your answer…");
  const answer = await pose(questionOf(planned));
  if (answer === "accepted") return carryOut(id, activity, planned, () => conditionFor(id, seen));
  if (answer === "cancelled") activity.drop();
  else activity.end("warning", planned.signal?.reason ?? LEFT);
  return false;
}

/** Sends what the user has agreed to. `condition()` gives the headers that say on what terms. */
export async function carryOut(id, activity, { request, done, remedies }, condition) {
  const { body } = request;
  let reply;
  try {
    const isFile = body instanceof File;
    activity.progress(isFile ? `Sending ${body.name} (${formatBytes(body.size)})…` : "Working…");
    if (isFile) await requireAdmin(); // so that a large body is sent only once
    reply = await sendUnlessBreaking(id, request, condition);
  } catch (problem) {
    await refresh();
    activity.end("bad", failureLines(id, problem), remedies?.(problem, activity.drop));
    return false;
  }
  await refresh();
  const said = await done(reply);
  const lines = [said.warning ?? said, reply.persistent === false && NOT_STORED].filter(Boolean);
  activity.end(said.warning || lines.length > 1 ? "warning" : "good", lines.map(paragraph));
  return true;
}

async function read(id) {
  const reply = await send(modelPath(id));
  return { model: completed(await jsonOf(reply)), etag: reply.headers.get("etag") };
}

async function conditionFor(id, { model, etag }) {
  if (etag) return { "if-match": etag };
  // A proxy may drop the ETag. A second look is then the best that can be done.
  if (JSON.stringify((await read(id)).model) === JSON.stringify(model)) return {};
  throw new Problem("the model has changed", { status: 412 });
}

function questionOf({ question, consequences, accept, kind = "danger", signal }) {
  const content = consequences.filter(Boolean).map(paragraph);
  return { title: question, content, accept, kind, signal };
}

async function sendUnlessBreaking(id, { method, route = [], query, body }, condition) {
  const attempt = async (force) => {
    const path = withQuery(modelPath(id, ...route), { ...query, force });
    return sendForJson(path, { method, body, headers: await condition(), role: "admin" });
  };
  try {
    return await attempt(false);
  } catch (problem) {
    if (!problem.differences) throw problem;
    const items = problem.differences.map((difference) => el("li", {}, difference));
    const content = el("ul", { class: "points" }, items);
    const question = { title: `Break the callers of ${id}?`, content, kind: "danger" };
    if (!(await ask({ ...question, accept: "Go on anyway" }))) throw problem;
    return attempt(true);
  }
}

function failureLines(id, problem) {
  if (problem.status === 412) {
    return paragraph(`Not done: ${id} changed after you were asked. Look at it, and try again.`);
  }
  // Only the server's own refusal tells that the change was not made.
  const isUnknown = !problem.code && !(problem.status < 500);
  const doubt = "The change may have been made all the same. Look at the model before you retry.";
  return [problemLines(problem), isUnknown && paragraph(doubt)];
}

function paragraph(content) {
  return el("p", {}, content);
}
