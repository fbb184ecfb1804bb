// The block tree, the details of one thing, and the tip.

/** @typedef {[name: string, value: string | Element][]} Rows */

const MAX_LINKS = 50;

/** @param {Set<number>} open @param {Thing} selected */
function showTree(open, selected) {
  const rows = document.createDocumentFragment();
  /** @param {number} id @param {number} level */
  const add = (id, level) => {
    const thing = { kind: GROUP, id };
    const inner = innerGroups(id);
    const prefix = `${groups[groups[id].parent]?.title}.`;
    const title = titleOf(thing);
    const fold = {
      class: "fold",
      "data-toggle": id,
      "aria-label": `Open or close ${title}`,
      "aria-expanded": String(open.has(id)),
    };
    const marks = keyOf(thing) === keyOf(selected) ? "row selected" : "row";
    rows.append(
      html("div", { class: marks, style: `padding-left: ${level * 14}px` }, [
        id === 0
          ? html("span", { class: "fold" })
          : html("button", fold, [open.has(id) ? "▾" : "▸"]),
        html("button", { "data-link": keyOf(thing) }, [
          shorten(title.startsWith(prefix) ? title.slice(prefix.length) : title, 36),
        ]),
        html("small", {}, [id === 0 ? "" : shorten(subtitleOf(thing), 36)]),
      ]),
    );
    if (open.has(id)) for (const child of inner) add(child, level + 1);
  };
  add(0, 0);
  byId("tree").replaceChildren(rows);
  byId("tree").querySelector(".selected")?.scrollIntoView({ block: "nearest" });
}

/** @param {Thing} thing */
function linkTo(thing) {
  return html("button", { class: "link", "data-link": keyOf(thing) }, [
    `${titleOf(thing)} `,
    html("small", {}, [subtitleOf(thing)]),
  ]);
}

/** @param {string} heading @param {number} kind @param {number[]} ids */
function linkList(heading, kind, ids) {
  if (ids.length === 0) return [];
  const rest =
    ids.length > MAX_LINKS ? [html("small", {}, [`and ${ids.length - MAX_LINKS} more`])] : [];
  return [
    html("h3", {}, [heading]),
    ...ids.slice(0, MAX_LINKS).map((id) => linkTo({ kind, id })),
    ...rest,
  ];
}

/** The tensors of one role that a group's ops read. @param {number} group @param {string} role */
function weightsOf(group, role) {
  const read = new Set(opsOf({ kind: GROUP, id: group }).flatMap((op) => op.inputs));
  return [...read].filter((id) => texts[tensors[id].role] === role);
}

/** @param {Totals} totals @returns {Rows} */
function costRows({ products, bytes }) {
  return [
    ["multiply-adds", products > 0 ? countText(products) : ""],
    ["activations", bytes > 0 ? bytesText(bytes) : ""],
  ];
}

/** @param {number} id @returns {Rows} */
function groupRows(id) {
  const { ops: range, config, step } = groups[id];
  const totals = totalsOf({ kind: GROUP, id });
  /** @param {string} role */
  const weights = (role) => {
    const sizes = weightsOf(id, role).map((tensor) => tensors[tensor].size);
    const sum = (/** @type {number} */ i) => sizes.reduce((total, size) => total + size[i], 0);
    return sizes.length > 0 ? `${sum(0).toLocaleString("en")} (${bytesText(sum(1))})` : "";
  };
  const whole = totalsOf({ kind: GROUP, id: 0 }).seconds;
  return [
    ["class", texts[groups[id].kind]],
    ["config", config === undefined ? "" : texts[config] || "none set"],
    ["stage", totals.stages.join(", ")],
    ["ops", (range[1] - range[0]).toLocaleString("en")],
    ["parameters", weights("parameter")],
    ["buffers", weights("buffer")],
    ...costRows(totals),
    [
      "time",
      whole > 0
        ? `${timeText(totals.seconds)} (${((100 * totals.seconds) / whole).toFixed(1)}%)`
        : "",
    ],
    ["forward", step ? timeText(step[0]) : ""],
    ["backward", step ? timeText(step[1]) : ""],
    ["recomputation", step?.[2] ? timeText(step[2]) : ""],
  ];
}

/** @param {Thing} thing @returns {Rows} */
function rowsOf(thing) {
  const { kind, id } = thing;
  if (kind === GROUP) return groupRows(id);
  if (kind === OP) {
    /** @type {Rows} */
    const facts = ops[id].facts.map(([name, value]) => [texts[name], texts[value]]);
    return [...facts, ...costRows(totalsOf(thing))];
  }
  const { role, type, strides, size, grad, base } = tensors[id];
  const ready = ops[producers[id]]?.ready;
  return [
    ["role", texts[role]],
    ["dtype, shape", texts[type]],
    ["strides", texts[strides]],
    ["size", bytesText(size[1])],
    ["requires grad", grad ? "yes" : "no"],
    ["view of", base === undefined ? "" : linkTo({ kind: TENSOR, id: base })],
    ["timing", ready === undefined ? "" : texts[ready]],
  ];
}

/** @param {Thing} thing */
function neighboursOf({ kind, id }) {
  if (kind === OP)
    return [
      ...linkList("Inputs", TENSOR, ops[id].inputs),
      ...linkList("Outputs", TENSOR, ops[id].outputs),
    ];
  if (kind === GROUP) {
    return [
      ...linkList("Parameters", TENSOR, weightsOf(id, "parameter")),
      ...linkList("Buffers", TENSOR, weightsOf(id, "buffer")),
    ];
  }
  return [
    ...linkList("Made by", OP, producers[id] < 0 ? [] : [producers[id]]),
    ...linkList("Read by", OP, readers[id]),
  ];
}

/** @param {Thing} thing */
function showDetails(thing) {
  const rows = rowsOf(thing).filter(([, value]) => value !== "");
  byId("details").replaceChildren(
    html("h2", {}, [thing.kind === OP ? texts[ops[thing.id].name] : titleOf(thing)]),
    html(
      "dl",
      {},
      rows.flatMap(([name, value]) => [html("dt", {}, [name]), html("dd", {}, [value])]),
    ),
    ...neighboursOf(thing),
  );
}

/** @param {Thing | undefined} thing @param {MouseEvent} at */
function showTip(thing, at) {
  const tip = byId("tip");
  tip.hidden = thing === undefined;
  if (thing === undefined) return;
  if (tip.dataset.of !== keyOf(thing)) {
    const rows = rowsOf(thing).filter(([, value]) => value !== "");
    const lines = rows.map(
      ([name, value]) => `${name}: ${typeof value === "string" ? value : value.textContent}`,
    );
    tip.textContent = [titleOf(thing), ...lines].join("\n");
    tip.dataset.of = keyOf(thing);
  }
  tip.style.left = `${Math.max(0, Math.min(at.clientX + 14, innerWidth - tip.offsetWidth - 4))}px`;
  tip.style.top = `${Math.max(0, Math.min(at.clientY + 16, innerHeight - tip.offsetHeight - 4))}px`;
}
