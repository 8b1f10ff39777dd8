// A request that the user writes, beside its reply.

import { modelPath, withQuery } from "./api.js";
import { copyButtons } from "./copying.js";
import { el, fill, form, onChange, option, submitButton } from "./dom.js";
import { isOnlyAHook, isSplit } from "./model.js";
import { Problem } from "./problem.js";
import { replyView } from "./reply.js";
import { sequenceControl } from "./sequence.js";

/**
 * `request()` gives the `route`, the `body` or `json`, and perhaps a `query`, `headers` and a
 * `saveAs` name. It throws a Problem if the fields make no request. `show` and `keep` are the
 * reply's, and `onVersion` is called when another version is chosen. Only a request that
 * `isForHooks` may be answered with a stream.
 */
export function workbench({ id, fields, controls, request, show, keep, onVersion, isForHooks }) {
  const version = el("select", { "aria-label": "Version", onchange: chooseVersion });
  const sequence = sequenceControl(isForHooks, changed);
  const reply = replyView(show, keep);
  const copying = copyButtons(wholeRequest, (copied) => ({
    ...sequence.copied(copied),
    streams: isForHooks && (reply.wasStreamed() ?? isOnlyAHook(model)),
  }));
  let model;

  function chooseVersion() {
    sequence.startAgain(); // a sequence stays on one version
    onVersion?.();
  }

  function wholeRequest() {
    const { route, query: given, json, ...rest } = request();
    const named = given?.version || version.value || undefined;
    const [address, query] = [modelPath(id, route), { ...given, version: named }];
    const path = withQuery(address, query);
    const asJson = json && {
      body: JSON.stringify(json),
      headers: { "content-type": "application/json" },
    };
    return { id, address, query, path, json, version: named, ...rest, ...asJson };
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
    sequence.update(model, current);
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

  const run = () => reply.run(wholeRequest, sequence.next);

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
      sequence.node,
      el("div", { class: "row" }, submitButton("Run"), controls, version),
      copying.node,
    ),
    el("section", { class: "stack", "aria-label": "Reply" }, el("h2", {}, "Reply"), reply.node),
  );
  return { node, update, run, version: () => version.value };
}
