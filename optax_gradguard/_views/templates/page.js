"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function unpack(text, Type) {
  return new Type(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
}

// The grid is leaves by buckets of steps, and holds logarithms to base 10.
const { paths, firstSteps, lastSteps } = data;
const width = firstSteps.length;
const norms = unpack(data.norms, Float32Array);
const bounds = data.bounds && unpack(data.bounds, Float32Array);
const verdicts = unpack(data.verdicts, Uint8Array);
const percents = data.percents && Float32Array.from(unpack(data.percents, Uint8Array), (x) => (x > 100 ? NaN : x));
const medians = unpack(data.medians, Float32Array);
const rowOf = (grid, leaf) => Array.from(grid.subarray(leaf * width, (leaf + 1) * width));
const kindsAt = (cell) => KINDS.filter((kind) => verdicts[cell] & data.verdictBits[kind]);

const KINDS = ["nonfinite", "exploding", "vanishing"];
const NAMES = { nonfinite: "NaN/Inf", exploding: "exploding", vanishing: "vanishing", skipped: "skipped" };
const MOST_MARKERS = 1500;
const LONGEST_LABEL = 2 * Math.min(Math.max(Math.floor(innerWidth / 44), 8), 21);

const centres = firstSteps.map((first, i) => (first + lastSteps[i]) / 2);
const edges = [
  firstSteps[0] - 0.5,
  ...firstSteps.slice(1).map((first, i) => (first + lastSteps[i]) / 2),
  lastSteps.at(-1) + 0.5,
];
const slack = (edges.at(-1) - edges[0]) / 200;
const wholeRun = [edges[0] - slack, edges.at(-1) + slack];
const isThinned = firstSteps.some((first, i) => first !== lastSteps[i]);

const count = (n) => n.toLocaleString("en-US");
function figure(value) {
  const rounded = Number(value.toPrecision(3));
  return rounded && (rounded < 1e-3 || rounded >= 1e5) ? rounded.toExponential() : String(rounded);
}

