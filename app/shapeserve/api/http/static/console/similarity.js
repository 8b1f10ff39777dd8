// How alike each pair of texts is, by the cosine of their vectors.

import { el, muted } from "./dom.js";
import { noticeBox } from "./feedback.js";
import { counted, formatCount, formatNumber } from "./format.js";
import { heatMap } from "./heat-map.js";
import { sheet } from "./sheet.js";

const MOST_IN_A_TABLE = 12;
const MOST_MAPPED = 300;

export function similarityMap(texts, vectors) {
  const size = `Each vector has ${counted(vectors[0].length, "dimension")}.`;
  if (texts.length < 2) return muted(`${size} Add a second text to see how alike they are.`);
  const cosines = cosinesOf(vectors.slice(0, MOST_MAPPED));
  const [one, other] = closestPair(cosines);
  const quoted = (at) => el("q", { dir: "auto" }, texts[at]);
  const value = formatNumber(cosines[one][other]);
  return [
    texts.length > MOST_MAPPED &&
      noticeBox(
        `Only the first ${MOST_MAPPED} of ${formatCount(texts.length)} texts are compared.`,
      ),
    texts.length > MOST_IN_A_TABLE ? asPicture(texts, cosines) : asTable(texts, cosines),
    el("p", {}, "Most alike: ", quoted(one), " and ", quoted(other), `, at ${value}.`),
    muted(size),
  ];
}

function asTable(texts, cosines) {
  const cell = (cosine) => {
    const node = el("div", { class: "cosine", title: cosine }, cosine.toFixed(2));
    node.style.setProperty("--strength", `${Math.max(cosine || 0, 0) ** 2 * 60}%`);
    return node;
  };
  const name = (text, at) => [el("strong", {}, `${at + 1}. `), el("bdi", {}, text)];
  const columns = ["Cosine, to two decimals", ...texts.map((_, at) => String(at + 1))];
  const rows = texts.map((text, at) => [name(text, at), ...cosines[at].map(cell)]);
  const node = sheet("Similarity", columns, rows);
  node.classList.add("similarity");
  return node;
}

function asPicture(texts, cosines) {
  const describe = (row, column) =>
    `${formatNumber(cosines[row][column])}: “${texts[row]}” and “${texts[column]}”`;
  const valueAt = (row, column) => cosines[row][column];
  return el("div", {}, heatMap(cosines.length, cosines.length, valueAt, describe));
}

function cosinesOf(vectors) {
  const dot = (one, other) => one.reduce((sum, value, at) => sum + value * other[at], 0);
  const squares = vectors.map((vector) => dot(vector, vector));
  return vectors.map((one, row) =>
    vectors.map((other, column) => dot(one, other) / Math.sqrt(squares[row] * squares[column])),
  );
}

function closestPair(cosines) {
  let [pair, best] = [[0, 1], -Infinity];
  cosines.forEach((row, one) => {
    for (let other = one + 1; other < row.length; other++) {
      if (row[other] > best) [pair, best] = [[one, other], row[other]];
    }
  });
  return pair;
}
