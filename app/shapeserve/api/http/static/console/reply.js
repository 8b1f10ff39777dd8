// Sends a request, and shows its reply with its version, time and size, and whether it still holds.

import { send } from "./api.js";
import { button, el, fill, muted, onChange } from "./dom.js";
import { eventLog } from "./event-log.js";
import { noticeBox, problemBox } from "./feedback.js";
import { counted, formatBytes, formatSeconds } from "./format.js";
import { shareOf } from "./model.js";
import { Problem } from "./problem.js";
import { followStream } from "./streamed-reply.js";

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
  const content = el("div", { class: "stack", "aria-live": "polite", tabindex: -1 });
  // A screen reader should announce the footer, and not all of this.
  const views = el("div", { class: "stack", "aria-live": "off" });
  const state = muted("");
  const stop = button("Stop", () => running.abort());
  const progress = el("div", { class: "row apart" }, state, stop);
  let running = null;
  let shown = null; // the request that the content is about, and the version that answered it
  let current, model, wasStreamed;

  /** `asStep(request)` may make it a step of a sequence. */
  async function run(request, asStep) {
    if (running?.isStep) return; // giving a step up would leave its sequence in doubt
    const note = running ? "Running this in place of the request before…" : "Running…";
    running?.abort();
    const own = (running = new AbortController());
    fill(state, note);
    fill(views);
    settle([views, progress]);
    let sent, step, outcome, failure;
    try {
      step = asStep((sent = request()));
      own.isStep = Boolean(step.ended);
      outcome = await exchange(step, own.signal);
    } catch (problem) {
      failure = problem;
      const isStopped = own.signal.aborted && problem instanceof Problem;
      outcome = { last: isStopped ? noticeBox("You stopped this request.") : problemBox(problem) };
    }
    step?.ended?.(failure);
    if (own !== running) return;
    running = null;
    const { last, version, bytes } = outcome;
    const hadFocus = progress.contains(document.activeElement);
    // The views stay where they are, with their focus and how far they are scrolled.
    progress.replaceWith(el("div", { class: "stack" }, last));
    if (failure) views.remove();
    if (hadFocus) content.focus();
    shown = sent && { sent, version, wasServing: shareOf(model, version) > 0 };
    warn(doubt());
    if (bytes) remember(release, bytes);
  }

  async function exchange(sent, signal) {
    const started = performance.now();
    const options = { method: "POST", body: sent.body, headers: sent.headers, signal };
    const { stream, ...whole } = await send(sent.path, { ...options, mayStream: true });
    if (signal.aborted) throw new Problem("the request was given up");
    wasStreamed = Boolean(stream);
    const { blob, ending, count } = stream ? await showStream(stream, signal) : whole;
    const seconds = (performance.now() - started) / 1000;
    const { headers } = whole;
    const reply = { blob, headers, sent, version: headers.get("x-model-version") };
    const file = stream ? blob : await showWhole(reply, signal);
    const facts = [
      sent.step && `Step ${sent.step}`,
      reply.version && `Version ${reply.version}`,
      stream && counted(count, "event"),
      formatSeconds(seconds),
      formatBytes(blob.size),
    ];
    const footer = el(
      "div",
      { class: "row apart" },
      el("span", { class: "muted" }, facts.filter(Boolean).join(" · ")),
      button("Download", () => download(file, sent.saveAs)),
    );
    return { last: [ending, footer], version: reply.version, bytes: blob.size };
  }

  async function showStream(stream, signal) {
    const log = eventLog();
    fill(views, log.node);
    fill(state, "Streaming…");
    return { ...(await followStream(stream, log, signal, MOST_SHOWN_BYTES)), count: log.count() };
  }

  /** Gives the file to download. */
  async function showWhole(reply, signal) {
    const isShown = reply.blob.size <= MOST_SHOWN_BYTES;
    const file = (isShown && (await keep?.(reply))) || reply.blob;
    const nodes = isShown
      ? await show({ ...reply, file })
      : noticeBox("This reply is too large to show here. Download it instead.");
    if (signal === running?.signal) fill(views, nodes);
    return file;
  }

  function release() {
    fill(views);
    settle(blank("This reply was let go to save memory. Run the request again."));
  }

  function settle(nodes) {
    kept.delete(release);
    shown = null;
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
  return { node: [caveat, content], run, compare, wasStreamed: () => wasStreamed };
}

export function isSameRequest(one, other) {
  return one?.path === other?.path && one?.body === other?.body;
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
