// Follows a reply of server-sent events to its end, and says how it ended.

import { readRefusal } from "./api.js";
import { eventReader } from "./events.js";
import { messageBox, noticeBox, problemBox } from "./feedback.js";
import { formatBytes } from "./format.js";
import { Problem } from "./problem.js";

const CUT_SHORT = "The reply was cut short: the connection ended before the stream did.";

/** Gives the `blob` of all that came, and an `ending` to show unless the stream ran to its end. */
export async function followStream(stream, log, signal, mostBytes) {
  const [reader, events] = [stream.getReader(), eventReader()];
  const pieces = [];
  let [bytes, ending] = [0, null];
  while (!ending) {
    const piece = await reader.read().catch(() => null);
    const isBroken = !piece || (piece.done && events.isInsideAnEvent());
    if (signal.aborted) ending = noticeBox("You stopped this reply before its end.");
    else if (isBroken) ending = messageBox("bad", CUT_SHORT);
    if (ending || piece.done) break;
    pieces.push(piece.value);
    for (const { type, data } of events.take(piece.value)) {
      if (type === "error") ending = problemBox(readRefusal(data) ?? new Problem(data));
      else log.add(data);
    }
    if ((bytes += piece.value.length) > mostBytes) {
      ending ??= noticeBox(`This reply was stopped at ${formatBytes(mostBytes)}, to save memory.`);
    }
  }
  reader.cancel().catch(() => {}); // so that the server stops the hook, if it still runs
  log.draw();
  return { blob: new Blob(pieces, { type: "text/plain" }), ending };
}
