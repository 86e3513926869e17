// The headline, the controls and the notes.
function offer(id, options, chosen) {
  const option = ([value, text]) => html("option", { value, selected: value === chosen }, text);
  const distinct = [...new Map(options.map((one) => [one[0], one])).values()];
  const kinds = unique(distinct.map(([, , kind]) => kind));
  fill(byId(id), {}, kinds.length < 2 ? distinct.map(option)
    : kinds.map((label) => html("optgroup", { label }, distinct.filter(([, , kind]) => kind === label).map(option))));
}

function drawControls(view) {
  const { table, panel } = view;
  offer("data", board.tables.map((other) => [other.task, other.taskTitle, other.kind]), table.task);
  offer("preset", view.presets.map((other) => [other.preset, other.preset || "as published"]), table.preset);
  offer("evaluator", table.panels.map((other) => [other.evaluator, other.evaluatorTitle]), panel.evaluator);
  const byAmount = [...table.panels].sort((a, b) => a.unit.localeCompare(b.unit) || a.amount - b.amount);
  offer("labels", byAmount.map((other) => [other.choice, other.choice]), panel.choice);
  byId("published-switch").hidden = !panel.published.length || !panel.groups.length;
  byId("variants-switch").hidden = !panel.groups.some((group) => group.isVariant);
  for (const id of ["published", "variants"]) byId(id).checked = view.asked.has(id);
  drawPicker(view);
}

// The reader picks methods, not rows, so that a choice means the same under every preset.
function drawPicker(view) {
  const titleOf = (method) => methods.get(method).title;
  const rows = rowsOf([...view.table.panels.flatMap((panel) => panel.groups), ...view.published, ...view.frozen]);
  const offered = unique(rows.map((row) => row.method)).sort((a, b) => titleOf(a).localeCompare(titleOf(b)));
  const picked = offered.filter((method) => view.isPicked({ method }));
  const toggle = (method) => {
    const key = view.asked.has("method") ? "method" : "hide";
    const listed = new Set(view.asked.getAll(key).filter(Boolean));
    if (!listed.delete(method)) listed.add(method);
    change({ [key]: key === "method" && !listed.size ? "" : [...listed] });
  };
  byId("pick").hidden = view.table.isAblation || (offered.length < 2 && !view.isFiltered);
  byId("picker").hidden = byId("pick").hidden || byId("pick").ariaExpanded !== "true";
  byId("pick").textContent = `Methods: ${picked.length < offered.length ? `${picked.length} of` : "all"} ${offered.length}`;
  const wanted = byId("search").value.trim().toLowerCase();
  const found = offered.filter((method) => `${titleOf(method)}\n${method}`.toLowerCase().includes(wanted));
  fill(byId("methods"), {}, found.map((method) => html("label", { class: "chip" },
    html("input", { type: "checkbox", id: `pick-${offered.indexOf(method)}`, checked: picked.includes(method), change: () => toggle(method) }),
    titleOf(method))));
}

function answer({ table, panel }) {
  if (panel.isAbsent) return ["There is no such table.", `No run under preset ${table.preset} has this evaluator with these labels.`];
  return panel.headline.length ? panel.headline : ["Nothing has been measured here. These are published numbers, as printed."];
}

function drawWords(view) {
  const { table, panel } = view;
  const [lead, ...rest] = answer(view);
  const where = [table.taskTitle, table.preset && `preset ${table.preset}`, panel.labels, panel.evaluatorTitle, view.isFiltered && "among all methods"];
  fill(byId("answer"), {},
    html("p", { class: "where" }, where.filter(Boolean).join(" · ")), html("p", { class: "lead" }, lead),
    html("p", {}, rest.join(" ")), html("p", { id: "for-compute" }, panel.computeHeadline));
  const others = view.presets.filter((other) => other !== table).map((other) => other.preset).filter(Boolean);
  const presets = others.length ? ` A preset fixes the model and the budget; there are also results for ${others.join(" and ")}.` : "";
  byId("about").textContent = table.about + presets;
  const notes = unique([...(panel.notes ?? table.notes), ...[...view.frozen, ...view.published].flatMap((group) => group.notes)]);
  fill(byId("notes"), {}, html("ul", {}, notes.map((note) => html("li", {}, note))),
    table.commands.length > 0 && html("details", {},
      html("summary", {}, `Commands for the missing scores (${table.commands.length})`),
      html("p", {}, board.missingNote), table.commands.map(commandBox)));
}

let drawnAddress;
function draw() {
  const view = currentView();
  const focused = document.activeElement?.id;
  for (const part of [drawWords, drawControls, drawTable, drawCharts]) part(view);
  if (focused) byId(focused)?.focus({ preventScroll: true });
  drawnAddress = location.href;
}

const onChange = (id, react) => byId(id).addEventListener("change", ({ target }) => react(target));
onChange("data", ({ value }) => change({ data: value }));
onChange("preset", ({ value }) => change({ preset: value }));
onChange("labels", ({ value }) => change({ labels: value, evaluator: currentView().panel.evaluator }));
onChange("evaluator", ({ value }) => change({ evaluator: value }));
onChange("variants", ({ checked }) => change({ variants: checked ? "" : null }));
onChange("published", ({ checked }) => {
  change({ published: checked ? "" : null });
  document.querySelector(".published")?.scrollIntoView({ block: "nearest" });
  document.querySelector(".published .printed")?.scrollIntoView({ block: "nearest", inline: "nearest" }); // on a phone, sideways
});
byId("pick").addEventListener("click", ({ target }) => {
  target.ariaExpanded = String(target.ariaExpanded !== "true");
  draw();
});
byId("all").addEventListener("click", () => change({ method: null, hide: null }));
byId("none").addEventListener("click", () => change({ method: "", hide: null }));
byId("search").addEventListener("input", () => drawPicker(currentView()));
// The link spells out the defaults, so that it survives new results. Copying it adds no step to the history.
byId("share").addEventListener("click", ({ target }) => {
  const { table, panel } = currentView();
  copy(address({ data: table.task, preset: table.preset, evaluator: panel.evaluator, labels: panel.choice }), target);
});
byId("controls").addEventListener("submit", (event) => event.preventDefault());
byId("scroller").addEventListener("scroll", markOverflow);
addEventListener("scroll", keepHeadings, { passive: true });
addEventListener("popstate", () => {
  dialog.close();
  if (location.href !== drawnAddress) draw();
});
addEventListener("resize", () => {
  drawCharts(currentView());
  fitTable();
});
draw();
