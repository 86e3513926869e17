// Accuracy against labels and against compute, drawn at the width that they are shown at.
const [LEADERS, FEW] = [3, 6];
const [HEIGHT, LEFT, TOP, BOTTOM] = [380, 44, 12, 334];

// `points` have a `cell`. The horizontal axis is logarithmic, and reaches from the first tick to the last. `floor` is a dashed line.
// The means set the vertical scale: the interval of two seeds would flatten them, so a bar may run off the plot.
function axes(width, points, ticks, title, floor, description) {
  const scores = points.map(({ cell }) => cell.value);
  const isNear = floor.value != null && (floor.isControl || floor.value >= 1.5 * Math.min(...scores) - 0.5 * Math.max(...scores) - 1);
  const values = isNear ? [floor.value, ...scores] : scores;
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const step = [1, 2, 5, 10].find((size) => most - least <= 9 * size) ?? 20;
  const low = Math.max(0, step * Math.floor(least / step - 0.2));
  const high = Math.min(100, step * Math.ceil(most / step + 0.2));
  const [first, last] = [ticks[0][0], ticks.at(-1)[0]];
  const x = (at) => LEFT + 26 + ((width - LEFT - 56) * Math.log(at / first)) / (Math.log(last / first) || 1);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * (Math.min(high, Math.max(low, value)) - low)) / (high - low);
  const levels = Array.from({ length: (high - low) / step + 1 }, (_, i) => low + i * step);
  const root = svg("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": description },
    levels.map((level) => [
      svg("path", { class: "grid", d: `M${LEFT} ${y(level)}H${width}` }),
      svg("text", { x: LEFT - 6, y: y(level), "text-anchor": "end" }, String(level))]),
    ticks.map(([at, text]) => svg("text", { x: x(at), y: BOTTOM + 14, "text-anchor": "middle" }, text)),
    svg("text", { x: (LEFT + width) / 2, y: HEIGHT - 10, "text-anchor": "middle" }, title),
    svg("text", { transform: `translate(8 ${(TOP + BOTTOM) / 2}) rotate(-90)`, "text-anchor": "middle" }, "accuracy (%)"),
    isNear && [
      svg("path", { class: "chance", d: `M${LEFT} ${y(floor.value)}H${width}` }),
      svg("text", { x: width - 4, y: y(floor.value) + 9, "text-anchor": "end" }, floor.name)]);
  return { root, x, y };
}

// Names the point nearest to the pointer. Markers overlap, so the topmost one may not be the one meant.
function readout(root, points) {
  const line = html("p", { class: "readout", role: "status" });
  const show = ({ clientX, clientY }) => {
    const pointer = new DOMPoint(clientX, clientY).matrixTransform(root.getScreenCTM().inverse());
    const distance = (point) => Math.hypot(point.x - pointer.x, point.y - pointer.y);
    const nearest = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    line.textContent = distance(nearest) < 24 ? nearest.text : "";
  };
  for (const event of ["pointermove", "pointerdown"]) root.addEventListener(event, show);
  return line;
}
const describe = (name, where, cell) => `${name}, ${where}: ${cell.text}${cell.interval ? `, 95% interval ${span(cell.interval)}` : ""}`;

// The picked rows, each with its points in these panels. The current view's rows come first, best first.
function seriesOf(view, panels) {
  const found = new Map();
  for (const panel of unique([view.panel, ...panels])) {
    for (const row of bestFirst(panel)) {
      if (!view.isPicked(row) || !row.cells.has(panel.main) || (row.group.isVariant && !view.asked.has("variants"))) continue;
      if (!found.has(row.id)) found.set(row.id, { row, look: view.looks.get(row.id), points: [] });
      if (panels.includes(panel)) found.get(row.id).points.push({ panel, cell: row.cells.get(panel.main) });
    }
  }
  const all = [...found.values()].filter((one) => one.points.length);
  for (const one of all) {
    const twin = all.find((other) => other !== one && other.row.name === one.row.name);
    const [own, theirs] = [one, twin ?? one].map(({ row }) => row.group.heading.split(", "));
    const differences = own.filter((part) => !theirs.includes(part)).join(", ");
    one.label = differences ? `${one.row.name}, ${differences}` : one.row.name;
  }
  return all;
}

// Until the reader picks in the legend, the leaders and the control stand out.
function highlighted(view, series) {
  const asked = view.asked.getAll("line");
  const chosen = series.filter((one) => asked.includes(one.label));
  if (chosen.length || asked.includes("")) return chosen;
  if (series.length <= FEW) return series;
  return unique([...series.slice(0, LEADERS), series.find((one) => one.row.isControl)]).filter(Boolean);
}

function legend(series, strong) {
  const toggle = (one) => {
    const labels = series.filter((other) => strong.includes(other) !== (other === one)).map((other) => other.label);
    change({ line: labels.length ? labels : "" });
  };
  return html("div", { class: "legend" }, series.map((one, i) =>
    html("button", { type: "button", id: `line-${i}`, "aria-pressed": String(strong.includes(one)), click: () => toggle(one) },
      swatch(one.look), one.label)));
}

