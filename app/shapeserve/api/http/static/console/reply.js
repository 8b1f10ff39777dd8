// Sends a request, and shows its reply with its version, time and size, and whether it still holds.

import { send } from "./api.js";
import { button, el, fill, muted, onChange } from "./dom.js";
import { noticeBox, problemBox } from "./feedback.js";
import { formatBytes, formatSeconds } from "./format.js";
import { shareOf } from "./model.js";
import { Problem } from "./problem.js";

const MOST_SHOWN_BYTES = 64e6; // parsed, it takes several times as much
const MOST_KEPT_BYTES = 128e6; // over all the models that have been opened
const RELEASE_MS = 60_000;

const kept = new Map(); // the size of each reply, by the function that lets go of it

/**
 * `show(reply)` gives the nodes for a reply that is small enough to show. It has the `blob`, the
 * `headers`, the `version`, what was `sent`, and the `file` to download, which `keep(reply)` may
 * make.
 */
export function replyView(show, keep) {
  const caveat = el("div", { "aria-live": "polite" });
  const blank = (text) => el("div", { class: "blank" }, muted(text));
  const content = el("div", { class: "stack", "aria-live": "polite" });
  let running = null;
  let shown = null; // the request that the content is about, and the version that answered it
  let current, model;

  async function run(request) {
    const note = running ? "Running this in place of the request before…" : "Running…";
    running?.abort();
    const own = (running = new AbortController());
    settle(null, muted(note));
    let sent, outcome;
    try {
      sent = request();
      outcome = await exchange(sent, own.signal, show, keep);
    } catch (problem) {
      outcome = { nodes: problemBox(problem) };
    }
    if (own !== running) return;
    running = null;
    const { nodes, version, bytes } = outcome;
    settle(sent && { sent, version, wasServing: shareOf(model, version) > 0 }, nodes);
    if (bytes) remember(release, bytes);
  }

  function release() {
    settle(null, blank("This reply was let go to save memory. Run the request again."));
  }

  function settle(about, nodes) {
    kept.delete(release);
    shown = about;
    fill(content, nodes);
    warn(doubt());
  }

  function doubt() {
    if (!shown) return null;
    const { sent, version, wasServing } = shown;
    if (!isSameRequest(sent, current)) return "The request has changed since this reply.";
    const isReplaced = !sent.version && wasServing && !shareOf(model, version);
    return isReplaced ? `Version ${version} gave this reply, and no longer serves.` : null;
  }

  const warn = onChange((text) => {
    fill(caveat, text && noticeBox(text));
    content.classList.toggle("outdated", Boolean(text));
  });

  function compare(request, latest) {
    [current, model] = [request, latest];
    warn(doubt());
  }

  fill(content, blank("Run a request to see its reply."));
  return { node: [caveat, content], run, compare };
}

export function isSameRequest(one, other) {
  return one?.path === other?.path && one?.body === other?.body;
}

async function exchange(sent, signal, show, keep) {
  const started = performance.now();
  const options = { method: "POST", body: sent.body, headers: sent.headers, signal };
  const { blob, headers } = await send(sent.path, options);
  const seconds = (performance.now() - started) / 1000;
  if (signal.aborted) throw new Problem("another request took its place");
  const reply = { blob, headers, sent, version: headers.get("x-model-version") };
  const isShown = blob.size <= MOST_SHOWN_BYTES;
  const file = (isShown && (await keep?.(reply))) || blob;
  const facts = [
    reply.version && `Version ${reply.version}`,
    formatSeconds(seconds),
    formatBytes(blob.size),
  ];
  const footer = [
    el("span", { class: "muted" }, facts.filter(Boolean).join(" · ")),
    button("Download", () => download(file, sent.saveAs)),
  ];
  const views = isShown
    ? await show({ ...reply, file })
    : noticeBox("This reply is too large to show here. Download it instead.");
  const nodes = [
    // Of all this, a screen reader should announce only the footer.
    el("div", { class: "stack", "aria-live": "off" }, views),
    el("div", { class: "row apart" }, footer),
  ];
  return { nodes, version: reply.version, bytes: blob.size };
}

function remember(release, bytes) {
  kept.set(release, bytes);
  const total = () => [...kept.values()].reduce((sum, each) => sum + each);
  while (kept.size > 1 && total() > MOST_KEPT_BYTES) kept.keys().next().value();
}

/** A URL for the blob, which lasts long enough to load or to save it. */
export function briefUrl(blob) {
  const url = URL.createObjectURL(blob);
  setTimeout(() => URL.revokeObjectURL(url), RELEASE_MS);
  return url;
}

/** To a name with no extension, the browser adds one. */
function download(blob, name = "reply") {
  el("a", { href: briefUrl(blob), download: name }).click();
}
