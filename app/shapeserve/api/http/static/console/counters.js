// Reads one model's counters out of the text of /metrics.

const SAMPLE =
  /^shapeserve_(?:version_)?(requests_total|request_seconds_\w+|batch_size_(?:sum|count))\{(.*)\} (\S+)$/;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

export const WHOLE_MODEL = "";

/**
 * Counters by name, for each version and for the `WHOLE_MODEL`. A latency bucket's name is its
 * bound, as a number, and an outcome's is `outcome CODE`.
 */
export function readCounters(text, id) {
  const escaped = id.replace(/[\\"]/g, "\\$&").replaceAll("\n", "\\n");
  const found = new Map([[WHOLE_MODEL, new Map()]]);
  for (const line of linesWith(text, `model="${escaped}"`)) {
    const [, series, labelText = "", value] = SAMPLE.exec(line) ?? [];
    const labels = [...labelText.matchAll(LABEL)].map(([, ...pair]) => pair);
    const { model, version = WHOLE_MODEL, outcome, le } = Object.fromEntries(labels);
    if (model !== escaped) continue;
    const name = outcome
      ? `outcome ${outcome}`
      : le
        ? Number(le.replace("Inf", "Infinity"))
        : series;
    if (!found.has(version)) found.set(version, new Map());
    found.get(version).set(name, Number(value));
  }
  return found;
}

export function readGauge(text, name) {
  const [line] = linesWith(text, `\nshapeserve_${name} `);
  return line ? Number(line.split(" ").at(-1)) : null;
}

/** A search, since a thousand models make megabytes of lines that are of no interest. */
function* linesWith(text, part) {
  for (let at = text.indexOf(part); at >= 0; at = text.indexOf(part, at + part.length)) {
    yield text.slice(text.lastIndexOf("\n", at) + 1, text.indexOf("\n", at + 1));
  }
}