// Only this view's evaluator is drawn. Faint series lie underneath, and have no bars.
function againstLabels(view, width) {
  const { table, panel } = view;
  const panels = table.panels.filter((other) => other.evaluator === panel.evaluator && other.unit === panel.unit && other.amount);
  const series = seriesOf(view, panels);
  const points = series.flatMap((one) => one.points);
  const amounts = unique(points.map((point) => point.panel.amount)).sort((a, b) => a - b);
  if (amounts.length < 2) return null;
  const ticks = amounts.map((amount) => [amount, `${+amount.toPrecision(6)}${panel.unit === "%" ? "%" : ""}`]);
  const title = `${panel.unit === "%" ? "label fraction" : "shots"} (log scale)`;
  const { root, x, y } = axes(width, points, ticks, title, { name: "chance", value: panel.chance }, "Accuracy against labels. The table gives each number.");
  const strong = highlighted(view, series);
  for (const one of [...series.filter((other) => !strong.includes(other)), ...strong]) {
    const isStrong = strong.includes(one);
    const shift = isStrong ? (strong.indexOf(one) - (strong.length - 1) / 2) * Math.min(5, 24 / strong.length) : 0; // keeps bars apart
    for (const point of one.points) {
      Object.assign(point, { x: x(point.panel.amount) + shift, y: y(point.cell.value), text: describe(one.label, point.panel.labels, point.cell) });
    }
    const style = `stroke:${one.look.color}`;
    const path = one.points.sort((a, b) => a.x - b.x).map((point) => `${point.x} ${point.y}`).join("L");
    root.append(svg("g", { class: isStrong ? "series" : "series faint", "data-series": one.label },
      svg("path", { class: "line", d: `M${path}`, style }),
      one.points.map(({ cell, ...at }) => [
        isStrong && cell.interval && svg("path", { class: "bar", d: `M${at.x} ${y(cell.interval[0])}V${y(cell.interval[1])}`, style }),
        marker(one.look, at.x, at.y)])));
  }
  const bars = root.querySelector(".bar") ? "Bars are 95% intervals, and may run beyond the plot. " : "";
  return [root, readout(root, points), legend(series, strong), html("p", { class: "quiet" }, bars, "Click a name to highlight or fade it.")];
}

// Puts each label at the nearest free spot beside its point.
function placeLabels(points, width) {
  const taken = points.map(({ x, y }) => [x - 6, y - 6, x + 6, y + 6]);
  const isFree = ([left, top, right, bottom]) => left > LEFT && right < width && top >= 0 && bottom < BOTTOM
    && taken.every((box) => right <= box[0] || left >= box[2] || bottom <= box[1] || top >= box[3]);
  const offsets = [8, 24, 48, 80, 120].flatMap((dx) => Array.from({ length: 41 }, (_, i) => [[dx, 6 * (i - 20)], [-dx, 6 * (i - 20)]]).flat());
  offsets.sort((a, b) => Math.hypot(...a) - Math.hypot(...b));
  for (const point of points) {
    const length = 6.2 * point.label.length;
    const box = ([dx, dy]) => [point.x + dx - (dx < 0 ? length : 0), point.y + dy - 6, point.x + dx + (dx < 0 ? 0 : length), point.y + dy + 6];
    point.offset = offsets.find((offset) => isFree(box(offset))) ?? offsets[0];
    taken.push(box(point.offset));
  }
}

// A row without counted compute has no place on a log axis, so the control is a line.
function againstCompute(view, width) {
  const { panel } = view;
  const scored = bestFirst(panel).filter((row) => row.cells.has(panel.main));
  const points = scored.filter((row) => view.isPicked(row) && row.cells.has("Compute") && row.tflop).map((row) => ({ row, cell: row.cells.get(panel.main) }));
  const compute = unique(points.map(({ row }) => row.tflop));
  if (compute.length < 2) return null;
  const steps = Array.from({ length: 60 }, (_, i) => [1, 2, 5][i % 3] * 10 ** (Math.floor(i / 3) - 9));
  const range = steps.slice(steps.findLastIndex((step) => step <= Math.min(...compute)), steps.findIndex((step) => step >= Math.max(...compute)) + 1);
  const ticks = range.filter((_, i) => range.length < 8 || i % 3 === 0 || i === range.length - 1)
    .map((step) => [step, step.toLocaleString("en", { maximumSignificantDigits: 1 })]);
  const control = scored.find((row) => row.isControl && row.group === panel.groups[0]);
  const floor = control ? { name: control.name, value: scoreIn(panel)(control), isControl: true } : { name: "chance", value: panel.chance };
  const { root, x, y } = axes(width, points, ticks, "TFLOP of one pretraining (log scale)", floor, "Accuracy against compute. The table gives each number.");
  for (const point of points) {
    const { row, cell } = point;
    const label = row.name.length > 22 ? `${row.name.slice(0, 21)}…` : row.name;
    Object.assign(point, { label, x: x(row.tflop), y: y(cell.value), text: describe(row.name, row.cells.get("Compute").text, cell) });
  }
  placeLabels(points, width);
  root.append(...points.map(({ row, label, offset: [dx, dy], ...at }) => svg("g", { class: row.group.isVariant ? "series variant" : "series", "data-series": row.name },
    svg("path", { class: "leader", d: `M${at.x} ${at.y}l${dx} ${dy}` }),
    marker(view.looks.get(row.id), at.x, at.y),
    svg("text", { class: "label", x: at.x + dx + Math.sign(dx), y: at.y + dy, "text-anchor": dx < 0 ? "end" : "start" }, label))));
  const hollow = points.some(({ row }) => row.group.isVariant) && html("p", { class: "quiet" }, "Hollow points are runs with another budget or tuning.");
  return [html("p", {}, panel.computeHeadline), root, readout(root, points), hollow];
}

function drawCharts(view) {
  const charts = view.table.isAblation ? [] : [["Accuracy against labels", againstLabels], ["Accuracy against compute", againstCompute]];
  const figures = charts.filter(([, make]) => make(view, 400)).map(([title, make]) => {
    const place = html("div");
    const heading = html("h2", {}, `${title}: ${view.panel.evaluatorTitle}`);
    return { make, place, figure: html("section", { class: "card chart", "aria-label": title }, heading, place) };
  });
  fill(byId("charts"), {}, figures.map(({ figure }) => figure));
  for (const { make, place } of figures) fill(place, {}, make(view, place.clientWidth));
}
