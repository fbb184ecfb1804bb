// The table of blocks, which a click on a heading sorts.

/**
 * @typedef {{group: number, path: string, kind: string, calls: number, ops: number,
 *   parameters: number, products: number, bytes: number, seconds: number, stages: string}} BlockRow
 * @typedef {[title: string, key: keyof BlockRow, text?: (amount: number) => string]} Column
 */

const MAX_ROWS = 2000;

/** @param {number} count */
const exactText = (count) => count.toLocaleString("en");

/** @type {Column[]} */
const COLUMNS = [
  ["Block", "path"],
  ["Class", "kind"],
  ["Calls", "calls", exactText],
  ["Ops", "ops", exactText],
  ["Parameters", "parameters", exactText],
  ["Mult-adds", "products", countText],
  ["Activations", "bytes", bytesText],
  ["Time", "seconds", timeText],
  ["Stage", "stages"],
];

/** A row for each block that ran, over all its calls, in the order of their first. @returns {BlockRow[]} */
function blockRows() {
  /** @type {Map<number, number[]>} */
  const callsByPath = new Map();
  groups.forEach(({ path }, id) => {
    if (path === undefined) return;
    if (!callsByPath.has(path)) callsByPath.set(path, []);
    callsByPath.get(path)?.push(id);
  });
  return [...callsByPath].map(([path, calls]) => {
    const totals = calls.map((id) => totalsOf({ kind: GROUP, id }));
    /** @template T @param {T[]} items @param {(item: T) => number} figure */
    const sum = (items, figure) => items.reduce((total, item) => total + figure(item), 0);
    const weights = new Set(calls.flatMap((id) => weightsOf(id, "parameter")));
    return {
      group: calls[0],
      path: texts[path],
      kind: texts[groups[calls[0]].kind],
      calls: calls.length,
      ops: sum(calls, (id) => groups[id].ops[1] - groups[id].ops[0]),
      parameters: sum([...weights], (id) => tensors[id].size[0]),
      products: sum(totals, ({ products }) => products),
      bytes: sum(totals, ({ bytes }) => bytes),
      seconds: sum(totals, ({ seconds }) => seconds),
      stages: [...new Set(totals.flatMap(({ stages }) => stages))].join(", "),
    };
  });
}

/** @param {BlockRow} row @param {Column} column */
function cellOf(row, [, key, text]) {
  const value = row[key];
  if (key === "path") {
    const link = { class: "link", "data-link": keyOf({ kind: GROUP, id: row.group }) };
    return html("td", {}, [html("button", link, [shorten(row.path, 60)])]);
  }
  if (!text) return html("td", {}, [shorten(String(value), 36)]);
  return html("td", { class: "number" }, [value ? text(Number(value)) : ""]);
}

/** @param {BlockRow[]} rows @param {Column} [sorted] @param {boolean} descending */
function showTable(rows = blockRows(), sorted = undefined, descending = false) {
  const columns = COLUMNS.filter(([, key]) => rows.some((row) => row[key]));
  const headings = columns.map((column) => {
    const [title, key, text] = column;
    const arrow = descending ? " ▾" : " ▴";
    const button = html("button", {}, [title + (column === sorted ? arrow : "")]);
    button.addEventListener("click", () => {
      const down = column === sorted ? !descending : text !== undefined;
      /** @param {BlockRow} a @param {BlockRow} b */
      const compare = (a, b) =>
        text
          ? Number(a[key]) - Number(b[key])
          : String(a[key]).localeCompare(String(b[key]), "en", { numeric: true });
      rows.sort((a, b) => (down ? compare(b, a) : compare(a, b)));
      showTable(rows, column, down);
    });
    const order = descending ? "descending" : "ascending";
    const marks = { class: text ? "number" : "", "aria-sort": column === sorted ? order : "none" };
    return html("th", marks, [button]);
  });
  const lines = rows.slice(0, MAX_ROWS).map((row) =>
    html(
      "tr",
      {},
      columns.map((column) => cellOf(row, column)),
    ),
  );
  const rest = rows.length - lines.length;
  byId("table").replaceChildren(
    html("table", {}, [html("thead", {}, [html("tr", {}, headings)]), html("tbody", {}, lines)]),
    html("p", {}, [rest > 0 ? `${exactText(rest)} more blocks follow. Sort to see others.` : ""]),
  );
}
