// Numbers as people read them. None is made to look more exact than it is.

const MOST_EXACT_CHARACTERS = 8;

export function formatCount(count) {
  return count.toLocaleString("en");
}

export function counted(count, noun) {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** A value from a model: exact if that is short or it is an integer, and otherwise marked. */
export function formatNumber(value, digits = 4) {
  if (!Number.isFinite(value) || Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value);
  const isPlain = size >= 1e-3 && size < 1e9;
  const exact = isPlain ? String(value) : value.toExponential();
  if (exact.replace(/^-/, "").length <= MOST_EXACT_CHARACTERS) return exact;
  return `≈${isPlain ? rounded(value, digits) : value.toExponential(digits - 1)}`;
}

/** A time, a size or a rate, of which nobody expects more than three digits. */
export function formatMeasure(value) {
  return Number(rounded(value, 3)).toLocaleString("en", { maximumFractionDigits: 20 });
}

/** "0%" and "100%" are kept for none and all. */
export function formatShare(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share < 1 && share > 0.999) return ">99.9%";
  return `${Number((100 * share).toFixed(1))}%`;
}

export function formatSeconds(seconds) {
  return seconds < 1 ? `${formatMeasure(seconds * 1000)} ms` : `${formatMeasure(seconds)} s`;
}

export function formatSpan(seconds) {
  return seconds < 120 ? `${Math.round(seconds)} s` : `${Math.round(seconds / 60)} min`;
}

export function formatBytes(bytes) {
  const units = ["bytes", "kB", "MB", "GB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log10(bytes || 1) / 3));
  return `${formatMeasure(bytes / 1000 ** power)} ${units[power]}`;
}

/** Digits before the point are never replaced by zeros. */
function rounded(value, digits) {
  const isLong = Math.abs(value) >= 10 ** (digits - 1);
  return isLong ? value.toFixed(0) : value.toPrecision(digits);
}
