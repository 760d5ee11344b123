"use strict";
// Every link goes through ATen nodes: a click picks some, and lights whatever they belong to.
// Text enters the page only as `textContent`.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const PLOT = { left: 62, right: 508, top: 10, bottom: 186 };
let graph, lineRows, nodeRows, stepMarks;

function add(parent, tag, className = "", text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  element.textContent = text;
  return element;
}

function draw(parent, tag, attributes, text = "") {
  const element = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

function amount(number, unit) {
  const power = Math.max(0, Math.min(5, Math.floor(Math.log10(number || 1) / 3)));
  return `${+(number / 1000 ** power).toPrecision(3)} ${["", ..."kMGTP"][power]}${unit}`;
}

function measured(step) {
  if (step.seconds === null) return "";
  const isMoving = step.bandwidth_share >= step.flops_share;
  const share = Math.round(100 * Math.max(step.bandwidth_share, step.flops_share));
  return `${(step.seconds * 1e6).toFixed(1).padStart(8)} us ${`${share}`.padStart(3)}% ${isMoving ? "B/s   " : "FLOP/s"} `;
}

const classOf = (step) => step.kind.split(" ")[0];
const label = (step) => `${amount(step.bytes, "B").padStart(8)} ${measured(step)} ${step.name}`;

function linked(row, pick) {
  row.classList.add("linked");
  row.onclick = () => pick(row.parentNode);
  return row;
}

function pick(nodes, steps, clicked) {
  steps ??= [...new Set(nodes.flatMap((n) => graph.nodes[n].steps))];
  for (const element of document.querySelectorAll(".lit")) element.classList.remove("lit");
  const lines = nodes.flatMap((n) => graph.nodes[n].lines.map((line) => lineRows.get(line)));
  const marks = steps.flatMap((k) => stepMarks[k]);
  for (const element of [...lines, ...nodes.map((n) => nodeRows[n]), ...marks]) element.classList.add("lit");
  for (const pane of ["source", "nodes", "steps"].map(byId)) {
    const first = pane.querySelector(".lit");
    if (first && pane !== clicked) pane.scrollTop = first.offsetTop - pane.offsetTop - pane.clientHeight / 3;
  }
  showCode(graph.steps[steps[0]]);
}

function showCode(step) {
  byId("heading").textContent = step ? `${step.name}: ${step.schedule ?? step.kind}` : "Generated code";
  byId("code").textContent = !step
    ? "No step computes this. It is a view, arithmetic on sizes, unused, or computed once under freeze."
    : graph.sources[step.source] ?? (step.reason ? `It runs in ATen, because ${step.reason}.` : "It runs in the vendor's library.");
}

function mark(element, k) {
  stepMarks[k].push(element);
  return linked(element, (pane) => pick(graph.steps[k].nodes, [k], pane));
}

function showSource() {
  lineRows = new Map();
  for (const [file, lines] of Object.entries(data.files)) {
    add(byId("source"), "div", "row title", file.split("/").pop()).title = file;
    lines.forEach(([number, text], k) => {
      if (k && lines[k - 1][0] < number - 1) add(byId("source"), "div", "row faint", "    …");
      const nodes = graph.lines[`${file}:${number}`];
      const row = add(byId("source"), "div", nodes ? "row" : "row faint", `${`${number}`.padStart(5)}  ${text}`);
      if (nodes) lineRows.set(`${file}:${number}`, linked(row, (pane) => pick(nodes, null, pane)));
    });
  }
}

function showNodes() {
  nodeRows = graph.nodes.map((node, n) => {
    const row = add(byId("nodes"), "div", node.steps.length ? "row" : "row faint", node.text);
    if (node.modules.length) add(row, "span", "faint", `  # ${node.modules.join(", ")}`);
    return linked(row, (pane) => pick([n], null, pane));
  });
}

function arrangeSteps() {
  const wanted = byId("filter").value.toLowerCase(), order = byId("order").value;
  const words = (step) => [step.name, step.kind, ...step.nodes.map((n) => graph.nodes[n]).flatMap((x) => [x.op, ...x.modules, ...x.lines])];
  const shown = [...graph.steps.keys()].filter((k) => words(graph.steps[k]).some((word) => word.toLowerCase().includes(wanted)));
  if (order) shown.sort((a, b) => graph.steps[b][order] - graph.steps[a][order]);
  byId("steps").replaceChildren(...shown.map((k) => stepMarks[k][0]));
}

// Without times, each step is drawn where the roof would allow it to be.
function showRoofline() {
  const svg = byId("roofline"), isTimed = graph.steps.some((step) => step.seconds !== null);
  const points = graph.steps.flatMap((step, k) => {
    if (!step.flops || !step.bytes || (isTimed && step.seconds === null)) return [];
    const x = step.flops / step.bytes, [bandwidth, flops] = step.peaks;
    return [{ k, step, x, y: isTimed ? step.flops / step.seconds : Math.min(x * bandwidth, flops) }];
  });
  byId("roofline-heading").textContent = isTimed ? "Roofline" : "Roofline: upper bounds; profile=True measures";
  if (!points.length) return draw(svg, "text", { x: 20, y: 30 }, "No step does floating-point arithmetic.");
  const roofs = [...new Map(points.map(({ step }) => [`${step.peaks}`, step.peaks])).values()];
  const decades = (all) => [Math.floor(Math.log10(Math.min(...all)) - 0.05), Math.ceil(Math.log10(Math.max(...all)) + 0.05)];
  const [x0, x1] = decades([...points.map((p) => p.x), ...roofs.map(([b, f]) => f / b)]);
  const [y0, y1] = decades([...points.map((p) => p.y), ...roofs.flatMap(([b, f]) => [f, b * 10 ** x0])]);
  const X = (x) => PLOT.left + ((Math.log10(x) - x0) / (x1 - x0)) * (PLOT.right - PLOT.left);
  const Y = (y) => PLOT.bottom - ((Math.log10(y) - y0) / (y1 - y0)) * (PLOT.bottom - PLOT.top);
  for (let x = x0; x <= x1; x++) draw(svg, "text", { x: X(10 ** x), y: 200, "text-anchor": "middle" }, +`1e${x}`);
  for (let y = y0; y <= y1; y++) gridLine(svg, Y(10 ** y), amount(10 ** y, ""));
  caption(svg, "FLOP/s against FLOP per byte");
  for (const [b, f] of roofs)
    draw(svg, "polyline", { class: "roof", points: [X(10 ** x0), Y(b * 10 ** x0), X(f / b), Y(f), PLOT.right, Y(f)] });
  for (const { k, step, x, y } of points)
    draw(mark(draw(svg, "circle", { cx: X(x), cy: Y(y), r: 4, class: classOf(step) }), k), "title", {}, label(step));
}

function showMemory() {
  const svg = byId("memory"), peak = graph.memory.reduce((most, [bytes]) => Math.max(most, bytes), 1);
  const width = (PLOT.right - PLOT.left) / graph.memory.length, tall = PLOT.bottom - PLOT.top;
  for (const share of [0, 0.5, 1]) gridLine(svg, PLOT.bottom - share * tall, amount(share * peak, "B"));
  caption(svg, "Allocated during each step, with the inputs");
  graph.memory.forEach(([bytes, k], at) => {
    const height = (bytes / peak) * tall;
    const bar = draw(svg, "rect", { x: PLOT.left + at * width, y: PLOT.bottom - height, width: width > 4 ? width - 1 : width, height });
    draw(k === null ? bar : mark(bar, k), "title", {}, `${amount(bytes, "B")} ${graph.steps[k]?.name ?? ""}`);
  });
}

function gridLine(svg, y, text) {
  draw(svg, "line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y, y2: y });
  draw(svg, "text", { x: PLOT.left - 6, y: y + 4, "text-anchor": "end" }, text);
}

function caption(svg, text) {
  draw(svg, "text", { x: (PLOT.left + PLOT.right) / 2, y: 215, "text-anchor": "middle" }, text);
}

function showGraph() {
  graph = data.graphs[byId("graph").value];
  for (const id of ["source", "nodes", "steps", "roofline", "memory"]) byId(id).replaceChildren();
  stepMarks = graph.steps.map(() => []);
  graph.steps.forEach((step, k) => mark(add(byId("steps"), "div", `row ${classOf(step)}`, label(step)), k));
  for (const show of [showSource, showNodes, arrangeSteps, showRoofline, showMemory]) show();
  const count = (kind) => `${kind}s: ${graph.steps.filter((step) => step.kind === kind).length}`;
  byId("summary").textContent = ["kernel", "library call", "fallback"].map(count).join(" · ");
  const first = graph.steps.findIndex((step) => step.source);
  if (first < 0) showCode(graph.steps[0]);
  else pick(graph.steps[first].nodes, [first], null);
}

for (const [title, items] of Object.entries(data.remarks)) {
  add(byId("remarks"), "div", "title", title);
  const counts = new Map();
  for (const item of items) counts.set(item, (counts.get(item) ?? 0) + 1);
  for (const [item, n] of counts) add(byId("remarks"), "div", "", `${n > 1 ? `${n} x ` : ""}${item.replaceAll("\n", "\n    ")}`);
}
data.graphs.forEach((each, k) => (add(byId("graph"), "option", "", `graph ${k + 1}: ${each.phase}`).value = k));
if (data.graphs.length) {
  byId("graph").onchange = showGraph;
  byId("filter").oninput = byId("order").onchange = arrangeSteps;
  showGraph();
} else {
  byId("summary").textContent = "Nothing was compiled.";
}
