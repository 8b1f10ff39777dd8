// A link for each model. The list is one stop for the Tab key, and the arrow keys move along it.

import { el, fill, onChange } from "./dom.js";
import { hasFailure } from "./model.js";
import { linkTo } from "./place.js";
import { healthBadge } from "./summary.js";

const STEPS = {
  ArrowUp: -1,
  ArrowDown: 1,
  PageUp: -10,
  PageDown: 10,
  Home: -Infinity,
  End: Infinity,
};

export function modelLinks() {
  const node = el("ul", {
    class: "live",
    onkeydown: move,
    onfocusin: ({ target }) => stopAt(target),
  });
  let rows = new Map(); // by id. They are reused, since a thousand are slow to build at each poll
  let stop = null;

  const first = () => node.querySelector("a");
  const current = () => node.querySelector("[aria-current]");

  function stopAt(link) {
    if (stop) stop.tabIndex = -1;
    stop = link;
    if (stop) stop.tabIndex = 0;
  }

  function move(event) {
    if (!(event.key in STEPS) || event.altKey) return;
    event.preventDefault();
    const links = [...node.querySelectorAll("a")];
    const to = links.indexOf(event.target) + STEPS[event.key];
    links[Math.min(Math.max(to, 0), links.length - 1)].focus();
  }

  /** Unlike `scrollIntoView`, this leaves the page where it is. */
  function reveal() {
    if (!current()) return;
    const { offsetTop, offsetHeight } = current();
    const least = offsetTop + offsetHeight - node.clientHeight;
    node.scrollTop = Math.min(Math.max(node.scrollTop, least), offsetTop);
  }

  const arrange = onChange((ids) => {
    const focused = node.contains(document.activeElement) && document.activeElement;
    fill(
      node,
      ids.map((id) => rows.get(id).item),
    );
    if (focused) (focused.isConnected ? focused : first())?.focus();
  });
  const follow = onChange(reveal);

  function update(models, chosen) {
    rows = new Map(models.map(({ id }) => [id, rows.get(id) ?? row(id)]));
    for (const model of models) rows.get(model.id).update(model, model.id === chosen);
    arrange([...rows.keys()]);
    if (!node.contains(document.activeElement)) stopAt(current() ?? first());
    follow(chosen, rows.has(chosen));
  }

  return { node, update, reveal, first };
}

function row(id) {
  const link = el("a", { href: linkTo(id), tabindex: -1 });
  let drawn;

  function update(model, isChosen) {
    const look = `${model.state} ${hasFailure(model)} ${model.notices?.length} ${isChosen}`;
    if (look === drawn) return;
    drawn = look;
    link.ariaCurrent = isChosen ? "page" : null;
    fill(link, el("span", { class: "name" }, id), " ", healthBadge(model));
  }

  return { item: el("li", {}, link), update };
}
