// Each change that is under way, and how each ended. It stays in view whichever model is open.

import { button, el, fill, muted } from "./dom.js";

const region = document.getElementById("activity");

new ResizeObserver(() => {
  document.documentElement.style.setProperty("--activity-height", `${region.offsetHeight}px`);
}).observe(region);

addEventListener("beforeunload", (event) => {
  if (region.querySelector(".pending")) event.preventDefault();
});

/** A success makes way for the next change. Anything else stays until it is dismissed. */
export function beginActivity(title) {
  for (const seen of region.querySelectorAll(".good")) seen.remove();
  const body = el("div", { class: "lines" });
  const heading = el("div", { class: "row apart" }, el("strong", {}, title));
  const node = el("div", { class: "message plain pending", tabindex: -1 }, heading, body);
  region.prepend(node);
  region.scrollTop = 0;

  function drop() {
    const hadFocus = node.contains(document.activeElement);
    node.remove();
    if (hadFocus) document.getElementById("content").focus({ preventScroll: true });
  }

  function end(kind, ...content) {
    const hadFocus = node.contains(document.activeElement);
    node.className = `message ${kind}`;
    heading.append(button("Dismiss", drop, "link"));
    fill(body, content);
    region.prepend(node);
    region.scrollTop = 0;
    // The button that was pressed may be gone now, and the keyboard's place with it.
    if (hadFocus || document.activeElement === document.body) node.focus({ preventScroll: true });
  }

  return { progress: (text) => fill(body, muted(text)), end, drop };
}
