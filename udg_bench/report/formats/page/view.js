// The data, and the reader's choices. Those live in the address, so that a view can be shared.
const board = JSON.parse(document.getElementById("board").textContent);
const byId = (id) => document.getElementById(id);
const unique = (values) => [...new Set(values)];
const named = (keys, values) => Object.fromEntries(keys.map((key, i) => [key, values[i]]));
const rowsOf = (groups) => groups.flatMap((group) => group.rows);
const methods = new Map(board.methods.map((method) => [method.id, method]));
const SIGNS = new Map(Object.entries(board.signs));
const CELL = ["text", "value", "mark", "bySeed", "interval"];
for (const panel of board.tables.flatMap((table) => table.panels)) {
  for (const group of [panel.groups, panel.published, panel.frozen ?? []].flat()) {
    for (const row of group.rows) {
      row.cells = new Map(row.cells.map(([column, ...values]) => [column, named(CELL, values)]));
      row.group = group;
      row.id = `${row.name}\n${group.heading}`; // the same in every panel
    }
  }
}

// Text enters the page only through here, and always as text.
function fill(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (name === "style") element.style.cssText = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}
const html = (tag, ...rest) => fill(document.createElement(tag), ...rest);
const svg = (tag, ...rest) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

// An open choice falls on the first panel that ranks methods. An evaluator and labels that were never run together
// give an empty panel, so that neither menu changes the other.
function chosenPanel(table, asked) {
  const ofEvaluator = table.panels.filter((panel) => panel.evaluator === asked.get("evaluator"));
  const ofLabels = table.panels.filter((panel) => panel.choice === asked.get("labels"));
  const fitting = table.panels.filter((panel) => [ofEvaluator, ofLabels].every((own) => !own.length || own.includes(panel)));
  if (fitting.length) return fitting.find((panel) => panel.isRanked) ?? fitting[0];
  const [{ evaluator, evaluatorTitle }, { choice }] = [ofEvaluator[0], ofLabels[0]];
  return { evaluator, evaluatorTitle, choice, labels: choice, isAbsent: true, groups: [], columns: [], published: [], frozen: null };
}

// A choice that the current dataset lacks stays in the address, and applies again when the reader comes back.
function currentView() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const among = (items, key, name) => {
    const matching = (value) => items.filter((item) => item[key] === value);
    return matching(asked.get(name)).length ? matching(asked.get(name)) : matching(items[0][key]);
  };
  const presets = among(board.tables, "task", "data");
  const [table] = among(presets, "preset", "preset");
  const panel = chosenPanel(table, asked);
  // `method` lists the only methods to show, and `hide` those to leave out of all.
  const isPicked = ({ method }) => table.isAblation
    || (asked.has("method") ? asked.getAll("method").includes(method) : !asked.getAll("hide").includes(method));
  const sort = asked.get("sort");
  return {
    asked, presets, table, panel, isPicked,
    isFiltered: !table.isAblation && (asked.has("method") || asked.has("hide")),
    groups: panel.groups.filter((group) => !group.isVariant || asked.has("variants")),
    published: asked.has("published") || !panel.groups.length ? panel.published : [],
    frozen: panel.frozen ? [panel.frozen] : [],
    looks: assignLooks(table, panel),
    sort: sort === NAME || panel.columns.some((column) => column.name === sort) ? sort : null,
    ascending: asked.has("ascending"),
  };
}

// Returns the address with some changes. A list becomes a repeated key, and null removes a key.
function address(changes) {
  const { asked } = currentView();
  for (const [key, value] of Object.entries(changes)) {
    asked.delete(key);
    for (const one of [value ?? []].flat()) asked.append(key, one);
  }
  return new URL(`#${asked}`, location.href).href;
}

function change(changes) {
  history.pushState(null, "", address(changes));
  draw();
}

// Colors go by score in the current view, so that the leaders always differ. After the last color the shape changes.
const COLORS = 9;
const SHAPES = [
  "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0", "M-4-4h8v8h-8z", "M0-5.5 5 4h-10z", "M0-5.5 5.5 0 0 5.5-5.5 0z", "M0 5.5 5-4h-10z",
];
const scoreIn = (panel) => (row) => row.cells.get(panel.main)?.value ?? -Infinity;
const bestFirst = (panel) => rowsOf(panel.groups).sort((a, b) => a.group.isVariant - b.group.isVariant || scoreIn(panel)(b) - scoreIn(panel)(a) || 0);

// A variant shares the look of the main row of its name.
function assignLooks(table, panel) {
  const looks = new Map();
  let count = 0;
  const rows = [panel, ...table.panels].flatMap(bestFirst);
  for (const row of rows) {
    if (looks.has(row.id)) continue;
    const main = row.group.isVariant && rows.find((other) => other.name === row.name && looks.has(other.id));
    if (main) looks.set(row.id, looks.get(main.id));
    else if (row.isControl && row.group.rows.some((other) => !other.isControl)) looks.set(row.id, { color: "var(--control)", shape: SHAPES[3] });
    else looks.set(row.id, { color: `var(--c${count % COLORS})`, shape: SHAPES[Math.floor(count++ / COLORS) % SHAPES.length] });
  }
  return looks;
}
const marker = ({ color, shape }, x = 0, y = 0) =>
  svg("path", { class: "marker", d: shape, transform: `translate(${x} ${y})`, style: `fill:${color};stroke:${color}` });
const swatch = (look) => svg("svg", { class: "swatch", viewBox: "-6 -6 12 12", "aria-hidden": "true" }, marker(look));

const span = ([low, high]) => `[${low.toFixed(1)}, ${high.toFixed(1)}]`;

const MEANINGS = new Map([
  ["Avg.", "Mean accuracy over the targets"],
  ["Overall", "Accuracy over all target images"],
  ["Avg., test split", "Mean accuracy over the targets' test splits"],
  ["Overall, test split", "Accuracy over all images of the targets' test splits"],
  ["Source val.", "Accuracy on the sources' validation images"],
  ["Gain", "Points over no pretraining from the same initial weights"],
  ["Mean", "Mean of the columns"],
  ["Mean rank", "Mean rank over the datasets"],
  ["Params", "Parameters of the encoder"],
  ["n", "Number of seeds"],
  ["Rank", "Rank within the group"],
  ["Compute", "Compute of one pretraining"],
]);
function meaning(column) {
  if (column.isMetric) return "The evaluator's own metric, averaged over the targets";
  if (column.isScore) return column.isOneTarget ? "Accuracy on the target" : MEANINGS.get("Avg.");
  return MEANINGS.get(column.name);
}

async function copy(text, button, source) {
  const label = (button.dataset.label ??= button.textContent);
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  } catch {
    if (source) getSelection().selectAllChildren(source);
    button.textContent = source ? "Selected: copy it" : "Copy the address";
  }
  byId("status").textContent = button.textContent;
  setTimeout(() => (button.textContent = label), 2000);
}

function commandBox(command) {
  const code = html("code", {}, command.split(/ (?=--)/).map((words, i) => [i > 0 && " ", html("span", {}, words)]));
  return html("div", { class: "command" }, code, html("button", { type: "button", click: (e) => copy(command, e.target, code) }, "Copy"));
}
