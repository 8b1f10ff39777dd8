// JSON that keeps an int64 exact, and is laid out to suit tensors.

const LONG_INTEGER = /(^|[\s,:[-])\d{16,}($|[\s,\]}])/;
const STRING = /"[^"\\]*(?:\\.[^"\\]*)*"(\s*:)?/g;
const LEAST_FOR_A_KEY = 16;

export function parseJson(text) {
  // A reviver is many times slower, so only texts that may need one get it.
  return LONG_INTEGER.test(text) ? JSON.parse(text, keepDigits) : JSON.parse(text);
}

function keepDigits(key, value, context) {
  const rounded = typeof value === "number" && !Number.isSafeInteger(value);
  return rounded && /^-?\d+$/.test(context?.source) ? BigInt(context.source) : value;
}

/** JSON text laid out afresh, with its keys in their own order. */
export function reformatJson(text, most) {
  // JavaScript would sort the keys that are numbers, so each gets a prefix for the while.
  const marked = text.replace(STRING, (all, colon) => (colon ? `"_${all.slice(1)}` : all));
  return formatJson(parseJson(marked), most, (key) => key.slice(1));
}

/**
 * Each innermost list is one line. A list's values past the first `most` are counted, not written.
 * Every key of an object is written, with at least the start of its value.
 */
export function formatJson(document, most = Infinity, nameOf = (key) => key) {
  let left = most;

  function write(value, indent) {
    if (!isContainer(value)) {
      left -= 1;
      return typeof value === "bigint" ? String(value) : JSON.stringify(value);
    }
    const isList = Array.isArray(value);
    const [open, close] = isList ? "[]" : "{}";
    const items = isList ? value : Object.values(value);
    const keys = isList ? [] : Object.keys(value);
    const parts = [];
    if (!items.length) left -= 1;
    for (let at = 0; at < items.length && (left > 0 || !isList); at++) {
      const key = isList ? "" : `${JSON.stringify(nameOf(keys[at]))}: `;
      const lent = isList ? 0 : Math.max(LEAST_FOR_A_KEY - left, 0);
      left += lent;
      parts.push(key + write(items[at], `${indent}  `));
      left -= lent;
    }
    if (parts.length < items.length) parts.push(`… ${items.length - parts.length} more`);
    const isOneLine = !items.some(isContainer) || (isList && parts.length === 1);
    if (isOneLine && !parts[0]?.includes("\n")) return open + parts.join(", ") + close;
    return `${open}\n${parts.map((part) => `${indent}  ${part}`).join(",\n")}\n${indent}${close}`;
  }

  return write(document, "");
}

function isContainer(value) {
  return typeof value === "object" && value !== null;
}
