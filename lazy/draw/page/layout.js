// Turns a group's sketch into positions. Ranks and the order within them stay Graphviz's; the gaps
// widen until the labels and the open groups fit, so opening a block moves nothing past anything.

/**
 * @typedef {{text: string, style: string}} Line
 * @typedef {Thing & {x: number, y: number, width: number, height: number, lines: Line[],
 *   inner?: Layout}} Box `x` is its middle and `y` its top, within the group around it.
 * @typedef {{x: number, width: number, height: number}} Stop A box, or an edge, within a rank.
 * @typedef {{from: Box, to: Box, path: string}} Edge
 * @typedef {{width: number, height: number, boxes: Box[], edges: Edge[], ports: Map<number, number>}}
 *   Layout `ports` has the x at which each tensor comes in or leaves.
 */

const HEADING = 26;
const MARGIN = 14;
const LINE = 13;

const ruler = /** @type {CanvasRenderingContext2D} */ (
  document.createElement("canvas").getContext("2d")
);
/** @type {Map<string, number>} */
const widths = new Map();

/** @param {Line} line */
function widthOf({ text, style }) {
  const key = `${style} ${text}`;
  let width = widths.get(key);
  if (width === undefined) {
    ruler.font = `${style === "bold" ? "bold" : ""} ${style === "note" ? 10 : 12}px Helvetica, Arial, sans-serif`;
    width = ruler.measureText(text).width;
    widths.set(key, width);
  }
  return width;
}

/** @param {number[]} numbers */
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);

/** @param {Thing} thing @param {Set<number>} open @param {(thing: Thing) => Line[]} labelOf @returns {Box} */
function boxFor(thing, open, labelOf) {
  const box = { ...thing, x: 0, y: 0, width: 0, height: 0, lines: [] };
  if (thing.kind > TENSOR) return box;
  const lines = labelOf(thing);
  if (thing.kind === GROUP && open.has(thing.id)) {
    const heading = lines.reduce((sum, line) => sum + widthOf(line) + 8, 40);
    const inner = layOut(thing.id, open, labelOf, heading);
    return { ...box, lines, inner, width: inner.width, height: inner.height };
  }
  const [across, down] = [
    [24, 12],
    [52, 12],
    [18, 6],
  ][thing.kind];
  return {
    ...box,
    lines,
    width: largest(lines.map(widthOf)) + across,
    height: lines.length * LINE + down,
  };
}

/**
 * Maps the sketch's x to one at which neighbours in each rank keep their distance. The narrowest
 * stretches widen first, since that may already give a wider one all it needs.
 * @param {Stop[][]} ranks Left in order.
 */
function spread(ranks) {
  const stops = [...new Set(ranks.flat().map(({ x }) => x))].sort((a, b) => a - b);
  const stopOf = new Map(stops.map((x, i) => [x, i]));
  const gaps = stops.slice(1).map((x, i) => (x - stops[i]) * 0.7);
  const needs = ranks.flatMap((rank) =>
    rank
      .sort((a, b) => a.x - b.x)
      .slice(1)
      .map((right, i) => {
        const left = rank[i];
        const clearance = left.width + right.width === 0 ? 9 : 16;
        return { left: left.x, right: right.x, room: (left.width + right.width) / 2 + clearance };
      }),
  );
  needs.sort((a, b) => a.right - a.left - (b.right - b.left));
  for (const { left, right, room } of needs) {
    const [first, end] = [stopOf.get(left) ?? 0, stopOf.get(right) ?? 0];
    const has = gaps.slice(first, end).reduce((a, b) => a + b, 0);
    for (let i = first; has < room && i < end; i++) gaps[i] *= room / has;
  }
  const moved = [0];
  for (const gap of gaps) moved.push(moved[moved.length - 1] + gap);
  return (/** @type {number} */ x) => moved[stopOf.get(x) ?? 0];
}

/**
 * Gives each run of an edge's crossings one x, as far as their neighbours leave room.
 * @param {Stop[]} crossings @param {Stop[][]} ranks Those that it crosses, each in order.
 */
function straighten(crossings, ranks) {
  const rooms = crossings.map((stop, i) => {
    const at = ranks[i].indexOf(stop);
    const [left, right] = [ranks[i][at - 1] ?? stop, ranks[i][at + 1] ?? stop];
    return [
      left === stop ? -Infinity : Math.min(stop.x, left.x + left.width / 2 + 9),
      right === stop ? Infinity : Math.max(stop.x, right.x - right.width / 2 - 9),
    ];
  });
  for (let first = 0, end = 0; first < crossings.length; first = end) {
    let [low, high] = rooms[first];
    for (; end < crossings.length && rooms[end][0] <= high && low <= rooms[end][1]; end++) {
      [low, high] = [Math.max(low, rooms[end][0]), Math.min(high, rooms[end][1])];
    }
    const x = Math.max(low, Math.min(high, crossings[first].x));
    for (const stop of crossings.slice(first, end)) stop.x = x;
  }
}

