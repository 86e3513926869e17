// The table. Each group is sorted by itself, so that rows that are not comparable never mix.
const NAME = "name";

// The column and the direction that the arrow shows. There is no column while a layout's order holds.
function order({ table, panel, sort, ascending }) {
  if (sort !== null) return { column: sort, ascending };
  return { column: table.keepsOrder ? null : panel.main, ascending: false };
}

function sorted(rows, view) {
  const { column, ascending } = order(view);
  const keyOf = (row) => (column === NAME ? row.name : row.cells.get(column)?.value ?? row.cells.get(column)?.text);
  return [...rows].sort((a, b) => {
    const [x, y] = [keyOf(a), keyOf(b)];
    if (x === undefined || y === undefined) return (x === undefined) - (y === undefined); // missing cells stay last
    return (ascending ? 1 : -1) * (typeof x === "string" ? x.localeCompare(y, "en", { numeric: true }) : x - y);
  });
}

function headingCell(view, name, text, title) {
  const now = order(view);
  const ascending = now.column === name ? !now.ascending : [NAME, "Rank", "Mean rank", "Compute"].includes(name);
  const click = () => change({ sort: name, ascending: ascending ? "" : null });
  const direction = now.column === name && (now.ascending ? "ascending" : "descending");
  return html("th", { scope: "col", "aria-sort": direction }, html("button", { type: "button", id: `sort-${name}`, title, click }, text || "Setting"));
}

// `room` is what a column's cells leave after the mean, so that means line up whatever follows them.
function numberCell(view, row, column, room) {
  const cell = row.cells.get(column.name);
  if (!cell) return html("td", { class: "quiet" }, "–", room());
  if (!cell.bySeed) return html("td", { class: "printed" }, cell.text, room());
  const [mean, ...rest] = cell.text.split(" ");
  const parts = [html("span", { class: cell.mark === "best" && "bold" }, mean), room(rest.join(" "), cell.mark)];
  const title = `${row.name}, ${column.heading}: seeds, settings and command`;
  return html("td", {}, html("button", { type: "button", title, click: () => openCell(view, row, column) }, parts));
}

function roomIn(column, rows) {
  const cells = rows.map((row) => row.cells.get(column.name)).filter(Boolean);
  const characters = Math.max(0, ...cells.map((cell) => (cell.bySeed ? cell.text.replace(/^\S+/, "").length : 0)));
  const hasSign = cells.some((cell) => SIGNS.has(cell.mark));
  return (spread, mark) => [
    hasSign && html("span", { class: "sign", title: SIGNS.get(mark) }, SIGNS.has(mark) && mark),
    characters > 0 && html("small", { class: "spread", style: `--characters:${characters}` }, spread && ` ${spread}`),
  ];
}

// A row's mean and interval, on a scale that the panel's own rows share. Other rows have none.
function strips({ panel: { main, chance }, looks }, rows) {
  const cells = rows.map((row) => row.cells.get(main)).filter(Boolean);
  const values = [chance ?? [], cells.map((cell) => cell.interval ?? cell.value)].flat(2);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const x = (value) => 8 + (154 * (value - low)) / (high - low || 1);
  return (row) => {
    if (row && !rows.includes(row)) return html("td", { class: "strip" });
    const cell = row?.cells.get(main);
    const label = cell && (cell.interval ? `95% interval ${span(cell.interval)}` : "no interval");
    const drawing = svg("svg", { viewBox: "0 0 170 36", ...(cell ? { role: "img", "aria-label": label } : { "aria-hidden": "true" }) },
      cell && svg("title", {}, label),
      chance != null && svg("path", { class: "chance", d: `M${x(chance)} 0v36` }),
      cell?.interval && svg("path", { class: "range", d: `M${x(cell.interval[0])} 18H${x(cell.interval[1])}`, style: `stroke:${looks.get(row.id).color}` }),
      cell && marker(looks.get(row.id), x(cell.value), 18));
    return html("td", { class: "strip" }, drawing);
  };
}

