// Changes to where a model's requests go. One call sets both the split and the shadow.

import { change } from "./changes.js";
import { defaultVersion, isSplit, shareOf } from "./model.js";
import { insist } from "./problem.js";
import { insistOnVersion } from "./version-changes.js";

export function startShadow(id, version) {
  return change(id, `Shadow version ${version} of ${id}`, (model) => {
    insistOnVersion(model, version);
    insist(
      !shareOf(model, version),
      `version ${version} answers callers, so it cannot be the shadow`,
    );
    return {
      question: `Give version ${version} copies of the requests?`,
      consequences: [
        "Its answers go to nobody. It runs in the workers, so a crash would take one with it.",
        model.shadow !== version && shadowEnds(model),
      ],
      accept: "Start the shadow",
      kind: "primary",
      request: trafficRequest(model.split, version),
      done: () => `Version ${version} is the shadow.`,
    };
  });
}

export function stopShadow(id) {
  return change(id, `Stop the shadow of ${id}`, (model) => {
    insist(model.shadow, "the shadow has ended already");
    return {
      question: `Stop the shadow of ${id}?`,
      consequences: [shadowEnds(model)],
      accept: "Stop the shadow",
      request: trafficRequest(model.split, null),
      done: () => "The shadow has ended.",
    };
  });
}

/** The default makes up the difference, and any other version keeps its share. */
export function setShare(id, version, share) {
  return change(id, `Split the traffic of ${id}`, (model) => {
    const base = defaultVersion(model);
    insistOnVersion(model, version);
    insist(version !== base, `version ${version} has become the default`);
    const others = Object.entries({ ...model.split, [version]: share }).filter(
      ([each, percent]) => each !== base && percent > 0,
    );
    const rest = Number(others.reduce((left, [, percent]) => left - percent, 100).toFixed(10));
    insist(rest >= 0, "with the other versions' shares, that is more than 100%");
    const split = others.length ? Object.fromEntries([[base, rest], ...others]) : {};
    const losesShadow = Boolean(model.shadow) && shareOf({ ...model, split }, model.shadow) > 0;
    return {
      question: `Send ${share}% of the requests to version ${version}?`,
      consequences: [
        `Now: ${splitText(model)}.`,
        `Then: ${splitText({ version: base, split })}.`,
        losesShadow && shadowEnds(model),
      ],
      accept: "Set the split",
      request: trafficRequest(split, losesShadow ? null : model.shadow),
      done: (reply) => `The requests now go ${splitText(reply)}.`,
    };
  });
}

export function endSplit(id) {
  return change(id, `End the split of ${id}`, (model) => {
    const base = defaultVersion(model);
    insist(isSplit(model), "the split has ended already");
    return {
      question: `Send every request to version ${base}?`,
      consequences: [`Now: ${splitText(model)}.`, model.shadow === base && shadowEnds(model)],
      accept: "End the split",
      request: trafficRequest({}, model.shadow === base ? null : model.shadow),
      done: (reply) => `The requests now go ${splitText(reply)}.`,
    };
  });
}

export function splitText({ version, split }) {
  const shares = Object.entries(isSplit({ split }) ? split : { [version]: 100 });
  return shares.map(([each, share]) => `${share}% to version ${each}`).join(", ");
}

function shadowEnds({ shadow }) {
  return shadow && `Version ${shadow} stops being the shadow, and its report is discarded.`;
}

function trafficRequest(split, shadow) {
  if (!isSplit({ split }) && !shadow) return { method: "DELETE", route: ["traffic"] };
  return { method: "PUT", route: ["traffic"], body: JSON.stringify({ split, shadow }) };
}
