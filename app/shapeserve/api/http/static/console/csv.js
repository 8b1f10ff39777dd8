// Reads and writes plain CSV. The server is the judge of a file; this only lays its cells out.

const FORMULA = /^(\s*[=+\-@]|[\t\r])/;
const NUMBER = /^ *[+-]?[\d.,]*([\d.,]e[+-]?\d+)? *$/i;

/** The first `most` rows, or null if a quote is out of place. */
export function readCsv(text, delimiter = ",", most = Infinity) {
  const cell = new RegExp(
    `(?:"([^"]*(?:""[^"]*)*)"|([^"${delimiter}\\r\\n]*))([${delimiter}]|\\r\\n|\\r|\\n|$)`,
    "y",
  );
  const rows = [];
  let row = [];
  while (rows.length < most && (cell.lastIndex < text.length || row.length)) {
    const [isCell, quoted, plain, end] = cell.exec(text) ?? [null];
    if (isCell === null) return null;
    row.push(plain ?? quoted.replaceAll('""', '"'));
    if (end === delimiter) continue;
    rows.push(row);
    row = [];
  }
  return rows;
}

export function writeCsv(rows) {
  const quoted = (cell) => (/[",\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  return rows.map((row) => `${row.map(quoted).join(",")}\n`).join("");
}

/** An apostrophe in front makes a spreadsheet take a formula for text. */
export function defused(cell) {
  return FORMULA.test(cell) && !NUMBER.test(cell) ? `'${cell}` : cell;
}
