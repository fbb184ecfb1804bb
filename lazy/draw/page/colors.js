// Fills by stage or by cost, and the legend.

/** @typedef {ReturnType<typeof totalsOf>} Totals */
/** @typedef {{of: (totals: Totals) => Tints, steps: [string, Tints][]}} Coloring */

const BY_STAGE = 0;
const BY_TIME = 1;
/** For each way to colour but the first: the figure, and its text. @type {[(totals: Totals) => number, (amount: number) => string][]} */
const MEASURES = [
  [(totals) => totals.seconds, timeText],
  [(totals) => totals.bytes, bytesText],
  [(totals) => totals.products, (count) => `${countText(count)} mult-adds`],
];

/** @param {number[]} stages */
function stageTints(stages) {
  return stages.length === 1
    ? data.look.stages[stages[0] % data.look.stages.length]
    : data.look.plain;
}

/** Steps are among the boxes that are shown. @param {number} by @param {Totals[]} shown @returns {Coloring} */
function coloringFor(by, shown) {
  const { look } = data;
  if (by === BY_STAGE) {
    const stages = totalsOf({ kind: GROUP, id: 0 }).stages.slice(0, look.stages.length);
    return {
      of: (totals) => stageTints(totals.stages),
      steps: stages.map((s) => [`stage ${s}`, stageTints([s])]),
    };
  }
  const [measure, text] = MEASURES[by - 1];
  const amounts = shown.map(measure).sort((a, b) => a - b);
  const thresholds =
    by === BY_TIME
      ? look.percentiles.map((p) => amounts[Math.floor(((amounts.length - 1) * p) / 100)] ?? 0)
      : look.percentages.map((p) => (largest(amounts) * p) / 100);
  const tints = look.heat.map((box) => ({ ...look.plain, box }));
  return {
    of: (totals) => tints[thresholds.filter((threshold) => measure(totals) > threshold).length],
    steps: thresholds.map((threshold, i) => [
      `over ${text(threshold)}${by === BY_TIME ? ` (${look.percentiles[i]}th percentile)` : ""}`,
      tints[i + 1],
    ]),
  };
}

/** @param {Coloring} coloring */
function showLegend(coloring) {
  const [w, h] = [24, 13];
  const { box, line } = data.look.plain;
  const roles = new Set(tensors.map((tensor) => texts[tensor.role]));
  /** @type {[boolean, string, Element][]} */
  const entries = [
    [true, "op or block", opShape(box, line, "", w, h)],
    [true, "tensor", tensorShape("activation", false, w, h)],
  ];
  for (const role of ["input", "output", "parameter", "buffer", "constant"]) {
    entries.push([roles.has(role), role, tensorShape(role, false, w, h)]);
  }
  entries.push(
    [
      tensors.some((t) => t.base !== undefined),
      "view, or in place",
      tensorShape("activation", true, w, h),
    ],
    [
      groups.some((g) => g.checkpointed),
      "checkpointed",
      opShape("white", line, "checkpointed", w, h),
    ],
    [ops.some((op) => op.guessed), "block guessed", opShape("white", line, "guessed", w, h)],
    [
      groups.some((g) => g.repeats),
      "n equal layers",
      svg("text", { x: w / 2, y: h - 2, class: "bold" }, ["×n"]),
    ],
    [
      tensors.some((t) => texts[t.type].includes("~")),
      "size depends on values",
      svg("text", { x: w / 2, y: h - 2, class: "bold" }, ["~n"]),
    ],
    [data.timed, "critical path", svg("path", { class: "edge critical", d: `M0 ${h / 2}H${w}` })],
  );
  for (const [text, tints] of coloring.steps)
    entries.push([true, text, opShape(tints.box, tints.line, "", w, h)]);
  const size = { width: w + 8, height: h + 8, viewBox: `-4 -4 ${w + 8} ${h + 8}` };
  byId("legend").replaceChildren(
    ...entries
      .filter(([used]) => used)
      .map(([, text, shape]) => html("div", {}, [svg("svg", size, [shape]), text])),
  );
}
