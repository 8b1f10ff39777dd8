// What a model's description says, whichever of its parts the server left out.

export function completed(model) {
  const { inputs, outputs, versions, staged, split } = model;
  return {
    ...model,
    inputs: inputs ?? [],
    outputs: outputs ?? [],
    versions: versions ?? [],
    staged: staged ?? [],
    split: split ?? {},
  };
}

export function hasSignature(model) {
  return model.outputs.length > 0;
}

/** It has no model file, and runs other models: by its `steps`, or in a `handle` hook. */
export function isPipeline(model) {
  return Boolean(model.pipeline);
}

export function isOnlyAHook(model) {
  return model.steps?.length === 0;
}

export function isServing(model) {
  return model.state === "ready" || (model.state === "available" && hasSignature(model));
}

/** It differs from `version` while an older one stands in for a default that failed to load. */
export function defaultVersion(model) {
  return model.versions.findLast((version) => !model.staged.includes(version));
}

export function isSplit(model) {
  return Object.keys(model.split).length > 0;
}

/** The percentage that it gets of the requests that name no version. */
export function shareOf(model, version) {
  if (isSplit(model)) return model.split[version] ?? 0;
  return version === model.version && isServing(model) ? 100 : 0;
}

/** The versions on trial beside the default, newest first. */
export function candidates(model) {
  const isOnTrial = (version) =>
    model.staged.includes(version) || version in model.split || version === model.shadow;
  const others = model.versions.filter((version) => version !== defaultVersion(model));
  return others.filter(isOnTrial).toReversed();
}

/** Also true of a model that serves on, from an earlier file or another version. */
export function hasFailure(model) {
  const isAboutALoad = (notice) => /^version \S+ failed to load/.test(notice);
  return Boolean(model.state === "failed" || model.reason || model.notices?.some(isAboutALoad));
}
