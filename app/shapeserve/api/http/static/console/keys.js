// The API key and the admin key. They live in this page's memory, and are stored nowhere.

import { ask } from "./dialogs.js";
import { el, field } from "./dom.js";
import { problemBox } from "./feedback.js";

const NAMES = { api: "API key", admin: "Admin key" };
const keys = {};
const asking = {};

/** The admin key opens every route, and may have been typed for either role. */
export function authorization(role) {
  const key = keys[role] ?? keys.admin ?? keys.api;
  // A header holds bytes, and the server compares them with the key's UTF-8.
  return key && `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
}

/** Whether inference needs a key. With only an admin key set, it does not. */
export function needsApiKey() {
  return "api" in keys;
}

/** Whether one was entered. Calls that are refused together share a dialog. */
export function askForKey(role, refusal) {
  asking[role] ??= enterKey(role, refusal).finally(() => delete asking[role]);
  return asking[role];
}

async function enterKey(role, refusal) {
  const isRetry = role in keys;
  delete keys[role];
  const input = el("input", { type: "password", required: true, pattern: ".*\\S.*" });
  const entered = await ask({
    title: `${NAMES[role]} needed`,
    content: [problemBox(refusal, isRetry ? "bad" : "plain"), field(NAMES[role], input)],
    accept: "Continue",
    outlastsPlace: true,
  });
  if (entered) keys[role] = input.value.trim();
  document.getElementById("forget-keys").hidden = !Object.keys(keys).length;
  return entered;
}
