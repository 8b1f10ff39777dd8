// Places boxes in rows, each below those that feed it, within a width if that can be done.

const BOX_GAP = 12;
const LANE_WIDTH = 6;
const ROW_GAP = 30;
const MOST_ROW_GAP = 64;

/**
 * Each box has a `width`, a `height`, the boxes that it comes `after`, and a `stage`: no box is
 * above one of an earlier stage. Gives the whole size, the `places` of the boxes in reading order,
 * and `edges` with their `from`, `to` and `points`.
 */
export function layOut(boxes, mostWidth) {
  const rows = intoRows(boxes, mostWidth);
  const width = Math.max(...rows.map(widthOf));
  let [above, y] = [[], 0];
  for (const row of rows) {
    const reach = arrange(row, above, width);
    // An edge that goes far sideways needs more room to be told from its neighbours.
    if (above.length) y += Math.min(ROW_GAP + reach / 12, MOST_ROW_GAP);
    const bottom = y + Math.max(...row.map(({ box, isLane }) => (isLane ? 0 : box.height)));
    for (const slot of row) Object.assign(slot, { y, bottom });
    [above, y] = [row, bottom];
  }
  const slots = rows.flat().filter(({ isLane }) => !isLane);
  const places = slots.map(({ box, x, y }) => ({ box, x: x - box.width / 2, y }));
  return { width, height: y, places, edges: slots.flatMap(edgesInto) };
}

/** A row holds boxes, and a lane for each earlier box that something further down waits for. */
function intoRows(boxes, mostWidth) {
  const rows = [];
  const waiting = new Set(boxes);
  const rowNumbers = new Map();
  const lanesBeside = (chosen) => {
    const later = [...waiting].filter((box) => !chosen.includes(box));
    const passing = new Set(later.flatMap(({ after }) => after).filter((box) => !waiting.has(box)));
    return [...passing].map((box) => ({ box, isLane: true, width: LANE_WIDTH }));
  };
  const rowOf = (chosen) => [
    ...lanesBeside(chosen),
    ...chosen.map((box) => ({ box, width: box.width + BOX_GAP })),
  ];
  while (waiting.size) {
    const stage = Math.min(...[...waiting].map((box) => box.stage));
    const isReady = (box) => box.stage === stage && !box.after.some((each) => waiting.has(each));
    // Where not all fit, finishing a branch before starting another needs the fewest lanes.
    const latest = (box) => Math.max(-1, ...box.after.map((each) => rowNumbers.get(each)));
    const [first, ...others] = [...waiting].filter(isReady).sort((a, b) => latest(b) - latest(a));
    const chosen = [first];
    for (const box of others) {
      if (widthOf(rowOf([...chosen, box])) > mostWidth) break;
      chosen.push(box);
    }
    for (const box of chosen) rowNumbers.set(box, rows.length);
    rows.push(rowOf(chosen));
    for (const box of chosen) waiting.delete(box);
  }
  return rows;
}

function widthOf(slots) {
  return slots.reduce((sum, { width }) => sum + width, 0);
}

/** Puts each slot as near below its sources as it fits. Gives the furthest that an edge strays. */
function arrange(row, above, width) {
  for (const slot of row) {
    const from = slot.isLane ? [slot.box] : slot.box.after;
    slot.sources = above.filter(({ box }) => from.includes(box));
    slot.x = slot.sources.length ? mean(slot.sources.map(({ x }) => x)) : width / 2;
  }
  row.sort((one, other) => one.x - other.x);
  const runs = []; // of slots that touch
  for (const slot of row) {
    let run = packed([slot], width);
    while (runs.length && runs.at(-1).right > run.left) {
      run = packed([...runs.pop().slots, ...run.slots], width);
    }
    runs.push(run);
  }
  for (const { slots, left, centres } of runs) slots.forEach((s, at) => (s.x = left + centres[at]));
  return Math.max(0, ...row.flatMap(({ x, sources }) => sources.map((s) => Math.abs(s.x - x))));
}

function packed(slots, width) {
  let length = 0;
  const centres = slots.map((slot) => (length += slot.width) - slot.width / 2);
  const wanted = mean(slots.map(({ x }, at) => x - centres[at]));
  const left = Math.min(Math.max(wanted, 0), width - length);
  return { slots, centres, left, right: left + length };
}

function edgesInto(slot) {
  return slot.sources.map((source, at, all) => {
    const spacing = Math.min(16, slot.box.width / (all.length + 1));
    const points = [[slot.x + (at - (all.length - 1) / 2) * spacing, slot.y]];
    for (; source.isLane; [source] = source.sources) {
      points.unshift([source.x, source.y], [source.x, source.bottom]);
    }
    points.unshift([source.x, source.y + source.box.height], [source.x, source.bottom]);
    return { from: source.box, to: slot.box, points };
  });
}

function mean(values) {
  return values.reduce((sum, each) => sum + each) / values.length;
}
