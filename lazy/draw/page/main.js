// What is open and selected, and how the user changes that.

const ROOT = { kind: GROUP, id: 0 };
const colorMenu = /** @type {HTMLSelectElement} */ (byId("color"));
const opened = new Set([0]);
let selected = ROOT;

function redraw() {
  drawScene(opened, Number(colorMenu.value));
  select(selected);
}

/** @param {Thing} thing */
function select(thing) {
  selected = thing;
  markOnCanvas(thing);
  showTree(opened, thing);
  showDetails(thing);
}

/** The table and the memory are filled in when they are first shown. @param {string} view */
function showView(view) {
  for (const tab of byId("views").children)
    tab.setAttribute("aria-selected", String(tab.getAttribute("data-view") === view));
  for (const [name, fill] of Object.entries({ table: showTable, memory: showMemory })) {
    byId(name).hidden = name !== view;
    if (name === view && !byId(name).hasChildNodes()) fill();
  }
}

/** Opens the groups around it, and brings it into view. @param {Thing} thing */
function reveal(thing) {
  showView("graph");
  for (let group = homeOf(thing); group >= 0; group = groups[group].parent) opened.add(group);
  selected = thing;
  redraw();
  const place = drawn.get(keyOf(thing));
  if (!place) return fit(0);
  camera.scale = Math.max(camera.scale, 0.9);
  lookAt(place, place.box);
}

/** The middle of the group's top edge stays where it is. @param {number} id */
function toggle(id) {
  if (!opened.delete(id)) opened.add(id);
  const key = keyOf({ kind: GROUP, id });
  const before = drawn.get(key);
  redraw();
  const after = drawn.get(key);
  if (!before || !after) return;
  const dx = before.x - after.x + (before.box.width - after.box.width) / 2;
  pan(dx * camera.scale, (before.y - after.y) * camera.scale);
  const top = after.y * camera.scale + camera.y;
  if (top < 0 || top > canvas.clientHeight) lookAt(after, after.box);
}

/** @param {Event} event @param {string} name The value of the nearest such data attribute around its target. */
function dataAt(event, name) {
  return (
    /** @type {Element} */ (event.target).closest(`[data-${name}]`)?.getAttribute(`data-${name}`) ??
    undefined
  );
}

/** @param {Event} event @param {string} name @returns {Thing | undefined} */
function thingAt(event, name) {
  const [kind, id] = dataAt(event, name)?.split(":").map(Number) ?? [];
  return kind === undefined ? undefined : { kind, id };
}

function followPointer() {
  /** Where each finger, or the mouse, is while it is down. @type {Map<number, PointerEvent>} */
  const down = new Map();
  let travelled = 0;
  let toggled = false;
  /** @param {number} factor @param {MouseEvent} at */
  const zoomAt = (factor, at) => {
    const { left, top } = canvas.getBoundingClientRect();
    zoom(factor, at.clientX - left, at.clientY - top);
  };
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button === 0) down.set(event.pointerId, event);
    travelled = 0;
  });
  for (const type of ["pointerup", "pointercancel"]) {
    addEventListener(type, (event) => down.delete(/** @type {PointerEvent} */ (event).pointerId));
  }
  addEventListener("pointermove", (event) => {
    const last = down.get(event.pointerId);
    showTip(last ? undefined : (thingAt(event, "thing") ?? thingAt(event, "link")), event);
    if (!last) return;
    down.set(event.pointerId, event);
    /** @param {PointerEvent} a @param {PointerEvent} b */
    const apart = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
    travelled += apart(event, last);
    const other = [...down.values()].find(({ pointerId }) => pointerId !== event.pointerId);
    if (other) zoomAt(apart(event, other) / Math.max(1, apart(last, other)), other);
    else pan(event.clientX - last.clientX, event.clientY - last.clientY);
  });
  canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    if (event.ctrlKey || event.metaKey)
      zoomAt(Math.exp(-Math.max(-30, Math.min(30, event.deltaY)) / 120), event);
    else pan(-event.deltaX, -event.deltaY);
  });
  document.addEventListener("click", (event) => {
    const onCanvas = canvas.contains(/** @type {Node} */ (event.target));
    // The second click on a toggle would hit whatever the first has put there.
    if (onCanvas && (travelled > 4 || (toggled && event.detail > 1))) return;
    const group = dataAt(event, "toggle");
    const link = thingAt(event, "link");
    const thing = thingAt(event, "thing");
    toggled = group !== undefined;
    if (group !== undefined) toggle(Number(group));
    else if (link) reveal(link);
    else if (thing?.kind === GROUP && event.detail === 2) toggle(thing.id);
    else if (onCanvas) select(thing ?? ROOT);
  });
}

for (const group of opened) {
  for (const inner of innerGroups(group)) if (groups[inner].open) opened.add(inner);
}
byId("title").textContent = shorten(groups[0].title, 60);
byId("notes").replaceChildren(...data.notes.map((note) => html("p", {}, [note])));
byId("notes").hidden = data.notes.length === 0;
colorMenu.options[BY_TIME].disabled = !data.timed;
colorMenu.value = String(data.color);
colorMenu.addEventListener("change", redraw);
byId("zoom-in").addEventListener("click", () => zoom(1.3));
byId("zoom-out").addEventListener("click", () => zoom(1 / 1.3));
byId("fit").addEventListener("click", () => fit(0));
byId("close-all").addEventListener("click", () => {
  opened.clear();
  opened.add(0);
  reveal(ROOT);
});
byId("views").addEventListener("click", (event) => showView(dataAt(event, "view") ?? "graph"));
followPointer();
offerSearch(reveal);
redraw();
fit(0.85);
