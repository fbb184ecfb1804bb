// Draws the open groups, and keeps what is in view.

const canvas = byId("canvas");
/** A point p of the scene is at p * scale + (x, y) on the canvas. */
const camera = { x: 0, y: 0, scale: 1 };
/** Each box that is drawn, with its corner in the scene. @type {Map<string, {x: number, y: number, box: Box, element: Element}>} */
const drawn = new Map();
/** @type {{tensor: number, ends: string[], element: Element}[]} */
let drawnEdges = [];
let sceneSize = { width: 0, height: 0 };

/** @param {Thing} thing @param {number} colorBy @returns {Line[]} */
function labelOf(thing, colorBy) {
  const { kind, id } = thing;
  /** @type {string[]} */
  const notes = [];
  let title = titleOf(thing);
  if (kind === TENSOR) {
    const ready = ops[producers[id]]?.ready;
    title = texts[tensors[id].title];
    // Its frame has the rest of the path.
    const prefix = `${groups[tensors[id].home].title.replace(/ \(\d+\w\w call\)$/, "")}.`;
    if (title.startsWith(prefix)) title = title.slice(prefix.length);
    notes.push(subtitleOf(thing), ready === undefined ? "" : texts[ready]);
    if (tensors[id].more) notes.push(`and ${tensors[id].more} more`);
  } else {
    const totals = totalsOf(thing);
    const figures = data.timed ? [timeText(totals.seconds)] : [];
    if (colorBy > BY_TIME) {
      const [measure, text] = MEASURES[colorBy - 1];
      if (measure(totals) > 0) figures.push(text(measure(totals)));
    }
    const stage = kind === GROUP && totals.stages.length === 1 ? `, stage ${totals.stages[0]}` : "";
    notes.push(kind === GROUP ? subtitleOf(thing) + stage : "", figures.join(", "));
  }
  return [
    { text: shorten(title, 36), style: kind === GROUP ? "bold" : "" },
    ...notes.map((note) => ({ text: shorten(note, 60), style: "note" })),
  ].filter(({ text }) => text !== "");
}

/** Whether the critical path runs along this edge. @param {Edge} edge @param {number} tensor @param {number} group */
function isCritical({ to }, tensor, group) {
  const next = ops[producers[tensor]]?.next;
  if (next === undefined || (next >= 0 && !ops[next].inputs.includes(tensor))) return false;
  const holds = (/** @type {number} */ id) => groups[id].ops[0] <= next && next < groups[id].ops[1];
  if (to.kind === OP) return to.id === next;
  if (to.kind === GROUP) return holds(to.id);
  return to.kind !== EXIT || !holds(group);
}

/** @param {Box} box */
function toggleFor(box) {
  const at = `translate(${box.width - 13} ${box.inner ? 13 : box.height / 2})`;
  return svg("g", { class: "toggle", transform: at, "data-toggle": box.id }, [
    svg("circle", { r: 7.5 }),
    svg("text", { y: 4 }, [box.inner ? "−" : "+"]),
  ]);
}

/** What a block makes and then changes in place is no view to those outside. @param {number} id */
function isView(id) {
  const { base, home } = tensors[id];
  if (base === undefined) return false;
  let group = ops[producers[id]]?.group ?? home;
  if (group === home) return true;
  while (groups[group].parent !== home) group = groups[group].parent;
  return producers[base] < groups[group].ops[0];
}

/** @param {Box} box @param {Coloring} coloring @param {number} level @returns {Element[]} */
function outlineOf(box, coloring, level) {
  const { width, height } = box;
  if (box.kind === TENSOR)
    return [tensorShape(texts[tensors[box.id].role], isView(box.id), width, height)];
  const totals = totalsOf(box);
  const tints = coloring.of(totals);
  const group = box.kind === GROUP ? groups[box.id] : undefined;
  const marks = `${group?.checkpointed ? "checkpointed" : ""} ${totals.guessed && !box.inner ? "guessed" : ""}`;
  const fill = box.inner ? (level % 2 === 0 ? tints.ground : "white") : tints.box;
  const behind = group?.repeats && !box.inner ? [6, 3] : [];
  return [
    ...behind.map((by) =>
      svg("g", { transform: `translate(${by} ${by})` }, [
        opShape(fill, tints.line, "", width, height),
      ]),
    ),
    opShape(fill, tints.line, marks, width, height),
  ];
}

/**
 * @param {Layout} layout @param {number} group @param {Coloring} coloring @param {number} level
 * @param {{x: number, y: number}} corner Of the group, in the scene.
 */
