// The data, and what follows from it. The page's scripts are joined into one, in the build's order.

/** @typedef {{kind: number, id: number}} Thing An op, a group or a tensor. */

/** The kinds of slot. From TENSOR on, a slot's id is that of a tensor. */
const [OP, GROUP, TENSOR, ENTRY, EXIT] = [0, 1, 2, 3, 4];

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @type {PageData} */
const data = JSON.parse(byId("data").textContent ?? "");
const { texts, ops, tensors, groups } = data;

/** For each tensor, the op that makes it and those that read it. */
const producers = tensors.map(() => -1);
const readers = tensors.map(() => /** @type {number[]} */ ([]));
ops.forEach((op, id) => {
  for (const tensor of op.outputs) producers[tensor] = id;
  for (const tensor of new Set(op.inputs)) readers[tensor].push(id);
});

/** @param {number} group */
function innerGroups(group) {
  return groups[group].slots.filter(([kind]) => kind === GROUP).map(([, id]) => id);
}

/** @param {Thing} thing The group in which its box lies. */
function homeOf({ kind, id }) {
  if (kind === OP) return ops[id].group;
  return kind === GROUP ? groups[id].parent : tensors[id].home;
}

/** @param {Thing} thing */
function opsOf({ kind, id }) {
  return kind === OP ? [ops[id]] : ops.slice(...groups[id].ops);
}

/** @param {Thing} thing An op or a group. */
function totalsOf(thing) {
  const inside = opsOf(thing);
  /** @param {(op: Op) => number | undefined} figure */
  const sum = (figure) => inside.reduce((total, op) => total + (figure(op) ?? 0), 0);
  const stages = new Set(inside.flatMap((op) => op.stage ?? []));
  return {
    seconds: sum((op) => op.seconds),
    bytes: sum((op) => op.bytes),
    products: sum((op) => op.products),
    stages: [...stages].sort((a, b) => a - b),
    guessed: inside.length > 0 && inside.every((op) => op.guessed),
  };
}

/** @param {number} op */
function opName(op) {
  return texts[ops[op].name].replace(/^aten::/, "");
}

/** @param {Thing} thing */
function titleOf({ kind, id }) {
  if (kind === OP) return opName(id);
  if (kind === GROUP)
    return groups[id].title + (groups[id].repeats ? ` ×${groups[id].repeats}` : "");
  return texts[tensors[id].title] || `result of ${opName(producers[id])}`;
}

/** @param {Thing} thing What tells it from others of its title. */
function subtitleOf({ kind, id }) {
  if (kind === OP) return `in ${groups[ops[id].group].title}`;
  return texts[kind === GROUP ? groups[id].kind : tensors[id].type];
}

/** @param {Thing} thing */
function keyOf({ kind, id }) {
  return `${kind}:${id}`;
}

/** @param {string} text @param {number} length */
function shorten(text, length) {
  const letters = [...text];
  if (letters.length <= length) return text;
  const head = Math.floor(length / 3);
  return `${letters.slice(0, head).join("")}…${letters.slice(head + 1 - length).join("")}`;
}

/** @param {number} amount @param {number} step @param {string[]} units */
function inUnits(amount, step, units) {
  let unit = 0;
  let rest = amount;
  for (; rest >= 999.5 && unit + 1 < units.length; unit++) rest /= step;
  return `${Number(rest.toPrecision(3))} ${units[unit]}`.trim();
}

/** @param {number} seconds */
const timeText = (seconds) => inUnits(seconds * 1e6, 1000, ["µs", "ms", "s"]);
/** @param {number} bytes */
const bytesText = (bytes) => inUnits(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
/** @param {number} count */
const countText = (count) => inUnits(count, 1000, ["", "k", "M", "G", "T", "P"]);