// Plotly reads some HTML in its labels.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// Paths as they are if they fit. Otherwise dotted, without the start that all share, and cut in the middle.
function shortLabels() {
  if (paths.every((path) => path.length <= LONGEST_LABEL)) return paths;
  const parts = paths.map((path) => path.split(/[.[\]'"]+/).filter(Boolean));
  let shared = 0;
  while (parts.every((words) => words.length > shared + 1 && words[shared] === parts[0][shared])) shared++;
  // A layer's number keeps the word before it.
  if (shared && /^\d/.test(parts[0][shared])) shared--;
  const half = LONGEST_LABEL / 2;
  const cut = (text) => (text.length > LONGEST_LABEL ? `${text.slice(0, half - 1)}…${text.slice(-half)}` : text);
  return parts.map((words) => cut(words.slice(shared).join(".")));
}
const labels = shortLabels();

/* What the plots share */

const longest = labels.reduce((most, label) => Math.max(most, label.length), 0);
const leftMargin = Math.min(Math.max(longest * 6.7 + 14, 90), innerWidth / 3);
const plots = ["timeline", "heatmap", "leaf"].map(byId);
let stepRange = wholeRun;

function axis(options) {
  return { gridcolor: colour("rule"), zeroline: false, exponentformat: "e", ...options };
}

function draw(plot, traces, layout) {
  const xaxis = axis({ range: [...stepRange], tickformat: ",d", hoverformat: ",d", ticks: "outside", ...layout.xaxis });
  // Without this, a short run gets ticks between its steps.
  if (lastSteps.at(-1) - firstSteps[0] < 10) xaxis.dtick = 1;
  const shared = {
    font: { family: "system-ui, sans-serif", size: 12, color: colour("faint") },
    margin: { l: leftMargin, r: 70, t: 10, b: 28, autoexpand: false },
    showlegend: false,
  };
  const config = { displayModeBar: false, responsive: true, doubleClick: false, doubleClickDelay: 500, showTips: false };
  return Plotly.react(plot, traces, { ...shared, ...layout, xaxis }, config);
}

function zoom(range) {
  stepRange = range;
  for (const plot of plots) {
    if (String(plot.layout.xaxis.range) !== String(range)) Plotly.relayout(plot, { "xaxis.range": [...range] });
  }
}

function title(text, y) {
  const place = { xref: "paper", yref: "paper", x: 0, y, xanchor: "right", xshift: -52 };
  const textangle = leftMargin < 150 ? -90 : 0;
  return { ...place, text: `<b>${text}</b>`, textangle, showarrow: false, yanchor: "middle", font: { color: colour("ink") } };
}

function line(x, y, name, style = {}) {
  const mode = x.length < 40 ? "lines+markers" : "lines";
  const look = { line: { color: colour("line"), width: 1.4, ...style }, marker: { size: 4 } };
  return { x, y, mode, ...look, hovertemplate: `step %{x}: ${name} %{y:.4g}<extra></extra>` };
}

function markers(x, y, kind, marker = {}) {
  return { x, y, mode: "markers", marker: { color: colour(kind), size: 7, ...marker }, hoverinfo: "skip" };
}

// A log axis cannot show zero or less, and labels poorly under a decade.
function scaleFor(values) {
  const least = values.reduce((a, b) => (b === null ? a : Math.min(a, b)), Infinity);
  const most = values.reduce((a, b) => Math.max(a, b), -Infinity);
  if (!(least > 0 && most > 30 * least)) return { type: "linear", nticks: 5 };
  return { type: "log", tickformat: "~g", dtick: Math.ceil(Math.log10(most / least) / 5) };
}

/* Loss, global norm and events */

function drawTimeline() {
  const curves = [["loss", data.loss], ["global norm", data.globalNorm]].filter(([, curve]) => curve?.x);
  const lanes = Object.keys(NAMES).filter((kind) => data.events[kind].length);
  byId("timeline").parentNode.hidden = !curves.length && !lanes.length;
  if (!curves.length) curves.push(["global norm", data.globalNorm]);
  const laneHeight = lanes.length * 16;
  const inner = curves.length * 135 + laneHeight;
  const layout = { height: inner + 38, annotations: [], hovermode: "closest" };
  const traces = [];

  curves.forEach(([name, curve], i) => {
    const [x, y] = [curve.x, curve.y].map((packed) => Array.from(unpack(packed, Float64Array)));
    const yaxis = `y${i + 2}`;
    const domain = [1 - (i * 135 + 123) / inner, 1 - (i * 135) / inner];
    layout[`yaxis${i + 2}`] = axis({ domain, ...scaleFor(y) });
    layout.annotations.push(title(name, (domain[0] + domain[1]) / 2));
    traces.push({ ...line(x, y, name), name, yaxis });

    const bad = name === "loss" ? data.events.loss : data.events.nonfinite;
    const top = y.reduce((a, b) => Math.max(a, b), y[0] ?? 0);
    const hover = { hoverinfo: "all", hovertemplate: "step %{x}: NaN or Inf<extra></extra>" };
    traces.push({ ...markers(bad, bad.map(() => top), "nonfinite", { symbol: "x", size: 8 }), ...hover, yaxis });
    if (name === "loss") return;
    const exploded = new Set(data.events.exploding);
    const onCurve = (_, j) => exploded.has(x[j]);
    traces.push({ ...markers(x.filter(onCurve), y.filter(onCurve), "exploding", { size: 6 }), yaxis });
  });

  for (const [lane, kind] of lanes.entries()) {
    const steps = data.events[kind];
    const tick = { symbol: "line-ns", size: 9, line: { color: colour(kind), width: 2.5 } };
    const hover = { hoverinfo: "all", hovertemplate: `step %{x}: ${NAMES[kind]}<extra></extra>` };
    traces.push({ ...markers(steps, steps.map(() => lane), kind, tick), ...hover, name: kind });
  }
  if (lanes.length) {
    const ticks = { tickvals: [...lanes.keys()], ticktext: lanes.map((kind) => `${NAMES[kind]} `) };
    layout.yaxis = axis({ domain: [0, laneHeight / inner], range: [lanes.length - 0.5, -0.5], fixedrange: true, ...ticks });
  }
  layout.xaxis = { anchor: lanes.length ? "y" : `y${curves.length + 1}` };
  return draw(byId("timeline"), traces, layout);
}

/* The heatmap */

const heatmapHeight = Math.min(Math.max(paths.length * 15, 90), Math.max(paths.length, 600), 2000);
const allLeaves = [paths.length - 0.5, -0.5];
let leafRange = allLeaves;

function leafTicks() {
  const first = Math.max(Math.ceil(Math.min(...leafRange)), 0);
  const last = Math.min(Math.floor(Math.max(...leafRange)), paths.length - 1);
  const stride = Math.ceil(((last - first + 1) * 13) / heatmapHeight) || 1;
  const tickvals = [];
  for (let leaf = first; leaf <= last; leaf += stride) tickvals.push(leaf);
  return { tickvals, ticktext: tickvals.map((leaf) => `${asText(labels[leaf])} `) };
}

function colourRange(rows) {
  const sorted = Float32Array.from(rows.flat().filter(Number.isFinite)).sort();
  if (!sorted.length) return [-1, 1];
  // A few huge or dead cells must not wash out the rest.
  const [low, high] = [0.02, 0.999].map((q) => sorted[Math.round(q * (sorted.length - 1))]);
  const floor = Math.max(low, sorted[sorted.length >> 1] - 4);
  const room = Math.max(1.2 - (high - floor), 0) / 2;
  return [floor - room, high + room];
}

function verdictTraces(y) {
  const worst = (cell) => (verdicts[cell] ? KINDS.indexOf(kindsAt(cell)[0]) : null);
  const z = paths.map((_, leaf) => centres.map((_, i) => worst(leaf * width + i)));
  const colorscale = KINDS.map((kind, i) => [i / 2, colour(kind)]);
  const traces = [{ type: "heatmap", x: edges, y, z, zmin: 0, zmax: 2, colorscale, showscale: false, hoverinfo: "skip" }];
  // A cell of a long run is a pixel wide, so rare verdicts also get a marker.
  if (width < 200 && paths.length < 100) return traces;
  for (const kind of [...KINDS].reverse()) {
    const cells = [...verdicts.keys()].filter((cell) => verdicts[cell] & data.verdictBits[kind]);
    if (cells.length > MOST_MARKERS) continue;
    const at = [cells.map((cell) => centres[cell % width]), cells.map((cell) => Math.floor(cell / width))];
    traces.push(markers(...at, kind, { symbol: "square", size: 5 }));
  }
  return traces;
}

// The values to colour by, their range, and the labels of the colour bar.
function normColours(isRelative) {
  const usual = (leaf) => (isRelative && Number.isFinite(medians[leaf]) ? medians[leaf] : 0);
  const values = paths.map((_, leaf) => rowOf(norms, leaf).map((log) => log - usual(leaf)));
  const [zmin, zmax] = colourRange(values);
  const ticks = new Set();
  const stride = Math.ceil((zmax - zmin) / 5);
  for (let log = Math.ceil(zmin); log <= zmax; log += stride) {
    ticks.add(log);
    if (zmax - zmin < 2.5) ticks.add(log - 1 + Math.log10(3)).add(log + Math.log10(3));
  }
  const tickvals = [...ticks];
  return { values, zmin, zmax, tickvals, ticktext: tickvals.map((log) => figure(10 ** log) + (isRelative ? "×" : "")) };
}

function percentColours() {
  const values = paths.map((_, leaf) => rowOf(percents, leaf));
  return { values, zmin: 0, zmax: 100, tickvals: [0, 50, 100], ticktext: ["0%", "50%", "100%"] };
}

function drawHeatmap() {
  const scale = byId("scale").value;
  const { values, zmin, zmax, tickvals, ticktext } = scale === "percent" ? percentColours() : normColours(scale === "relative");
  const z = values.map((row) => row.map((value) => (Number.isNaN(value) ? null : Math.max(value, zmin))));
  const length = { len: Math.min(heatmapHeight, 260), lenmode: "pixels", y: 1, yanchor: "top", ypad: 0 };
  const colorbar = { tickvals, ticktext, thickness: 10, outlinewidth: 0, x: 1, ...length };
  const colorscale = [[0, "#f3f7fc"], [0.35, "#b7d0ec"], [0.7, "#4f86c6"], [1, "#0d2554"]];
  const y = Array.from({ length: paths.length + 1 }, (_, i) => i - 0.5);
  const cells = { type: "heatmap", x: edges, y, z, zmin, zmax, colorscale, colorbar, hoverinfo: "none" };
  const tickfont = { family: colour("mono"), size: 11 };
  const yaxis = axis({ range: [...leafRange], showgrid: false, tickfont, ...leafTicks() });
  const layout = { height: heatmapHeight + 38, yaxis, xaxis: { showgrid: false } };
  return draw(byId("heatmap"), [cells, ...verdictTraces(y)], layout);
}

function showCell({ points: [point], event }) {
  const [leaf, i] = point.pointIndex;
  const cell = leaf * width + i;
  const isOneStep = firstSteps[i] === lastSteps[i];
  const lines = [paths[leaf], isOneStep ? `step ${count(firstSteps[i])}` : `steps ${count(firstSteps[i])} to ${count(lastSteps[i])}`];
  if (!Number.isNaN(norms[cell])) lines.push(`${isOneStep ? "norm" : "largest norm"} ${figure(10 ** norms[cell])}`);
  else if (!verdicts[cell]) lines.push("no norm recorded");
  if (percents?.[cell] >= 0) lines.push(`${percents[cell]}% of elements vanishing`);
  if (bounds && Number.isFinite(bounds[cell])) lines.push(`bound ${figure(10 ** bounds[cell])}`);
  const tooltip = byId("tooltip");
  tooltip.textContent = [...lines, ...kindsAt(cell).map((kind) => NAMES[kind])].join("\n");
  tooltip.hidden = false;
  tooltip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20), 0)}px`;
  tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight)}px`;
}

