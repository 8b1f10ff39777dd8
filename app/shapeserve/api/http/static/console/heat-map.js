// A plane of a tensor as a heat map. The pointer or the arrow keys read single values.

import { el, fill, muted } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";
import { shareOfSpan } from "./scale.js";

const MOST_PIXELS_A_SIDE = 512;
const MOST_HEIGHT_PX = 320;
const LEAST_WIDTH_PX = 160;
const LEAST_ROW_PX = 20;
const MOST_CELL_PX = 44;
const MOST_SIDE_WITHOUT_RINGS = 64; // past it, one pink cell is too small to find
const MOST_RINGS = 50;
// Lightness rises all the way, so the order can be read without telling hues apart.
const RAMP = [
  [24, 36, 84],
  [44, 96, 184],
  [62, 170, 178],
  [246, 236, 160],
];
const NOT_FINITE = [226, 64, 122];
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

/** `describe(row, column)` may give the words for the element that is pointed at. */
export function heatMap(rows, columns, valueAt, describe) {
  const [height, width] = [rows, columns].map((size) => Math.min(size, MOST_PIXELS_A_SIDE));
  const pixelOf = (row, column) =>
    Math.floor((row * height) / rows) * width + Math.floor((column * width) / columns);
  const { low, high, notFinite, flawed } = survey(rows, columns, valueAt, pixelOf);
  const canvas = paint(width, height, (y, x) => {
    if (flawed.has(y * width + x)) return NaN; // whether or not the sample has that element
    const [row, column] = [(y * rows) / height, (x * columns) / width].map(Math.floor);
    return shareOfSpan(Number(valueAt(row, column)), low, high);
  });
  const size = `${formatCount(rows)} × ${formatCount(columns)}`;
  const cell = Math.min(MOST_CELL_PX, MOST_HEIGHT_PX / rows);
  const plane = el("div", { class: "plane", tabindex: 0, role: "img" }, canvas);
  plane.ariaLabel = `Heat map of ${size}; the arrow keys read its values`;
  plane.style.width = `min(100%, ${Math.max(cell * columns, LEAST_WIDTH_PX)}px)`;
  plane.style.aspectRatio = `${columns} / ${rows}`;
  plane.style.minHeight = `${Math.min(rows * LEAST_ROW_PX, MOST_HEIGHT_PX / 2)}px`;
  plane.style.maxHeight = `${MOST_HEIGHT_PX}px`;

  const [firstFlaw] = flawed.values();
  if (Math.max(rows, columns) > MOST_SIDE_WITHOUT_RINGS && flawed.size <= MOST_RINGS) {
    for (const [row, column] of flawed.values()) plane.append(ring(row / rows, column / columns));
  }
  const flaws = () =>
    `${formatCount(notFinite)} here, the first at ${indexText(rows, ...firstFlaw)}`;

  const scale = low <= high && [
    formatNumber(low),
    paint(64, 1, (y, x) => x / 63),
    formatNumber(high),
  ];
  const element = (row, column) => `${indexText(rows, row, column)} = ${valueAt(row, column)}`;
  const reading = reader(plane, rows, columns, describe ?? element);
  return [
    plane,
    el("div", { class: "row scale" }, scale, reading),
    width * height < rows * columns && muted(`An even sample of ${size} is drawn`),
    notFinite > 0 && muted(`Pink marks NaN or infinity: ${flaws()}`),
  ];
}

function indexText(rows, row, column) {
  return `[${rows > 1 ? `${row}, ` : ""}${column}]`;
}

function ring(down, across) {
  const node = el("div", { class: "ring" });
  Object.assign(node.style, { top: `${100 * down}%`, left: `${100 * across}%` });
  return node;
}

/** `flawed` has, for each pixel that stands for any, its first element that is not finite. */
function survey(rows, columns, valueAt, pixelOf) {
  const found = { low: Infinity, high: -Infinity, notFinite: 0, flawed: new Map() };
  for (let row = 0; row < rows; row++) {
    for (let column = 0; column < columns; column++) {
      const number = Number(valueAt(row, column));
      if (Number.isFinite(number)) {
        found.low = Math.min(found.low, number);
        found.high = Math.max(found.high, number);
      } else {
        found.notFinite += 1;
        const pixel = pixelOf(row, column);
        if (!found.flawed.has(pixel)) found.flawed.set(pixel, [row, column]);
      }
    }
  }
  return found;
}

function paint(width, height, shareAt) {
  const image = new ImageData(width, height);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      image.data.set([...colour(shareAt(y, x)), 255], 4 * (y * width + x));
    }
  }
  const canvas = el("canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function colour(share) {
  if (!Number.isFinite(share)) return NOT_FINITE;
  const position = share * (RAMP.length - 1);
  const stop = Math.min(Math.floor(position), RAMP.length - 2);
  return RAMP[stop].map((from, channel) => {
    return from + (RAMP[stop + 1][channel] - from) * (position - stop);
  });
}

function reader(plane, rows, columns, describe) {
  const reading = el("output");
  const cursor = plane.appendChild(el("div", { class: "cursor" }));
  const within = (at, size) => Math.min(Math.max(Math.floor(at), 0), size - 1);
  let [row, column] = [0, 0];

  function read(y, x) {
    [row, column] = [within(y, rows), within(x, columns)];
    Object.assign(cursor.style, {
      top: `${(100 * row) / rows}%`,
      left: `${(100 * column) / columns}%`,
      height: `${100 / rows}%`,
      width: `${100 / columns}%`,
    });
    fill(reading, describe(row, column));
  }

  function point({ clientX, clientY }) {
    const { top, left, width, height } = plane.getBoundingClientRect();
    read(((clientY - top) / height) * rows, ((clientX - left) / width) * columns);
  }

  plane.addEventListener("focus", () => read(row, column));
  plane.addEventListener("pointerdown", point); // a tap has no move
  plane.addEventListener("pointermove", point);
  plane.addEventListener("keydown", (event) => {
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    read(row + MOVES[event.key][0], column + MOVES[event.key][1]);
  });
  return reading;
}
