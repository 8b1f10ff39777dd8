// Calls to the server, which ask for a key when they are refused for want of one.

import { parseJson } from "./json.js";
import { askForKey, authorization } from "./keys.js";
import { Problem } from "./problem.js";

const ROOT = new URL("..", import.meta.url);
const POLL_TIMEOUT_MS = 15_000;

export function modelPath(id, ...rest) {
  return ["models", ...[id, ...rest].map(encodeURIComponent)].join("/");
}

/** Parameters that are false or undefined are left out. */
export function withQuery(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value || value === "");
  const query = new URLSearchParams(given);
  return query.size ? `${path}?${query}` : path;
}

export function urlOf(path) {
  return new URL(path, ROOT).href;
}

/**
 * The reply's `blob` and `headers`. `role` is "api" or "admin". A `background` call is one that the
 * user did not make, so it opens no dialog and does not wait for long. One that `mayStream` gets a
 * `stream` in place of the blob, if the reply is of server-sent events.
 */
export async function send(path, options = {}) {
  const { role = "api", background = false } = options;
  for (;;) {
    const key = authorization(role);
    try {
      return await sendOnce(path, options, key);
    } catch (problem) {
      // A 403 with no key sent means that the server has none, and admits only local callers.
      const keyWouldHelp = problem.status === 401 || (problem.status === 403 && key);
      if (background || !keyWouldHelp || !(await askForKey(role, problem))) throw problem;
    }
  }
}

export async function sendForJson(path, options) {
  return jsonOf(await send(path, options));
}

export async function jsonOf({ blob }) {
  const text = await blob.text();
  try {
    return parseJson(text);
  } catch {
    throw new Problem("the reply is not JSON", { hint: "a proxy may have answered instead" });
  }
}

export async function requireAdmin() {
  await send("ui/admin", { role: "admin" });
}

async function sendOnce(path, options, key) {
  const { method = "GET", body, headers, signal, background, mayStream } = options;
  const request = {
    method,
    body,
    headers: { ...headers, ...(key && { authorization: key }) },
    signal: background ? AbortSignal.timeout(POLL_TIMEOUT_MS) : signal,
    cache: "no-store",
  };
  let reply, blob;
  try {
    reply = await fetch(urlOf(path), request);
    const isStream = reply.headers.get("content-type")?.startsWith("text/event-stream");
    if (mayStream && reply.ok && isStream) return { stream: reply.body, headers: reply.headers };
    blob = await reply.blob();
  } catch {
    // A browser does not tell these causes apart.
    const hint = "or the file is past the server's size limit, or has changed since it was chosen";
    throw new Problem("the server is not answering", { hint: body instanceof Blob ? hint : "" });
  }
  if (reply.ok) return { blob, headers: reply.headers };
  const { status } = reply;
  const refusal = readRefusal(await blob.text(), status);
  throw refusal ?? new Problem(`the reply was HTTP ${status}`, { status });
}

/** The Problem that the server's JSON describes, or null. */
export function readRefusal(text, status) {
  try {
    const { error, code, hint, inputs, differences } = JSON.parse(text);
    const suffix = `; ${hint}`;
    const message = hint && error.endsWith(suffix) ? error.slice(0, -suffix.length) : error;
    const details = { hint, code, status, inputs, differences };
    if (typeof message === "string") return new Problem(message, details);
  } catch {
    // It is a proxy's page, not our JSON.
  }
  return null;
}
