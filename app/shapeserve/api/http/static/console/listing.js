// The server's models, as they were last heard of.

import { sendForJson } from "./api.js";
import { completed } from "./model.js";
import { Problem } from "./problem.js";

/** `models` is null until the first reply, and `failure` is why the latest call had none. */
export const listing = { models: null, notices: [], heardAt: null, failure: null };

let listener;
let calls = 0;
let shownCall = 0;

export function onListing(listen) {
  listener = listen;
}

export async function refresh(background = true) {
  const call = ++calls;
  let news;
  try {
    const { models, notices = [] } = await sendForJson("models", { background });
    const described = models.map(completed);
    news = { models: described, notices, heardAt: new Date(), failure: null };
  } catch (problem) {
    if (!(problem instanceof Problem)) throw problem;
    news = { failure: problem };
  }
  if (call < shownCall) return; // it was overtaken, and may be from before a change
  shownCall = call;
  Object.assign(listing, news);
  listener();
}
