// How a shadow's answers and times have differed from those that callers got.

import { el, fill, muted, onChange } from "./dom.js";
import { messageBox, noticeBox } from "./feedback.js";
import { counted, formatCount, formatNumber, formatSeconds, formatShare } from "./format.js";
import { refill, sheet } from "./sheet.js";

const COLUMNS = ["Output", "Same top class", "Least cosine", "Largest difference"];
const NONE = "–";

/** `show` takes the reply of the traffic route, or null. */
export function shadowReport() {
  const words = el("div", { class: "stack" });
  const outputs = sheet("Shadow report", COLUMNS);
  const node = el("div", { class: "stack live", hidden: true }, words, outputs);
  const show = onChange((traffic) => {
    node.hidden = !traffic?.report;
    if (node.hidden) return;
    fill(words, verdicts(traffic.shadow, traffic.report));
    refill(outputs, Object.entries(traffic.report.outputs).map(row));
  });
  return { node, show };
}

function verdicts(shadow, { compared, skipped, errors, outputs, shadow_ms, serving_ms }) {
  const codes = Object.entries(errors).map(([code, count]) => `${formatCount(count)} ${code}`);
  const counts = `${counted(compared, "request")} compared, ${formatCount(skipped)} skipped.`;
  const [own, real] = [shadow_ms, serving_ms].map((mean) => formatSeconds(mean / 1000));
  const times = compared ? ` Its runs took ${own} on average, and the real ones ${real}.` : "";
  const doubts = Object.entries(outputs).map(([name, { mismatch, unequal }]) => [
    mismatch && noticeBox(`Not all of ${name} was compared: ${mismatch}`),
    unequal > 0 &&
      noticeBox(`Unequal integers, strings, infinities or NaN in ${name}: ${formatCount(unequal)}`),
  ]);
  return [
    muted(`Version ${shadow} is the shadow: ${counts}${times}`),
    codes.length > 0 && messageBox("bad", `Only the shadow failed: ${codes.join(", ")}.`),
    doubts,
  ];
}

function row([name, { agreement, least_cosine, largest_difference, unequal, mismatch }]) {
  // A difference of 0 may then mean only that nothing was measured.
  const isUnmeasured = (mismatch || unequal) && !largest_difference;
  return [
    name,
    agreement === null ? NONE : formatShare(agreement),
    least_cosine === null ? NONE : formatNumber(least_cosine, 6),
    isUnmeasured ? NONE : formatNumber(largest_difference),
  ];
}
