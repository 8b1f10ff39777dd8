// A table in a box that scrolls.

import { el, fill } from "./dom.js";

/** Each of `rows` is a list of cells, and the first is the row's header. */
export function sheet(label, columns, rows = []) {
  const titles = columns.map((title) => el("th", { scope: "col" }, title));
  const parts = [el("thead", {}, el("tr", {}, titles)), el("tbody", {}, rows.map(row))];
  // Focusable, so that the keyboard can scroll a wide one.
  return el("div", { class: "sheet", tabindex: 0 }, el("table", { "aria-label": label }, parts));
}

/** The box stays, with its focus and how far it is scrolled. */
export function refill(box, rows) {
  fill(box.querySelector("tbody"), rows.map(row));
  box.hidden = !rows.length;
}

function row([first, ...rest]) {
  const cells = rest.map((cell) => el("td", {}, cell));
  return el("tr", {}, el("th", { scope: "row" }, first), cells);
}
