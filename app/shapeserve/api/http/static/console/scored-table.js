// A table's scores, beside its own columns wherever it is certain which row is whose.

import { defused, readCsv, writeCsv } from "./csv.js";
import { muted } from "./dom.js";
import { noticeBox } from "./feedback.js";
import { counted } from "./format.js";
import { sheet } from "./sheet.js";

const MOST_JOINED_BYTES = 20e6;
const MOST_SHOWN_ROWS = 20;
const MOST_SHOWN_COLUMNS = 40;
const DELIMITERS = [",", ";", "\t", "|"];

/** The file to download, with the scores first. Null if it can have only the scores. */
export async function joinScores({ blob, headers, sent }) {
  // With an option, the server may have read the file in a way that this page does not.
  if (sent.mayReadOtherwise || (sent.body.size ?? sent.body.length) > MOST_JOINED_BYTES)
    return null;
  const [text, scores] = [await utf8(sent.body), readCsv(await blob.text())];
  if (text === null || !scores) return null;
  for (const delimiter of DELIMITERS) {
    const all = readCsv(text, delimiter) ?? [];
    const rows = all.filter((row) => row.some((cell) => cell.trim()));
    const isEven = rows.every((row) => row.length === rows[0].length);
    const isWide = rows[0]?.length > 1 || delimiter === DELIMITERS.at(-1);
    const skipsAlike = Number(headers.get("x-empty-rows")) <= all.length - rows.length;
    if (rows.length !== scores.length || !isEven || !isWide || !skipsAlike) continue;
    rows[0] = rows[0].map((name) => (scores[0].includes(name) ? `input.${name}` : name));
    const joined = scores.map((row, at) => [...row, ...rows[at].map(defused)]);
    return new Blob([writeCsv(joined)], { type: "text/csv" });
  }
  return null;
}

export async function scoredTable({ blob, file, headers }) {
  const [, ...scores] = readCsv(await blob.text()) ?? [[]];
  const [names, ...rows] = readCsv(await file.text(), ",", MOST_SHOWN_ROWS + 1) ?? [[]];
  const row = (cells, at) => [String(at + 1), ...cells.slice(0, MOST_SHOWN_COLUMNS)];
  const empty = Number(headers.get("x-empty-rows"));
  const notes = [
    `${counted(scores.length, "row")} scored.`,
    empty > 0 && `${counted(empty, "empty row")} skipped.`,
    scores.length > rows.length && `The first ${rows.length} are shown.`,
    names.length > MOST_SHOWN_COLUMNS && `The download has all ${names.length} columns.`,
  ];
  const alone =
    "These are only the scores, in your file's order: its columns could not be matched to them.";
  return [
    sheet("Scores", ["Row", ...names.slice(0, MOST_SHOWN_COLUMNS)], rows.map(row)),
    muted(notes.filter(Boolean).join(" ")),
    file === blob && noticeBox(alone),
  ];
}

async function utf8(body) {
  if (typeof body === "string") return body;
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(await body.arrayBuffer());
    return text.includes("\0") ? null : text;
  } catch {
    return null; // another encoding, a binary format, or a file that has changed since
  }
}
