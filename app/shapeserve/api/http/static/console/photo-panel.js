// Try an image model with a photo, for its labels or else its outputs.

import { jsonOf } from "./api.js";
import { bestOf, scoreBars } from "./bars.js";
import { button, el, fill, muted } from "./dom.js";
import { formatBytes } from "./format.js";
import { insist } from "./problem.js";
import { briefUrl } from "./reply.js";
import { tensorReply } from "./tensor-reply.js";
import { workbench } from "./workbench.js";

const TYPES = "image/jpeg,image/png,image/webp";

export function photoPanel(id) {
  const picker = el("input", { type: "file", accept: TYPES, hidden: true, onchange: pick });
  const frame = el(
    "figure",
    { class: "blank photo", ondragover: (event) => event.preventDefault(), ondrop: drop },
    muted("Choose a JPEG, PNG or WebP file, or drop one here."),
  );
  let model, photo;

  function pick() {
    use([...picker.files]);
    picker.value = ""; // or choosing the same file again would be no change
  }

  function drop(event) {
    event.preventDefault();
    use([...event.dataTransfer.files]);
  }

  function use(files) {
    if (!files.length) return;
    [photo] = files;
    const onerror = ({ target }) => target.replaceWith(muted("The browser cannot show this file."));
    const others = files.length > 1 ? `, the first of the ${files.length} that were dropped` : "";
    fill(
      frame,
      el("img", { src: briefUrl(photo), alt: "The chosen photo", onerror }),
      el("figcaption", { class: "muted" }, `${photo.name} · ${formatBytes(photo.size)}${others}`),
    );
    frame.dispatchEvent(new Event("input", { bubbles: true }));
    bench.run();
  }

  function request() {
    insist(photo, "no photo has been chosen");
    const classifies = model.task === "classify";
    const headers = { "content-type": photo.type || "application/octet-stream" };
    return { route: classifies ? "classify" : "predict", body: photo, headers, classifies };
  }

  async function show(reply) {
    if (!reply.sent.classifies) return tensorReply(reply, model);
    const [labels] = (await jsonOf(reply)).results;
    const all = reply.version === model.version ? model.image?.labels : null;
    return [scoreBars(labels), bestOf(labels, all)];
  }

  const controls = button("Choose a file", () => picker.click());
  const bench = workbench({ id, fields: [frame, picker], controls, request, show });
  return { node: bench.node, update: (latest) => bench.update((model = latest)) };
}