/* One leaf, and the table */

const body = byId("leaves").tBodies[0];
const rows = [...body.rows];

function drawLeaf(leaf) {
  for (const row of rows) row.ariaCurrent = Number(row.dataset.leaf) === leaf ? "true" : null;
  byId("leaf-name").textContent = paths[leaf];
  if (percents && rowOf(norms, leaf).every(Number.isNaN)) {
    const layout = { height: 170, yaxis: axis({ range: [-5, 105], ticksuffix: "%" }), annotations: [title("vanishing", 0.5)] };
    return draw(byId("leaf"), [line(centres, rowOf(percents, leaf), "percent vanishing")], layout);
  }
  const values = (grid) => rowOf(grid, leaf).map((log) => (log < Infinity ? 10 ** log : null));
  const [y, upper] = [values(norms), bounds ? values(bounds) : []];
  const traces = [line(centres, y, isThinned ? "largest norm nearby" : "norm")];
  if (bounds) traces.push({ ...line(centres, upper, "bound", { color: colour("faint"), width: 1, dash: "dot" }) });
  const top = [...y, ...upper].reduce((a, b) => Math.max(a, b), 0);
  for (const kind of KINDS) {
    const marked = (_, i) => verdicts[leaf * width + i] & data.verdictBits[kind];
    const heights = y.filter(marked).map((value) => (kind === "nonfinite" ? top : value));
    traces.push(markers(centres.filter(marked), heights, kind, kind === "nonfinite" ? { symbol: "x", size: 8 } : {}));
  }
  const annotations = [title(upper.some((bound) => bound !== null) ? "norm, bound" : "norm", 0.5)];
  return draw(byId("leaf"), traces, { height: 170, yaxis: axis(scaleFor([...y, ...upper])), annotations });
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const path = row.cells[0].textContent.toLowerCase();
    row.hidden = !words.every((word) => path.includes(word));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  byId("shown").textContent = `${count(shown)} of ${count(rows.length)}. Click a row to plot it, or a heading to sort.`;
}

