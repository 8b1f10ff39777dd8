// A reply of /predict, with the labels of the version that gave it.

import { jsonOf, modelPath, sendForJson, withQuery } from "./api.js";
import { noticeBox } from "./feedback.js";
import { jsonView, outputViews } from "./outputs.js";

export async function tensorReply(reply, model) {
  const { outputs } = await jsonOf(reply);
  if (!outputs) return jsonView(await reply.blob.text()); // records are answered with records
  const { version } = reply;
  if (!version || version === model.version) return outputViews(outputs, model.outputs);
  return sendForJson(withQuery(modelPath(model.id), { version }), { background: true }).then(
    (other) => outputViews(outputs, other.outputs ?? []),
    () => [
      noticeBox(`The labels of version ${version} could not be read.`),
      outputViews(outputs, []),
    ],
  );
}
