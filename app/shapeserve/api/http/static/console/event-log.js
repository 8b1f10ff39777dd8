// The events of a stream as they come: a line for each, or as one text while all are strings.

import { checkbox, el, muted } from "./dom.js";
import { formatCount } from "./format.js";

const MOST_CHARACTERS = 50_000;
const DRAW_MS = 50;

export function eventLog() {
  const [lines, text] = [tail("Events"), tail("Text")];
  const joins = el("input", { checked: true, onchange: draw });
  const choice = checkbox("Join the events as text", joins);
  const cut = muted(`Only the last ${formatCount(MOST_CHARACTERS)} characters are shown.`);
  let [count, isText, timer] = [0, true, null];

  function add(data) {
    count += 1;
    // The lines of one event are indented, to tell them from the next event.
    lines.add(`${data.replaceAll("\n", "\n  ")}\n`);
    const piece = isText ? stringIn(data) : null;
    if (piece === null) isText = false;
    else text.add(piece);
    timer ??= setTimeout(draw, DRAW_MS);
  }

  function draw() {
    clearTimeout(timer);
    timer = null;
    choice.hidden = !(isText && count);
    const [shown, other] = isText && joins.checked ? [text, lines] : [lines, text];
    [shown.node.hidden, other.node.hidden] = [!count, true];
    cut.hidden = !shown.draw();
  }

  draw();
  return { node: [text.node, lines.node, cut, choice], add, draw, count: () => count };
}

/** The end of a growing text. It is appended to, so that a selection in it lasts. */
function tail(label) {
  const shown = new Text();
  const node = el("pre", { tabindex: 0, "aria-label": label }, shown);
  let [pending, total] = ["", 0];

  function add(more) {
    total += more.length;
    pending += more;
    if (pending.length > 2 * MOST_CHARACTERS) pending = pending.slice(-MOST_CHARACTERS);
  }

  /** Whether its start is missing. */
  function draw() {
    const follows = node.scrollHeight - node.scrollTop - node.clientHeight < 8;
    shown.appendData(pending);
    shown.deleteData(0, Math.max(shown.length - MOST_CHARACTERS, 0));
    pending = "";
    if (follows) node.scrollTop = node.scrollHeight;
    return total > MOST_CHARACTERS;
  }

  return { node, add, draw };
}

function stringIn(data) {
  try {
    return data.startsWith('"') ? JSON.parse(data) : null;
  } catch {
    return null;
  }
}
