// An opened cell: its seeds, the counts behind them, its settings, and the commands that reproduce it.
let details;
function loadDetails() {
  const bytes = Uint8Array.from(atob(byId("details").textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// The columns of the table of records, for a column of scores. With several label draws, the counts are only the first's.
function countColumns(column) {
  const accuracy = (heading, position) => [heading, (run) => run.accuracies[position]?.toFixed(1)];
  const correct = (position) => [
    ["Correct", (run) => run.draws < 2 && run.counts.slice(position, position + 2).map((n) => n.toLocaleString("en")).join(" of ")],
    ["Label draws", (run) => run.draws > 1 && String(run.draws)],
  ];
  if (column.isMetric) return [];
  if (!column.isScore && column.name === "Source val.") return [accuracy("Source accuracy", 2)];
  if (!column.isScore && column.name.endsWith(", test split")) return [...correct(2), accuracy("Accuracy", 1)];
  return [...correct(0), accuracy("Accuracy", 0), accuracy("Balanced accuracy", 3)];
}

function smallTable(title, columns, items) {
  const used = columns.filter(([, text]) => items.some((item) => text(item)));
  return [html("h3", {}, title), html("div", { class: "scrolls", role: "group", "aria-label": title, tabindex: 0 }, html("table", {},
    html("thead", {}, html("tr", {}, used.map(([heading]) => html("th", { scope: "col" }, heading)))),
    html("tbody", {}, items.map((item) => html("tr", {}, used.map(([, text]) => html("td", {}, text(item) || "–")))))))];
}

// An open cell is a step in the history, so that Back closes it. Closing it in any other way takes that step back.
const dialog = document.querySelector("dialog");
dialog.addEventListener("close", () => {
  if (history.state?.isCellOpen && !dialog.open) history.back();
});
// A drag that selects text may end on the backdrop, so only a press that starts there closes the cell.
dialog.addEventListener("pointerdown", ({ clientX, clientY }) => {
  const box = dialog.getBoundingClientRect();
  dialog.pressedOutside = clientX < box.left || clientX > box.right || clientY < box.top || clientY > box.bottom;
});
dialog.addEventListener("click", ({ target }) => target === dialog && dialog.pressedOutside && dialog.close());

function groupBy(items, key) {
  return unique(items.map(key)).map((value) => items.filter((item) => key(item) === value));
}

// One command for each set of runs that share their options and their targets. Precision may differ between runs.
function commandsFor(runs) {
  const bySeed = groupBy(runs, (run) => `${run.command}\n${run.seed}`).map((own) => {
    const targets = unique(own.map((run) => run.targets));
    const hasAll = targets.length === unique(own[0].detail.runs.map((run) => run.targets)).length;
    return { seed: own[0].seed, start: `${own[0].command} ${hasAll ? own[0].detail.allTargets : targets.join(" ")}` };
  });
  return groupBy(bySeed, ({ start }) => start).map((own) => `${own[0].start} --seeds ${own.map(({ seed }) => seed).join(",")}`);
}

function reproduction(table, column, runs) {
  const blocked = runs.find((run) => run.obstacle);
  if (blocked) return html("p", {}, blocked.obstacle);
  const commands = commandsFor(runs);
  const advice = [
    "Add the --data and --plugin that were used, if any.",
    table.isAblation && " It runs the whole grid.",
    commands.length > 1 && " The score is the mean of what these commands give.",
    column.name === "Gain" && " The gain also needs the same with --method no-pretrain.",
  ];
  return [commands.map(commandBox), html("p", { class: "quiet" }, advice)];
}

async function openCell({ table, panel }, row, column) {
  details ??= await loadDetails();
  const cell = row.cells.get(column.name);
  const seeds = Object.keys(cell.bySeed);
  // In a table of means, each column has details of its own, and the mean has them all.
  const own = row.details.filter(([part]) => part === column.name);
  const parts = own.length ? own : row.details;
  const runs = parts.flatMap(([part, id]) => details[id].runs.map((run) => ({ ...run, part, detail: details[id] })))
    .filter((run) => run.seed in cell.bySeed && (!column.isOneTarget || run.column === column.name));
  const spread = cell.interval ? `95% interval ${span(cell.interval)}, from ${seeds.length} seeds.`
    : seeds.length > 1 ? "Every seed gives the same score." : "One seed gives no interval.";
  byId("cell-title").textContent = `${row.name}: ${column.heading}`;
  fill(byId("cell"), {},
    html("p", { class: "quiet" }, [table.taskTitle, panel.labels, panel.evaluatorTitle, row.group.heading].join(" · ")),
    html("p", {}, html("strong", { class: "large" }, cell.text), ` ${meaning(column)}. ${spread}`, SIGNS.has(cell.mark) && ` It is ${SIGNS.get(cell.mark)}.`),
    !column.isOneTarget && html("p", {}, "By seed: ", seeds.map((seed) => `${cell.bySeed[seed].toFixed(1)} (seed ${seed})`).join(", "), "."),
    html("h3", {}, "Reproduce it"),
    reproduction(table, column, runs),
    smallTable("Records", [
      ["Column", (run) => parts.length > 1 && run.part],
      ["Seed", (run) => String(run.seed)],
      ["Target", (run) => !column.isOneTarget && run.column],
      ...countColumns(column),
      ["Labels", (run) => run.labels.toLocaleString("en")],
      ["Own settings", (run) => run.varied],
      ["Record", (run) => run.id],
    ], runs),
    html("h3", {}, "Settings"),
    html("dl", {}, details[parts[0][1]].settings.map(([key, value]) => html("div", {}, html("dt", {}, key), html("dd", {}, value)))));
  if (!history.state?.isCellOpen) history.pushState({ isCellOpen: true }, "");
  dialog.showModal();
  dialog.scrollTop = 0;
}
