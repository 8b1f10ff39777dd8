// Sends a change that the server checks against its callers, and forces it if the user says so.

import { sendAsAdmin } from "./api.js";
import { ask } from "./dialogs.js";
import { el } from "./dom.js";

export async function sendUnlessBreaking(method, path, body, query = {}) {
  const send = (force) =>
    sendAsAdmin(method, `${path}?${new URLSearchParams({ ...query, force })}`, body);
  try {
    return await send(false);
  } catch (problem) {
    if (!problem.differences) throw problem;
    const items = problem.differences.map((difference) => el("li", {}, difference));
    const question = { title: "Break its callers?", content: el("ul", {}, items), kind: "danger" };
    if (!(await ask({ ...question, accept: "Go on anyway" }))) throw problem;
    return send(true);
  }
}
