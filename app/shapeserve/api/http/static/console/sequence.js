// Makes the requests to a stateful model the steps of one sequence, and counts them.

import { withQuery } from "./api.js";
import { button, checkbox, el, fill, onChange } from "./dom.js";

/** `isOptional` is for hooks, since a `handle` hook refuses a sequence. */
export function sequenceControl(isOptional, changed) {
  // Starting again keeps the id, so that the server drops the old state at once.
  const id = newId();
  const status = el("span", { role: "status" });
  const again = button("Start again", startAgain);
  const wanted = el("input", { checked: true, onchange: changed });
  const node = el(
    "div",
    { class: "stack sequence", role: "group", "aria-label": "Sequence" },
    isOptional && checkbox("Send it as a step of a sequence", wanted),
    el("div", { class: "row apart" }, status, again),
  );
  let [done, starts, why] = [0, 0, ""];
  let [isStateful, isManaged] = [false, false];

  const say = onChange((text) => fill(status, text));

  function draw() {
    node.hidden = !isStateful;
    again.hidden = !isManaged;
    if (!isManaged) say("This page adds no sequence to this request.");
    else if (done) say(`Step ${done} is done. Run sends step ${done + 1}.`);
    else say(`${why}Run sends step 1 of a new sequence.`);
  }

  function startAgain() {
    [done, starts, why] = [0, starts + 1, ""];
    draw();
  }

  function update(model, request) {
    isStateful = Boolean(model.stateful);
    isManaged = manages(request);
    draw();
  }

  const manages = (request) => isStateful && wanted.checked && !(request && namesItsOwn(request));

  /** The request as the next step. `ended` is to be told of its Problem, or of none. */
  function next(request) {
    if (!manages(request)) return request;
    const [step, start] = [done + 1, starts];
    const ended = (problem) => {
      if (start !== starts) return;
      // A refusal leaves the state as it was, unless it says that there is none.
      if (!problem) done = step;
      else if (!problem.code) [done, why] = [0, `Step ${step} may or may not have run. `];
      else if (problem.code === "not_found" && done) [done, why] = [0, "The sequence has ended. "];
      draw();
    };
    return { ...inSequence(request, id, step === 1), step, ended };
  }

  /** Code starts a sequence of its own, or running it would put this page's count out. */
  const copied = (request) => (manages(request) ? inSequence(request, newId(), true) : request);

  return { node, update, next, copied, startAgain };
}

/** A model may take it as a 32-bit number. */
function newId() {
  return String(crypto.getRandomValues(new Uint32Array(1))[0] >>> 1 || 1);
}

function inSequence(request, id, isStart) {
  const query = { ...request.query, sequence_id: id, sequence_start: isStart };
  return { ...request, query, path: withQuery(request.address, query) };
}

function namesItsOwn({ query, body, mayNameSequence }) {
  if (Object.keys(query).some((key) => key.startsWith("sequence_"))) return true;
  if (!mayNameSequence || typeof body !== "string" || !body.includes('"sequence"')) return false;
  try {
    return Boolean(JSON.parse(body).sequence);
  } catch {
    return false;
  }
}
