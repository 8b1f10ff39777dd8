// Keeps the page in step with the server.

import { button, el, fill, muted, onChange } from "./dom.js";
import { messageBox, noticeBox, problemBox, sentence } from "./feedback.js";
import { listing, onListing, refresh } from "./listing.js";
import { pollMetrics, residentBytes, watch } from "./metrics.js";
import { modelList } from "./model-list.js";
import { modelView } from "./model-view.js";
import { currentPlace, linkTo } from "./place.js";
import { keepPolling } from "./polling.js";

const MOST_LISTING_PAUSE_MS = 10_000;
const MOST_METRICS_PAUSE_MS = 60_000;
const REDRAW_MS = 1000;
const CONNECTION_STATES = { Connected: "ready", Locked: "loading", Offline: "failed" };

const byId = (id) => document.getElementById(id);
const list = modelList();
const views = new Map(); // kept, so that edits outlast a look at another model
let view = null;

function render() {
  const { models, notices, failure } = listing;
  const connection = failure?.isAboutAccess ? "Locked" : failure ? "Offline" : "Connected";
  showConnection(connection, failure?.message, notices);
  byId("sidebar").hidden = !models;
  if (!models) return;
  if (currentPlace().model === null && models.length) {
    const first = models.find((model) => model.state === "ready") ?? models[0];
    history.replaceState(null, "", linkTo(first.id));
  }
  const { model: id, tab } = currentPlace();
  const model = models.find((each) => each.id === id);
  list.update(models, id);
  if (model && !views.has(id)) views.set(id, modelView(id));
  view = model ? views.get(id) : null;
  showContent(id, Boolean(model), models.length > 0);
  view?.update(model, tab);
}

const showConnection = onChange((connection, reason, notices) => {
  byId("connection").className = `state ${CONNECTION_STATES[connection]}`;
  fill(byId("connection"), connection);
  document.body.classList.toggle("out-of-touch", connection !== "Connected");
  const enterKey = button("Enter the API key", () => refresh(false), "primary");
  const age = listing.heardAt ? `is as of ${listing.heardAt.toLocaleTimeString()}, and ` : "";
  fill(
    byId("alerts"),
    connection === "Locked" && [problemBox(listing.failure, "plain"), el("p", {}, enterKey)],
    connection === "Offline" &&
      messageBox("bad", `${sentence(reason)}. This page ${age}keeps trying.`),
    notices.map(noticeBox),
  );
});

const showContent = onChange((id, exists, hasModels) => {
  const content = byId("content");
  const hadFocus = content.contains(document.activeElement);
  const [title, advice] = hasModels
    ? [`There is no model “${id}”`, "It may have been deleted. Choose another from the list."]
    : ["No models yet", "Put a model file in the served folder, or add one here."];
  const nothing = el("div", { class: "card nothing" }, el("h1", {}, title), muted(advice));
  fill(content, exists ? view.node : nothing);
  document.title = exists ? `${id} · Shapeserve` : "Shapeserve";
  if (hadFocus) content.focus();
  if (!exists) return;
  watch(id);
  view.reopened();
});

/** By the clock, so that figures are seen to age when no reading comes. */
function redraw() {
  if (document.hidden) return;
  list.showMemory(residentBytes());
  view?.redraw();
}

async function pollModels() {
  // Asking without the key would only fill the server's log with refusals.
  if (listing.failure?.isAboutAccess) return;
  await refresh();
  if (!listing.failure) await view?.poll();
}

async function pollTraffic(expectedSeconds) {
  if (!listing.failure) await pollMetrics(expectedSeconds);
  redraw();
}

fill(byId("sidebar"), list.node).hidden = true;
byId("forget-keys").addEventListener("click", () => location.reload());
onListing(render);
await refresh(false);
addEventListener("hashchange", render);
keepPolling(pollModels, MOST_LISTING_PAUSE_MS);
keepPolling(pollTraffic, MOST_METRICS_PAUSE_MS);
setInterval(redraw, REDRAW_MS);
