// Messages, notices and problems, in boxes.

import { el } from "./dom.js";
import { Problem } from "./problem.js";

export function messageBox(kind, ...content) {
  return el("div", { class: `message ${kind}` }, content);
}

export function noticeBox(text) {
  return messageBox("warning", sentence(text));
}

export function problemBox(problem, kind = "bad") {
  return messageBox(kind, problemLines(problem, kind === "bad"));
}

/** Throws anything but a Problem again: that is a bug, and belongs in the browser's log. */
export function problemLines(problem, withCode = true) {
  if (!(problem instanceof Problem)) throw problem;
  return [
    el("p", {}, sentence(problem.message)),
    problem.hint ? el("p", { class: "hint" }, sentence(problem.hint)) : null,
    withCode && problem.code && el("code", {}, `${problem.status ?? ""} ${problem.code}`.trim()),
  ];
}

/** Only a plain word gains a capital, since a message may start with a name. */
export function sentence(text) {
  return text.replace(/^[a-z]+(?= )/, (word) => word[0].toUpperCase() + word.slice(1));
}