function sortBy(heading) {
  const column = heading.cellIndex;
  const isAscending = heading.ariaSort ? heading.ariaSort === "descending" : column === 0;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = isAscending ? "ascending" : "descending";
  const key = (row) => {
    if (column === 0) return Number(row.dataset.leaf);
    const text = row.cells[column].textContent;
    return text === "NaN" || text === "Inf" ? Number.MAX_VALUE : Number(text.replace(/,|by /g, ""));
  };
  const known = rows.filter((row) => !Number.isNaN(key(row)));
  known.sort((a, b) => (isAscending ? key(a) - key(b) : key(b) - key(a)));
  for (const row of [...known, ...rows.filter((row) => Number.isNaN(key(row)))]) body.append(row);
}

/* Wiring */

function zoomOut() {
  leafRange = allLeaves;
  stepRange = wholeRun;
  const current = rows.find((row) => row.ariaCurrent) ?? rows[0];
  return Promise.all([drawTimeline(), drawHeatmap(), drawLeaf(Number(current.dataset.leaf))]);
}

function zoomTo(step, leaf) {
  const span = Math.min(Math.max((edges.at(-1) - edges[0]) / 20, 20), wholeRun[1] - wholeRun[0]);
  const from = Math.max(Math.min(step - span / 2, wholeRun[1] - span), wholeRun[0]);
  zoom([from, from + span]);
  if (leaf) drawLeaf(Number(leaf));
}

