// The predicted memory over a training step, and what is alive at its peak.

const USES = ["weights", "activations", "gradients", "temporaries"];
const CURVE_TITLES = ["Without checkpointing", "With checkpointing"];
const PLOT = { left: 70, top: 24, width: 880, height: 240 };

/** @param {MemoryCurve} curve */
const peakOf = ({ byUse }) => byUse.reduce((total, bytes) => total + bytes, 0);

/** @param {MemoryCurve[]} curves */
function memoryChart(curves) {
  const { left, top, width, height } = PLOT;
  const most = Math.max(1, ...curves.map(peakOf));
  /** @param {number} bytes */
  const level = (bytes) => top + height * (1 - bytes / most);
  const rule = { stroke: "#d9dee4", fill: "none" };
  const axes = [0, 0.25, 0.5, 0.75, 1].flatMap((share) => [
    svg("path", { ...rule, d: `M${left} ${level(share * most)}h${width}` }),
    svg("text", { x: left - 6, y: level(share * most) + 4, style: "text-anchor: end" }, [
      bytesText(share * most),
    ]),
  ]);
  const phases = ["forward", "backward"].map((phase, i) =>
    svg("text", { x: left + (width * (2 * i + 1)) / 4, y: top + height + 18 }, [phase]),
  );
  const lines = curves.flatMap((curve, i) => {
    const { line, box } = data.look.stages[i];
    const step = width / curve.points.length;
    const outline = curve.points.map((bytes) => `V${level(bytes).toFixed(1)}h${step}`).join("");
    const x = left + (width * (curve.peak + 0.5)) / (2 * ops.length);
    const y = level(peakOf(curve));
    const anchor = x > left + width / 2 ? "end" : "start";
    return [
      svg("path", {
        d: `M${left} ${level(0)}${outline}V${level(0)}`,
        stroke: line,
        fill: box,
        "fill-opacity": 0.75,
      }),
      svg("circle", { cx: x, cy: y, r: 4, fill: line }),
      svg("text", { class: "bold", x, y: y - 9, style: `text-anchor: ${anchor}` }, [
        `${CURVE_TITLES[i]}: ${bytesText(peakOf(curve))}`,
      ]),
    ];
  });
  const middle = svg("path", { ...rule, d: `M${left + width / 2} ${top}v${height + 22}` });
  const viewBox = `0 0 ${left + width + 10} ${top + height + 26}`;
  return svg("svg", { id: "curves", viewBox, role: "img", "aria-label": "Memory over a step" }, [
    ...axes,
    middle,
    ...phases,
    ...lines,
  ]);
}

/** @param {MemoryCurve} curve @param {number} position */
function peakDetails(curve, position) {
  const backward = curve.peak >= ops.length;
  const op = { kind: OP, id: backward ? 2 * ops.length - 1 - curve.peak : curve.peak };
  /** @param {string | Element} name @param {string} use @param {number} bytes */
  const row = (name, use, bytes) =>
    html("tr", {}, [
      html("td", {}, [name]),
      html("td", {}, [use]),
      html("td", { class: "number" }, [bytesText(bytes)]),
    ]);
  const largest = curve.largest.map(([use, id, bytes]) => {
    const link = linkTo({ kind: TENSOR, id });
    if (producers[id] >= 0)
      link.append(" ", html("small", {}, [subtitleOf({ kind: OP, id: producers[id] })]));
    return row(link, USES[use], bytes);
  });
  return html("div", {}, [
    html("h2", {}, [`${CURVE_TITLES[position]}: ${bytesText(peakOf(curve))}`]),
    `The peak is in the ${backward ? "backward" : "forward"} of`,
    linkTo(op),
    html("h3", {}, ["Alive there"]),
    html(
      "table",
      {},
      curve.byUse.map((bytes, use) => row(USES[use], "", bytes)),
    ),
    html("h3", {}, ["The largest tensors"]),
    html("table", {}, largest),
  ]);
}

function showMemory() {
  const curves = data.memory;
  const heading = html("h2", {}, ["Predicted memory over a training step"]);
  if (curves.length === 0) {
    const note = "No result of this trace needs a gradient, so it has no training step.";
    return byId("memory").replaceChildren(heading, html("p", {}, [note]));
  }
  const hint = curves.length === 1 ? " Set checkpointing on some blocks to see its curve too." : "";
  byId("memory").replaceChildren(
    heading,
    html("p", {}, [`Each op is equally wide. An optimizer's state is not included.${hint}`]),
    memoryChart(curves),
    html("div", { id: "peaks" }, curves.map(peakDetails)),
  );
}
