// Elements, and the outlines that the canvas and the legend share. Text only ever becomes text nodes.

/** @typedef {Record<string, string | number>} Attributes */

/** @template {Element} T @param {T} element @param {Attributes} attributes @param {(Node | string)[]} children */
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  for (const child of children) element.append(child);
  return element;
}

/** @param {string} tag @param {Attributes} attributes @param {(Node | string)[]} children */
function html(tag, attributes = {}, children = []) {
  return filled(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {Attributes} attributes @param {(Node | string)[]} children */
function svg(tag, attributes = {}, children = []) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Square, with an outline that tells its role. @param {string} role @param {boolean} view @param {number} w @param {number} h */
function tensorShape(role, view, w, h) {
  /** @type {Record<string, string>} */
  const outlines = {
    parameter: `M0 0H${w - 6}L${w} 6V${h}H0zM${w - 6} 0V6H${w}`,
    buffer: `M0 1Q${w / 2} -5 ${w} 1V${h - 1}Q${w / 2} ${h + 5} 0 ${h - 1}zM${w} 1Q${w / 2} 5 0 1`,
    constant: `M0 0H${w - 16}l2 -3H${w - 2}l2 3V${h}H0z`,
    output: `M-2 -2H${w + 2}V${h + 2}H-2zM1 1H${w - 1}V${h - 1}H1z`,
  };
  return svg("path", {
    class: `shape tensor ${role} ${view ? "view" : ""}`,
    d: outlines[role] ?? `M0 0H${w}V${h}H0z`,
  });
}

/** Rounded and filled. @param {string} fill @param {string} stroke @param {string} marks @param {number} width @param {number} height */
function opShape(fill, stroke, marks, width, height) {
  return svg("rect", {
    class: `shape ${marks}`,
    width,
    height,
    rx: Math.min(8, height / 3),
    fill,
    stroke,
  });
}