async function start() {
  if (percents && norms.every(Number.isNaN)) byId("scale").value = "percent";
  await zoomOut();
  const heatmap = byId("heatmap");
  for (const plot of plots) {
    plot.on("plotly_doubleclick", zoomOut);
    plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) zoom([...plot.layout.xaxis.range]);
      if (plot !== heatmap || !("yaxis.range[0]" in change || "yaxis.range[1]" in change)) return;
      leafRange = [...plot.layout.yaxis.range];
      const { tickvals, ticktext } = leafTicks();
      Plotly.relayout(plot, { "yaxis.tickvals": tickvals, "yaxis.ticktext": ticktext });
    });
  }
  heatmap.on("plotly_hover", showCell);
  heatmap.on("plotly_unhover", () => (byId("tooltip").hidden = true));
  heatmap.on("plotly_click", ({ points: [point] }) => drawLeaf(point.pointIndex[0]));
  byId("heatmap-hint").textContent = isThinned ? "A cell shows the largest value of its steps." : "";
  byId("scale").onchange = drawHeatmap;
  byId("search").oninput = search;

  for (const button of document.querySelectorAll("button[data-step]")) {
    const step = Number(button.dataset.step);
    button.disabled = step < edges[0];
    button.onclick = () => zoomTo(step, button.dataset.leaf);
  }
  for (const heading of byId("leaves").tHead.rows[0].cells) heading.onclick = () => sortBy(heading);
  for (const row of rows) {
    row.onclick = () => drawLeaf(Number(row.dataset.leaf));
    row.onkeydown = (event) => void (event.key === "Enter" && row.click());
    KINDS.forEach((kind, i) => row.cells[5 + i].textContent !== "0" && row.cells[5 + i].classList.add(kind));
  }
  search();
  document.body.dataset.ready = "true";
}

start();
