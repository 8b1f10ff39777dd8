// Changes to which versions a model has, which is its default, and whether it serves.

import { change } from "./changes.js";
import { defaultVersion, isSplit } from "./model.js";
import { insist } from "./problem.js";

const LOSS =
  "An upload or a trained version is deleted for good. " +
  "One from your own files stays on disk, and Restore versions brings it back.";

export function insistOnVersion(model, version) {
  insist(model.versions.includes(version), `version ${version} is gone`);
}

export function promote(id, version) {
  return makeDefault(id, version, "Promote", `Promote version ${version} of ${id}`);
}

/** Deletes nothing, since the server stages the newer versions. */
export function goBackTo(id, version) {
  return makeDefault(id, version, "Roll back", `Roll ${id} back to version ${version}`);
}

function makeDefault(id, version, accept, title) {
  return change(id, title, (model) => {
    const now = defaultVersion(model);
    insistOnVersion(model, version);
    insist(version !== now, `version ${version} is the default already`);
    return {
      question: `${title}?`,
      consequences: [
        `It gets every request that names no version, in place of version ${now}, which is kept.`,
        isSplit(model) && "The split ends.",
        model.shadow && "The shadow's report is discarded.",
      ],
      accept,
      request: { method: "POST", route: ["versions", version, "promote"] },
      done: stateOf,
    };
  });
}

export function deleteDefault(id, version) {
  return change(id, `Roll ${id} back`, (model) => {
    const previous = model.previous_version;
    insist(version === defaultVersion(model), `version ${version} is no longer the default`);
    // The server would take the deletion of the last version for that of the model.
    insist(previous, "there is no longer a version to go back to");
    return {
      question: `Roll ${id} back from version ${version} to ${previous}?`,
      consequences: [`Version ${version} is deleted. ${LOSS}`, isSplit(model) && "The split ends."],
      accept: "Delete and roll back",
      request: { method: "DELETE", route: ["versions", version] },
      done: stateOf,
    };
  });
}

export function deleteVersion(id, version) {
  return change(id, `Delete version ${version} of ${id}`, (model) => {
    insistOnVersion(model, version);
    insist(version !== defaultVersion(model), `version ${version} has become the default`);
    return {
      question: `Delete version ${version} of ${id}?`,
      consequences: [
        LOSS,
        version in model.split && `The split ends, in which it has ${model.split[version]}%.`,
        version === model.shadow && "The shadow ends, and its report is discarded.",
        version === model.previous_version && "It is the version that a rollback would go to.",
      ],
      accept: "Delete",
      request: { method: "DELETE", route: ["versions", version] },
      done: (reply) => `Deleted version ${version}. ${stateOf(reply)}`,
    };
  });
}

/** The route that loads a model restores its versions if it has nothing to load. */
export function restoreVersions(id) {
  return change(id, `Restore versions of ${id}`, (model) => {
    insist(model.state !== "unloaded" && !model.reason, "the model has to load first");
    const done = (reply) => {
      const back = reply.versions.filter((version) => !model.versions.includes(version));
      if (!back.length) return { warning: "No version from your own files had been deleted." };
      return `Restored version ${back.join(", ")}. ${stateOf(reply)}`;
    };
    return {
      question: `Restore the deleted versions of ${id}?`,
      consequences: [
        "Those from your own files come back. Uploads do not.",
        `If one is newer than version ${model.version}, it may become the default at once.`,
      ],
      accept: "Restore",
      request: { method: "POST", route: ["load"] },
      done,
    };
  });
}

export function load(id) {
  return change(id, `Load ${id}`, (model) => {
    insist(model.state === "unloaded" || model.reason, "it has been loaded meanwhile");
    return {
      question: `Load ${id}?`,
      consequences: [`Version ${defaultVersion(model)} serves as soon as it has loaded.`],
      accept: "Load",
      kind: "primary",
      request: { method: "POST", route: ["load"] },
      done: (reply) => (reply.reason ? { warning: reply.reason } : stateOf(reply)),
    };
  });
}

export function unload(id) {
  return change(id, `Unload ${id}`, () => ({
    question: `Unload ${id}?`,
    consequences: ["Its requests are refused until it is loaded again."],
    accept: "Unload",
    request: { method: "POST", route: ["unload"] },
    done: stateOf,
  }));
}

export function deleteModel(id) {
  return change(id, `Delete ${id}`, (model) => ({
    question: `Delete ${id}?`,
    consequences: [
      "An uploaded model is deleted for good. One from your own file is only unloaded.",
      model.versions.length > 1 && `It has the versions ${model.versions.join(", ")}.`,
      "Any training job of its own ends.",
    ],
    accept: "Delete model",
    request: { method: "DELETE" },
    done: stateOf,
  }));
}

function stateOf({ state, version }) {
  return state === "ready" ? `Version ${version} is serving.` : `The model is ${state}.`;
}
