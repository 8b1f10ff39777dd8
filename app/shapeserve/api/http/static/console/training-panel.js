// Start a fine-tuning job, watch its loss, and cancel it.

import { adminFeed } from "./admin-feed.js";
import { modelPath } from "./api.js";
import { button, el, fill, muted, onChange, option } from "./dom.js";
import { startJob, stopJob, tooLate } from "./job-changes.js";
import { jobForm } from "./job-form.js";
import { jobView } from "./job-view.js";
import { listing, refresh } from "./listing.js";

export function trainingPanel(id) {
  const chooser = el("select", { "aria-label": "Job", hidden: true, onchange: show });
  const cancel = button("Cancel job", cancelJob);
  const shown = el("div", { class: "stack live" });
  const feed = adminFeed(modelPath(id, "train"), receive);
  const stopping = new Map(); // by job, what withdraws the question whether to stop it
  const published = new Set();
  let jobs = null;
  const chosenJob = () => jobs?.find(({ job }) => job === chooser.value);

  async function receive(reply) {
    const made = (reply?.jobs ?? []).filter(({ job, version }) => version && !published.has(job));
    // A list from before the job's end would have its version as deleted.
    if (made.length) await refresh();
    for (const { job } of made) published.add(job);
    jobs = reply?.jobs.toReversed() ?? null;
    for (const each of jobs ?? []) {
      if (each.state !== "running") stopping.get(each.job)?.abort(tooLate(each));
    }
    listJobs((jobs ?? []).map(({ job, state }) => [job, state]));
    show();
  }

  // The newest job is chosen, unless the user has turned to an older one.
  const listJobs = onChange((all) => {
    const kept = chooser.selectedIndex > 0 && chosenJob()?.job;
    fill(
      chooser,
      all.map(([job, state], at) => option(job, `Job ${all.length - at}: ${state}`)),
    );
    if (kept) chooser.value = kept;
    chooser.hidden = all.length < 2;
  });

  const draw = onChange((job, isKnown, model) => {
    const none = el("div", { class: "blank" }, muted("This model has no training jobs."));
    cancel.hidden = job?.state !== "running";
    fill(shown, job && model ? jobView(job, model) : isKnown && none);
  });

  function show() {
    const model = listing.models.find((each) => each.id === id);
    draw(chosenJob(), jobs !== null, model);
  }

  async function start(file, settings) {
    if (!(await startJob(id, file, settings))) return;
    chooser.selectedIndex = 0;
    await feed.load();
  }

  async function cancelJob() {
    const { job } = chosenJob();
    if (!stopping.has(job)) stopping.set(job, new AbortController());
    if (await stopJob(id, job, stopping.get(job).signal)) await feed.load();
  }

  const node = el(
    "div",
    { class: "columns" },
    jobForm(start),
    el(
      "section",
      { class: "stack", "aria-label": "Jobs" },
      el("h2", {}, "Jobs"),
      feed.node,
      shown,
      el("div", { class: "row" }, chooser, cancel),
    ),
  );
  cancel.hidden = true;
  return { node, update: feed.load, poll: feed.poll };
}
