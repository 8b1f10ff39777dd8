// A request that the user writes, beside its reply.

import { modelPath, withQuery } from "./api.js";
import { copyButtons } from "./copying.js";
import { el, fill, form, onChange, option, submitButton } from "./dom.js";
import { isSplit } from "./model.js";
import { Problem } from "./problem.js";
import { replyView } from "./reply.js";

/**
 * `request()` gives the `route`, the `body` or `json`, and perhaps a `query`, `headers` and a
 * `saveAs` name. It throws a Problem if the fields make no request. `show` and `keep` are the
 * reply's, and `onVersion` is called when another version is chosen.
 */
export function workbench({ id, fields, controls, request, show, keep, onVersion }) {
  const version = el("select", { "aria-label": "Version", onchange: () => onVersion?.() });
  const reply = replyView(show, keep);
  const copying = copyButtons(wholeRequest);
  let model;

  function wholeRequest() {
    const { route, query, json, ...rest } = request();
    const named = query?.version || version.value || undefined;
    const path = withQuery(modelPath(id, route), { ...query, version: named });
    const asJson = json && {
      body: JSON.stringify(json),
      headers: { "content-type": "application/json" },
    };
    return { path, json, version: named, ...rest, ...asJson };
  }

  function changed() {
    let current = null;
    try {
      current = wholeRequest();
    } catch (problem) {
      if (!(problem instanceof Problem)) throw problem;
    }
    reply.compare(current, model);
    copying.compare(current);
  }

  // A chosen version that is deleted stays chosen, or another would answer in its place unnoticed.
  const offer = onChange((versions, isShared) => {
    const chosen = version.value;
    const isGone = chosen !== "" && !versions.includes(chosen);
    fill(
      version,
      option("", isShared ? "As the split chooses" : "Serving version"),
      versions.toReversed().map((number) => option(number, `Version ${number}`)),
      isGone && option(chosen, `Version ${chosen} (deleted)`),
    );
    version.value = chosen;
    version.hidden = versions.length < 2 && !isGone;
  });

  function update(latest) {
    model = latest;
    offer(model.versions, isSplit(model));
    changed();
  }

  const run = () => reply.run(wholeRequest);

  function onkeydown(event) {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    run();
  }

  const node = el(
    "div",
    { class: "columns" },
    form(
      { class: "stack", oninput: changed, onkeydown },
      run,
      el("h2", {}, "Request"),
      fields,
      el("div", { class: "row" }, submitButton("Run"), controls, version),
      copying.node,
    ),
    el("section", { class: "stack", "aria-label": "Reply" }, el("h2", {}, "Reply"), reply.node),
  );
  return { node, update, run, version: () => version.value };
}
