// Modal questions. The browser's <dialog> holds the focus, closes on Escape and gives focus back.

import { button, el, form } from "./dom.js";

/**
 * "accepted", "cancelled", or "withdrawn" if the user went elsewhere or `signal` fired.
 * Cancel comes first, so it has the focus if there is no field.
 */
export function pose({ title, content, accept, kind = "primary", signal, outlastsPlace }) {
  const dialog = el("dialog", { "aria-label": title });
  const buttons = [button("Cancel", () => dialog.close()), el("button", { class: kind }, accept)];
  dialog.append(
    form(
      { class: "stack" },
      () => dialog.close("accepted"),
      el("h2", {}, title),
      content,
      el("div", { class: "row end" }, buttons),
    ),
  );
  const withdraw = () => dialog.close("withdrawn");
  if (!outlastsPlace) addEventListener("hashchange", withdraw);
  signal?.addEventListener("abort", withdraw);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      removeEventListener("hashchange", withdraw);
      dialog.remove();
      resolve(dialog.returnValue || "cancelled");
    });
  });
}

export async function ask(question) {
  return (await pose(question)) === "accepted";
}
