// Starts and stops a training job.

import { change } from "./changes.js";
import { isSplit } from "./model.js";
import { insist, Problem } from "./problem.js";

export function startJob(id, file, settings) {
  return change(id, `Train ${id}`, async (model) => {
    insist(
      !(await isOneArray(file)),
      `${file.name} is an .npy, which holds only one array`,
      "save each input and label together, as numpy.savez('data.npz', x=x, label=label) does",
    );
    const serves = "When the job ends, its result serves at once, unless its loss ended worse.";
    return {
      question: `Train version ${model.version} of ${id} on ${file.name}?`,
      consequences: [
        settings.stage ? "Its result is staged, and answers only requests that name it." : serves,
        !settings.stage && isSplit(model) && "The split ends then.",
      ],
      accept: "Start training",
      kind: "primary",
      request: { method: "POST", route: ["train"], query: settings, body: file },
      done: () => "The job has started.",
    };
  });
}

/** `signal` fires when the job is seen to have ended. */
export function stopJob(id, job, signal) {
  return change(id, `Stop the job of ${id}`, () => {
    insist(!signal.aborted, signal.reason);
    return {
      question: "Stop this job?",
      consequences: [
        "If it is still running, what it has learnt is lost and nothing is published.",
      ],
      accept: "Stop the job",
      signal,
      request: { method: "DELETE", route: ["train", job] },
      done: (ended) =>
        ended.state === "cancelled"
          ? "It is stopped, and published nothing."
          : { warning: tooLate(ended) },
    };
  });
}

export function tooLate({ state, version }) {
  if (state === "running") return "It was told to stop, and has not stopped yet.";
  const result = version ? `It published version ${version}.` : "It published nothing.";
  return `The job ended before it could be stopped. ${result}`;
}

async function isOneArray(file) {
  try {
    return (await file.slice(1, 6).text()) === "NUMPY";
  } catch {
    throw new Problem(`${file.name} cannot be read`, { hint: "choose it again" });
  }
}
