// Texts in their ranking, or each with its labels.

import { bestOf, scoreBars } from "./bars.js";
import { el, muted } from "./dom.js";
import { formatCount } from "./format.js";

const MOST_SHOWN = 100;

export function ranking(texts, results) {
  const row = ({ index, score, truncated }, at) => {
    const cut = truncated && el("em", { class: "muted" }, " (cut to fit)");
    return { label: [el("strong", {}, `${at + 1}. `), el("bdi", {}, texts[index]), cut], score };
  };
  const bars = scoreBars(results.slice(0, MOST_SHOWN).map(row));
  bars.classList.add("ranking");
  return [bars, leftOut(results)];
}

export function labelledTexts(inputs, results, allLabels) {
  const item = (labels, at) => {
    const title = [inputs[at]].flat().map((text) => el("p", { dir: "auto" }, text));
    return el("li", { class: "output" }, title, scoreBars(labels));
  };
  const items = results.slice(0, MOST_SHOWN).map(item);
  return [
    el("ul", { class: "stack", "aria-label": "Labels" }, items),
    bestOf(results[0], allLabels),
    leftOut(results),
  ];
}

function leftOut({ length }) {
  const note = `The first ${MOST_SHOWN} of ${formatCount(length)}. The download has them all.`;
  return length > MOST_SHOWN && muted(note);
}
