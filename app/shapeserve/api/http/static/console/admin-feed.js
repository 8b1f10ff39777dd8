// Polls a route that needs the admin key, without asking for the key until the user wants to.

import { requireAdmin, sendForJson } from "./api.js";
import { button, el, fill, onChange } from "./dom.js";
import { problemBox } from "./feedback.js";

/** `show` gets each reply, or null when there is none; `node` then says why. */
export function adminFeed(path, show) {
  const node = el("div", { class: "stack", "aria-live": "polite" });
  let failure = null;
  let calls = 0;
  let shownCall = 0;

  async function load() {
    const call = ++calls;
    const [reply, problem] = await sendForJson(path, { role: "admin", background: true }).then(
      (answer) => [answer, null],
      (refusal) => [null, refusal],
    );
    if (call < shownCall) return;
    shownCall = call;
    fail(problem);
    await show(reply);
  }

  function fail(problem) {
    failure = problem;
    explain(failure?.message);
  }

  const explain = onChange(() => {
    const isLocked = Boolean(failure?.isAboutAccess);
    const enterKey = button("Enter the admin key", () => requireAdmin().then(load, fail));
    fill(
      node,
      failure && problemBox(failure, isLocked ? "plain" : "bad"),
      isLocked && el("p", {}, enterKey),
    );
  });

  return { node, load, poll: () => failure?.isAboutAccess || load() };
}