function drawLayout(layout, group, coloring, level, corner) {
  const all = svg("g");
  for (const edge of layout.edges) {
    const tensor = tensorOn(edge.from, edge.to);
    const element = svg("path", {
      class: `edge ${isCritical(edge, tensor, group) ? "critical" : ""}`,
      d: edge.path,
    });
    if (edge.to.kind <= TENSOR && !edge.to.inner) element.setAttribute("marker-end", "url(#arrow)");
    drawnEdges.push({ tensor, ends: [keyOf(edge.from), keyOf(edge.to)], element });
    all.append(element);
  }
  for (const box of layout.boxes) {
    if (box.kind > TENSOR) {
      const key = keyOf({ kind: TENSOR, id: box.id });
      all.append(
        svg("circle", {
          cx: box.x,
          cy: box.y,
          r: 3,
          fill: data.look.plain.line,
          "data-thing": key,
        }),
      );
      continue;
    }
    const left = box.x - box.width / 2;
    const outline = outlineOf(box, coloring, level);
    const element = svg(
      "g",
      { transform: `translate(${left} ${box.y})`, "data-thing": keyOf(box) },
      outline,
    );
    const here = { x: corner.x + left, y: corner.y + box.y };
    drawn.set(keyOf(box), { ...here, box, element });
    if (box.inner) {
      const spans = box.lines.map(({ text, style }, i) =>
        svg("tspan", { class: style, dx: i > 0 ? 8 : 0 }, [text]),
      );
      const ground = `--ground: ${outline[0].getAttribute("fill")}`;
      element.append(
        drawLayout(box.inner, box.id, coloring, level + 1, here),
        svg("text", { class: "heading", x: 10, y: 17, style: ground }, spans),
      );
    } else {
      const top = (box.height - box.lines.length * LINE) / 2 + 10;
      const x = box.width / 2 - (box.kind === GROUP ? 7 : 0);
      element.append(
        ...box.lines.map(({ text, style }, i) =>
          svg("text", { class: style, x, y: top + i * LINE }, [text]),
        ),
      );
    }
    if (box.kind === GROUP) element.append(toggleFor(box));
    all.append(element);
  }
  return all;
}

/** @param {Layout} layout @returns {Totals[]} */
function closedTotals(layout) {
  return layout.boxes.flatMap((box) => {
    if (box.inner) return closedTotals(box.inner);
    return box.kind < TENSOR ? [totalsOf(box)] : [];
  });
}

/** @param {Set<number>} open @param {number} colorBy */
function drawScene(open, colorBy) {
  const layout = layOut(0, open, (thing) => labelOf(thing, colorBy), 0);
  const coloring = coloringFor(colorBy, closedTotals(layout));
  drawn.clear();
  drawnEdges = [];
  sceneSize = layout;
  byId("scene").replaceChildren(drawLayout(layout, 0, coloring, 0, { x: 0, y: 0 }));
  showLegend(coloring);
}

/** @param {Thing} thing */
function markOnCanvas(thing) {
  const key = keyOf(thing);
  for (const [other, { element }] of drawn) element.classList.toggle("selected", other === key);
  for (const { tensor, ends, element } of drawnEdges) {
    element.classList.toggle(
      "selected",
      thing.kind === TENSOR ? tensor === thing.id : ends.includes(key),
    );
  }
}

/** @param {number} dx @param {number} dy */
function pan(dx, dy) {
  camera.x += dx;
  camera.y += dy;
  byId("scene").setAttribute(
    "transform",
    `translate(${camera.x} ${camera.y}) scale(${camera.scale})`,
  );
}

/** The point (x, y) of the canvas stays where it is. @param {number} factor */
function zoom(factor, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
  const step = Math.min(4, Math.max(0.002, camera.scale * factor)) / camera.scale;
  camera.scale *= step;
  pan((camera.x - x) * (step - 1), (camera.y - y) * (step - 1));
}

/** Centres a part of the scene, or shows its top if it is too tall. @param {{x: number, y: number}} corner @param {{width: number, height: number}} size */
function lookAt(corner, { width, height }) {
  camera.x = canvas.clientWidth / 2 - (corner.x + width / 2) * camera.scale;
  camera.y =
    Math.max(10, (canvas.clientHeight - height * camera.scale) / 2) - corner.y * camera.scale;
  pan(0, 0);
}

/** @param {number} leastScale */
function fit(leastScale) {
  const whole = Math.min(
    canvas.clientWidth / sceneSize.width,
    (canvas.clientHeight - 40) / sceneSize.height,
  );
  camera.scale = Math.min(1.25, Math.max(leastScale, whole));
  lookAt({ x: 0, y: 0 }, sceneSize);
}
