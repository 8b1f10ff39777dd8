// Reads server-sent events from the pieces in which they arrive.

/** `take(bytes)` gives the events that those bytes complete, each with its `type` and `data`. */
export function eventReader() {
  const decoder = new TextDecoder();
  let [line, type, data] = ["", "", []];
  let endedInReturn = false;

  function read(whole) {
    const [, name, value] = /^([^:]*):? ?(.*)$/s.exec(whole);
    if (name === "data") data.push(value);
    if (name === "event") type = value;
    if (whole) return [];
    const events = data.length ? [{ type, data: data.join("\n") }] : [];
    [type, data] = ["", []];
    return events;
  }

  function take(bytes) {
    const text = decoder.decode(bytes, { stream: true });
    const lines = (endedInReturn ? text.replace(/^\n/, "") : text).split(/\r\n|\r|\n/);
    endedInReturn = text.endsWith("\r");
    lines[0] = line + lines[0];
    line = lines.pop();
    return lines.flatMap(read);
  }

  return { take, isInsideAnEvent: () => Boolean(line || type || data.length) };
}