/** The tensor that an edge carries, if one of its ends says. @param {Box} from @param {Box} to */
function tensorOn(from, to) {
  if (from.kind >= TENSOR) return from.id;
  if (to.kind >= TENSOR) return to.id;
  // A result that leaves the group goes straight to its readers inside.
  const read = new Set(opsOf(to).flatMap((op) => op.inputs));
  return (
    opsOf(from)
      .flatMap((op) => op.outputs)
      .find((tensor) => read.has(tensor)) ?? -1
  );
}

/** Where an edge that heads for `towards` meets a box. @param {Box} box @param {number} tensor @param {number} towards */
function meeting(box, tensor, towards) {
  const port = box.inner?.ports.get(tensor);
  if (port !== undefined) return box.x - box.width / 2 + port;
  const reach = Math.max(0, box.width / 2 - 10);
  return box.x + Math.max(-reach, Math.min(reach, (towards - box.x) * 0.25));
}

/**
 * @param {number} group @param {Set<number>} open @param {(thing: Thing) => Line[]} labelOf
 * @param {number} leastWidth @returns {Layout}
 */
function layOut(group, open, labelOf, leastWidth) {
  const { places, edges } = data.sketches[groups[group].sketch];
  const boxes = groups[group].slots.map(([kind, id]) => boxFor({ kind, id }, open, labelOf));
  /** @type {Stop[][]} */
  const ranks = Array.from({ length: largest(places.map(([, rank]) => rank)) + 1 }, () => []);
  places.forEach(([x, rank], slot) => {
    ranks[rank].push({ x, width: boxes[slot].width, height: boxes[slot].height });
  });
  const lanes = edges.map(([from, , crossings]) =>
    crossings.map((x, i) => {
      const stop = { x, width: 0, height: 0 };
      ranks[places[from][1] + 1 + i].push(stop);
      return stop;
    }),
  );

  const moved = spread(ranks);
  const left = largest(ranks.flat().map(({ x, width }) => width / 2 - moved(x)));
  const right = largest(ranks.flat().map(({ x, width }) => width / 2 + moved(x)));
  const width = Math.max(left + right + 2 * MARGIN, leastWidth);
  const across = (/** @type {number} */ x) => moved(x) + (width + left - right) / 2;
  boxes.forEach((box, slot) => {
    box.x = across(places[slot][0]);
  });

  for (const stop of ranks.flat()) stop.x = across(stop.x);

  // An edge runs straight down through each rank, and changes its x in the gaps between.
  const slants = ranks.map(() => 0);
  const routes = edges.map(([from, to], e) => {
    const tensor = tensorOn(boxes[from], boxes[to]);
    straighten(lanes[e], ranks.slice(places[from][1] + 1, places[to][1]));
    const middle = lanes[e].map(({ x }) => x);
    const end = meeting(
      boxes[to],
      tensor,
      middle.at(-1) ?? meeting(boxes[from], tensor, boxes[to].x),
    );
    const xs = [meeting(boxes[from], tensor, middle[0] ?? end), ...middle, end];
    xs.slice(1).forEach((x, i) => {
      const rank = places[from][1] + i;
      slants[rank] = Math.max(slants[rank], Math.abs(x - xs[i]));
    });
    return xs;
  });
  let y = boxes.some(({ kind }) => kind === ENTRY) ? HEADING - 14 : HEADING;
  const bands = ranks.map((rank, i) => {
    const band = { top: y, bottom: y + largest(rank.map(({ height }) => height)) };
    y = band.bottom + Math.min(70, 16 + slants[i] * 0.12);
    return band;
  });
  const height =
    bands[bands.length - 1].bottom + (boxes.some(({ kind }) => kind === EXIT) ? 0 : MARGIN);
  const ports = new Map();
  boxes.forEach((box, slot) => {
    const { top, bottom } = bands[places[slot][1]];
    box.y = box.kind === ENTRY ? 0 : (top + bottom - box.height) / 2;
    if (box.kind === ENTRY || box.kind === EXIT) ports.set(box.id, box.x);
  });

  const paths = edges.map(([from, to], e) => {
    const xs = routes[e];
    let path = `M${xs[0]} ${boxes[from].y + boxes[from].height}`;
    xs.slice(1).forEach((x, i) => {
      const [above, below] = [
        bands[places[from][1] + i].bottom,
        bands[places[from][1] + i + 1].top - 5,
      ];
      const halfway = (above + below) / 2;
      path += `V${above}C${xs[i]} ${halfway} ${x} ${halfway} ${x} ${below}`;
    });
    return { from: boxes[from], to: boxes[to], path: `${path}V${boxes[to].y}` };
  });
  return { width, height, boxes, edges: paths, ports };
}
