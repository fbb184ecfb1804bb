// Finds things by name, and suggests as the user types.

const MAX_SUGGESTIONS = 12;

/** @type {{thing: Thing, title: string, all: string}[] | undefined} */
let searchable;

function everythingNamed() {
  const things = [
    ...groups.map((_, id) => ({ kind: GROUP, id })),
    ...tensors.flatMap(({ title, home }, id) =>
      texts[title] && home >= 0 ? { kind: TENSOR, id } : [],
    ),
    ...ops.map((_, id) => ({ kind: OP, id })),
  ];
  return things.map((thing) => {
    const title = titleOf(thing).toLowerCase();
    const full = thing.kind === OP ? texts[ops[thing.id].name] : "";
    return { thing, title, all: `${title} ${subtitleOf(thing)} ${full}`.toLowerCase() };
  });
}

/** @param {string} letters @param {string} text */
function isSpreadOver(letters, text) {
  let at = -1;
  return [...letters].every((letter) => {
    at = text.indexOf(letter, at + 1);
    return at >= 0;
  });
}

/** Those that have every word, the closest first; failing that, those that have its letters in order. @param {string} query */
function matchesOf(query) {
  searchable ??= everythingNamed();
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (words.length === 0) return [];
  let found = searchable.filter(({ all }) => words.every((word) => all.includes(word)));
  if (found.length === 0)
    found = searchable.filter(({ title }) => isSpreadOver(words.join(""), title));
  /** @param {string} title */
  const distance = (title) =>
    [words.includes(title), title.endsWith(words[0]), title.includes(words[0]), true].indexOf(true);
  return found.sort((a, b) => distance(a.title) - distance(b.title)).map(({ thing }) => thing);
}

/** @param {(thing: Thing) => void} choose */
function offerSearch(choose) {
  const input = /** @type {HTMLInputElement} */ (byId("search"));
  const list = byId("suggestions");
  /** @type {Thing[]} */
  let matches = [];
  let current = 0;

  const show = () => {
    const first = Math.max(0, current - MAX_SUGGESTIONS + 1);
    const options = matches.slice(first, first + MAX_SUGGESTIONS).map((thing, i) => {
      const marks = { role: "option", "aria-selected": String(first + i === current) };
      const option = html("div", marks, [
        `${titleOf(thing)} `,
        html("small", {}, [subtitleOf(thing)]),
      ]);
      // A click would come after the input's blur has hidden the list.
      option.addEventListener("mousedown", () => choose(thing));
      return option;
    });
    const count = matches.length === 0 ? "Nothing has that name" : `${matches.length} found`;
    list.replaceChildren(...options, html("div", {}, [html("small", {}, [count])]));
    list.hidden = input.value.trim() === "" || document.activeElement !== input;
    input.setAttribute("aria-expanded", String(!list.hidden));
  };
  input.addEventListener("input", () => {
    matches = matchesOf(input.value);
    current = 0;
    show();
  });
  input.addEventListener("focus", show);
  input.addEventListener("blur", show);
  input.addEventListener("keydown", (event) => {
    if (event.key === "ArrowDown" || event.key === "ArrowUp") {
      event.preventDefault();
      current = Math.max(
        0,
        Math.min(matches.length - 1, current + (event.key === "ArrowDown" ? 1 : -1)),
      );
      show();
    }
    if (event.key === "Enter" && matches.length > 0) choose(matches[current]);
    if (event.key === "Enter" || event.key === "Escape") input.blur();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === input) return;
    event.preventDefault();
    input.select();
  });
}
