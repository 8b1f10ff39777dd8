// Turns successive readings of /metrics into the recent traffic of the models that were opened.

import { send } from "./api.js";
import { readCounters, readGauge } from "./counters.js";
import { Problem } from "./problem.js";

export const KEPT_SECONDS = 300;

const MOST_WATCHED = 8;
const SLACK_SECONDS = 3;
const TAIL = 0.95;

const opened = new Map(); // the ids of the models that each runs as steps
const watched = new Map(); // by id: its latest `reading`, and the `intervals` between readings
let resident = null;

export function now() {
  return Date.now() / 1000;
}

export function watch(id) {
  const steps = opened.get(id) ?? [];
  opened.delete(id);
  if (opened.size >= MOST_WATCHED) opened.delete(opened.keys().next().value);
  watchSteps(id, steps);
}

/** These are watched for as long as their pipeline is. */
export function watchSteps(id, steps) {
  opened.set(id, steps);
  const wanted = new Set([...opened].flat(2));
  for (const each of watched.keys()) if (!wanted.has(each)) watched.delete(each);
  for (const each of wanted) {
    if (!watched.has(each)) watched.set(each, { reading: null, intervals: [] });
  }
}

/** Null if the latest reading failed. */
export function residentBytes() {
  return resident;
}

/** Each ends at its `time`. One with no `gains` is a gap, in which nothing is known. */
export function intervalsOf(id) {
  return (watched.get(id)?.intervals ?? []).filter(({ time }) => time > now() - KEPT_SECONDS);
}

/** The server's whole life as one interval, or none before the first reading. */
export function lifetimeOf(id) {
  const reading = watched.get(id)?.reading;
  return reading ? [{ time: reading.time, seconds: NaN, gains: reading.counters }] : [];
}

export async function pollMetrics(expectedSeconds) {
  let text;
  try {
    text = await (await send("metrics", { background: true })).blob.text();
  } catch (problem) {
    if (!(problem instanceof Problem)) throw problem;
    resident = null;
    return; // the figures show their age, and the list reports a lost server
  }
  resident = readGauge(text, "resident_bytes");
  for (const [id, kept] of watched) {
    const [before, after] = [kept.reading, { time: now(), counters: readCounters(text, id) }];
    kept.reading = after;
    if (!before) continue;
    const seconds = after.time - before.time;
    const isLate = seconds > expectedSeconds + SLACK_SECONDS;
    const gains = isLate ? null : gainsBetween(before.counters, after.counters);
    kept.intervals = [...intervalsOf(id), { time: after.time, seconds, gains }];
  }
}

/** Null if a counter fell, as it does when the server restarts. */
function gainsBetween(before, after) {
  const gains = new Map();
  for (const [version, counters] of after) {
    const earlier = before.get(version) ?? new Map();
    if ([...earlier].some(([name, value]) => (counters.get(name) ?? 0) < value)) return null;
    const gain = ([name, value]) => [name, value - (earlier.get(name) ?? 0)];
    gains.set(version, new Map([...counters].map(gain)));
  }
  return gains;
}

/** What one version did over these intervals. A figure that is not known is NaN. */
export function figuresOf(intervals, version) {
  const known = intervals.filter(({ gains }) => gains);
  const totals = new Map();
  for (const { gains } of known) {
    for (const [name, gain] of gains.get(version) ?? []) {
      totals.set(name, (totals.get(name) ?? 0) + gain);
    }
  }
  const isError = ([name, count]) => count > 0 && /^outcome (?!ok$)/.test(name);
  const errors = [...totals].filter(isError).map(([name, count]) => [name.split(" ")[1], count]);
  const mean = (name) => totals.get(`${name}_sum`) / totals.get(`${name}_count`);
  return {
    seconds: known.reduce((sum, { seconds }) => sum + seconds, 0),
    answered: totals.get("outcome ok") ?? 0,
    failed: errors.reduce((sum, [, count]) => sum + count, 0),
    errors,
    meanSeconds: mean("request_seconds"),
    tailSeconds: tailBound([...totals].filter(([name]) => typeof name === "number")),
    rows: mean("batch_size"),
  };
}

/** The bound of the bucket that holds it. A histogram knows no more than that. */
function tailBound(buckets) {
  const rank = TAIL * (buckets.at(-1)?.[1] ?? 0);
  return rank ? buckets.find(([, count]) => count >= rank)[0] : NaN;
}