function nameCell(row, { isRanked, look, isYours }) {
  const [, name, variant] = row.name.match(/^(.*?)( \[.*)?$/);
  const { url, citation } = methods.get(row.method) ?? {};
  return html("th", { scope: "row" }, html("div", { class: "name" },
    isRanked && html("span", { class: "rank" }, row.rank),
    look && swatch(look),
    html("span", {}, url ? html("a", { href: url, title: citation, target: "_blank", rel: "noreferrer" }, name) : name,
      isYours && html("span", { class: "tag" }, "yours"),
      [variant, row.setup].map((text) => text && html("small", { class: "setup" }, text)))));
}

// In place of a table that does not exist: those that keep one of the two choices.
function neighbors({ table, panel }) {
  const near = table.panels.filter((other) => other.evaluator === panel.evaluator || other.choice === panel.choice);
  const button = (other) =>
    html("button", { type: "button", click: () => change({ evaluator: other.evaluator, labels: other.choice }) }, `${other.labels}, ${other.evaluatorTitle}`);
  return [html("p", {}, "This was not run. The nearest tables are:"), html("div", { class: "switches" }, near.map(button))];
}

function drawTable(view) {
  const { table, panel } = view;
  const picked = (groups) => groups.map((group) => ({ ...group, rows: group.rows.filter(view.isPicked) })).filter((group) => group.rows.length);
  const [measured, papers, frozen] = [view.groups, view.published, view.frozen].map(picked);
  const own = rowsOf(measured);
  const rows = [...own, ...rowsOf([...papers, ...frozen])];
  const columns = panel.columns.filter((c) => c.isScore || rows.some((row) => row.cells.has(c.name)));
  const rooms = new Map(columns.map((column) => [column, roomIn(column, rows)]));
  const hasStrip = !table.isAblation && own.length > 0 && columns[0]?.name === panel.main;
  const strip = strips(view, own);
  const withStrip = (cells, extra) => (hasStrip ? [cells[0], extra(), cells.slice(1)] : cells);
  const isMixed = unique(table.panels.flatMap((other) => rowsOf(other.groups)).filter((row) => row.details.length).map((row) => row.isReference)).length > 1;
  const isRanked = own.some((row) => row.rank);
  const isHeaded = view.groups.length > 1 || rows.length > own.length;

  const line = (row) => html("tr", { class: "row" },
    nameCell(row, own.includes(row) ? { isRanked, look: !table.isAblation && view.looks.get(row.id), isYours: isMixed && row.details.length > 0 && !row.isReference } : {}),
    withStrip(columns.map((c) => numberCell(view, row, c, rooms.get(c))), () => strip(row)));
  const body = (kind) => (group) => html("tbody", { class: kind },
    (isHeaded || kind !== "measured") && html("tr", { class: "heading" },
      html("th", { scope: "rowgroup", colspan: columns.length + 1 + hasStrip }, html("span", {}, group.heading))),
    sorted(group.rows, view).map(line));
  const chance = own.length > 0 && columns.some((c) => c.chance != null) && html("tbody", { class: "floor" }, html("tr", {},
    html("th", { scope: "row", title: "Always predicting a target's majority class" }, html("div", { class: "name" }, isRanked && html("span", { class: "rank" }), html("span", { class: "swatch" }), "chance")),
    withStrip(columns.map((c) => html("td", {}, c.chance?.toFixed(1), rooms.get(c)())), () => strip(null))));
  const head = html("thead", {}, html("tr", {}, headingCell(view, NAME, table.rowHeading, "The row's name"),
    withStrip(columns.map((c) => headingCell(view, c.name, c.heading, meaning(c))), () => html("th", { scope: "col", class: "strip" }, "95% interval"))));

  byId("table-title").textContent = table.caption || `Accuracy (%): ${panel.labels}, ${panel.evaluatorTitle}`;
  byId("setup").textContent = isHeaded ? "" : panel.groups[0]?.heading ?? "";
  fill(byId("gaps"), {},
    panel.isAbsent && neighbors(view),
    panel.groups.length > 0 && !rows.length && html("p", {}, "None of the picked methods is in this table."),
    view.published.length > 0 && !papers.length && html("p", {}, "None of the picked methods has a published number here."));
  fill(byId("scroller"), {}, html("table", {}, head, measured.map(body("measured")), chance, papers.map(body("published")), frozen.map(body("frozen"))));
  byId("scroller").hidden = !rows.length;
  drawKey(view, own);
  fitTable();
}

function drawKey(view, rows) {
  const has = (mark) => rows.some((row) => [...row.cells.values()].some((cell) => cell.mark === mark));
  const signs = [...SIGNS].filter(([sign]) => has(sign));
  fill(byId("key"), {}, rows.length > 0 && [
    has("best") && [html("b", {}, "Bold"), ": the highest mean of its group. "],
    signs.map(([sign, text]) => [html("b", {}, sign), `: ${text}. `]),
    view.isFiltered && "Ranks and marks are among all methods. ",
    "± is the standard deviation over seeds, and [ ] a 95% interval. Click a number for its seeds, settings and command.",
  ]);
}

// The drawn intervals give way to the numbers.
function fitTable() {
  const scroller = byId("scroller");
  scroller.classList.remove("tight");
  scroller.classList.toggle("tight", scroller.scrollWidth > scroller.clientWidth);
  markOverflow();
  keepHeadings();
}

function markOverflow() {
  const { scrollLeft, scrollWidth, clientWidth, classList } = byId("scroller");
  classList.toggle("more", scrollLeft + clientWidth < scrollWidth - 1);
  classList.toggle("scrolled", scrollLeft > 0);
}

// Inside a box that scrolls sideways, `position: sticky` cannot follow the page, so the headings are moved by hand.
function keepHeadings() {
  const head = document.querySelector("#scroller thead");
  const { top, height } = head.parentElement.getBoundingClientRect();
  head.style.transform = `translateY(${Math.max(0, Math.min(-top, height - 2 * head.offsetHeight))}px)`;
}
