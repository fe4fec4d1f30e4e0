/* What the plots share */

const plots = ["timeline", "heatmap", "leaf"].map(byId);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const NAMES = { nonfinite: "NaN/Inf", exploding: "exploding", vanishing: "vanishing" };
// The colour of each look of a lane, in the order from top to bottom.
const LOOKS = { fault: "nonfinite", exploding: "exploding", vanishing: "vanishing", action: "skipped", turn: "line" };
const MOST_MARKERS = 1500;
const CHARACTER_WIDTH = 6.7;
const PANEL_HEIGHT = 135;

let leftMargin, markedStep;
const pageWidth = () => byId("heatmap").parentNode.clientWidth - 2 * parseFloat(colour("pad"));

function fitLabels() {
  labels = shortLabels(view.paths, Math.min(Math.floor((0.36 * pageWidth() - 14) / CHARACTER_WIDTH), 42));
  const longest = labels.reduce((most, label) => Math.max(most, label.length), 0);
  leftMargin = Math.max(longest * CHARACTER_WIDTH + 14, 90);
}

function axis(options) {
  return { gridcolor: colour("rule"), zeroline: false, exponentformat: "e", ...options };
}

function draw(plot, traces, layout) {
  const xaxis = axis({ range: [...stepRange], tickformat: ",d", hoverformat: ",d", ticks: "outside", tickangle: 0, ...layout.xaxis });
  // Without this, a short run gets ticks between its steps.
  if (view.lastSteps.at(-1) - view.firstSteps[0] < 10) xaxis.dtick = 1;
  const marker = { type: "line", x0: markedStep, x1: markedStep, yref: "paper", y0: 0, y1: 1, layer: "below" };
  const shared = {
    width: pageWidth(),
    font: { family: "system-ui, sans-serif", size: 12, color: colour("faint") },
    paper_bgcolor: colour("paper"),
    plot_bgcolor: colour("paper"),
    margin: { l: leftMargin, r: pageWidth() < 600 ? 56 : 70, t: 10, b: 28, autoexpand: false },
    showlegend: false,
    shapes: markedStep === undefined ? [] : [{ ...marker, line: { color: colour("faint"), width: 1, dash: "dash" } }],
  };
  const config = { displayModeBar: false, doubleClick: false, doubleClickDelay: 500, showTips: false };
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
  const textangle = leftMargin < 170 ? -90 : 0;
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

const hover = (text) => ({ hoverinfo: "all", hovertemplate: `step %{x}: ${text}<extra></extra>` });

// A log axis cannot show a negative value, and labels poorly under a decade. Zeros get markers.
function scaleFor(values) {
  const least = values.reduce((a, b) => (b ? Math.min(a, b) : a), Infinity);
  const most = values.reduce((a, b) => Math.max(a, b), -Infinity);
  if (!(least > 0 && most > 30 * least)) return { type: "linear", nticks: 5 };
  return { type: "log", tickformat: "~g", dtick: Math.ceil(Math.log10(most / least) / 5) };
}

// Gives a plot's next panel its axis and its title, counting from the top.
function addPanel(layout, name, values, place, height, scale = scaleFor(values)) {
  const domain = [1 - ((place + 1) * PANEL_HEIGHT - 12) / height, 1 - (place * PANEL_HEIGHT) / height];
  layout[`yaxis${place + 2}`] = axis({ domain, ...scale });
  layout.annotations.push(title(name, (domain[0] + domain[1]) / 2));
  return `y${place + 2}`;
}

/* The loss, the signals that are one number, the global norm, and events */

function drawTimeline() {
  const normName = view.signal === "gradient" ? "global norm" : `${asText(view.signal)} norm`;
  const curves = [["loss", view.loss], ...view.curves, [normName, view.globalNorm]].filter(([, curve]) => curve?.x);
  const lanes = Object.keys(LOOKS).flatMap((look) => LANES.filter(([kind, lane]) => lane[1] === look && view.events[kind]?.length));
  byId("timeline").hidden = !curves.length && !lanes.length;
  if (!curves.length) curves.push([normName, view.globalNorm]);
  const laneHeight = lanes.length * 16;
  const inner = curves.length * PANEL_HEIGHT + laneHeight;
  const layout = { height: inner + 38, annotations: [], hovermode: "closest" };
  const traces = [];

  curves.forEach(([name, curve], i) => {
    const [x, y] = [curve.x, curve.y].map((packed) => Array.from(unpack(packed, Float64Array)));
    const yaxis = addPanel(layout, name, y, i, inner);
    traces.push({ ...line(x, y, name), name, yaxis });

    if (curve !== view.loss && curve !== view.globalNorm) return;
    const bad = name === "loss" ? view.events.loss : view.events.nonfinite;
    const top = y.reduce((a, b) => Math.max(a, b), y[0] ?? 0);
    traces.push({ ...markers(bad, bad.map(() => top), "nonfinite", { symbol: "x", size: 8 }), ...hover("NaN or Inf"), yaxis });
    if (name === "loss") return;
    const exploded = new Set(view.events.exploding);
    const onCurve = (_, j) => exploded.has(x[j]);
    traces.push({ ...markers(x.filter(onCurve), y.filter(onCurve), "exploding", { size: 6 }), yaxis });
  });

  for (const [lane, [kind, [label, style]]] of lanes.entries()) {
    const [steps, look] = [view.events[kind], LOOKS[style]];
    const tick = { symbol: "line-ns", size: 9, line: { color: colour(look), width: 2.5 } };
    traces.push({ ...markers(steps, steps.map(() => lane), look, tick), ...hover(label), name: kind });
  }
  if (lanes.length) {
    const ticks = { tickvals: [...lanes.keys()], ticktext: lanes.map(([, [label]]) => `${label} `) };
    layout.yaxis = axis({ domain: [0, laneHeight / inner], range: [lanes.length - 0.5, -0.5], fixedrange: true, ...ticks });
  }
  layout.xaxis = { anchor: lanes.length ? "y" : `y${curves.length + 1}` };
  return draw(byId("timeline"), traces, layout);
}

/* The heatmap */

const heatmapHeight = () => Math.min(Math.max(view.paths.length * 15, 90), Math.max(view.paths.length, 600), 2000);

function leafTicks() {
  const first = Math.max(Math.ceil(Math.min(...leafRange)), 0);
  const last = Math.min(Math.floor(Math.max(...leafRange)), view.paths.length - 1);
  const stride = Math.ceil(((last - first + 1) * 13) / heatmapHeight()) || 1;
  const tickvals = [];
  for (let leaf = first; leaf <= last; leaf += stride) tickvals.push(leaf);
  return { tickvals, ticktext: tickvals.map((leaf) => `${asText(labels[leaf])} `) };
}

function colourRange(values) {
  const sorted = Float32Array.from(values.flat().filter(Number.isFinite)).sort();
  if (!sorted.length) return [-1, 1];
  // A few huge or dead cells must not wash out the rest.
  const [low, high] = [0.02, 0.999].map((q) => sorted[Math.round(q * (sorted.length - 1))]);
  const floor = Math.max(low, sorted[sorted.length >> 1] - 4);
  const room = Math.max(1.2 - (high - floor), 0) / 2;
  return [floor - room, high + room];
}

function verdictTraces(y) {
  const { paths, centres, edges, width, verdicts } = view;
  const worst = (cell) => (verdicts[cell] & 15 ? KINDS.indexOf(kindsAt(cell)[0]) : null);
  const z = paths.map((_, leaf) => centres.map((_, i) => worst(leaf * width + i)));
  const colorscale = KINDS.map((kind, i) => [i / 2, colour(kind)]);
  const traces = [{ type: "heatmap", x: edges, y, z, zmin: 0, zmax: 2, colorscale, showscale: false, hoverinfo: "skip" }];
  // A cell of a long run is a pixel wide, so rare verdicts also get a marker.
  if (4 * width < pageWidth() - leftMargin && paths.length < 100) return traces;
  for (const kind of [...KINDS].reverse()) {
    const cells = [...verdicts.keys()].filter((cell) => verdicts[cell] & view.verdictBits[kind]);
    if (cells.length > MOST_MARKERS) continue;
    const at = [cells.map((cell) => centres[cell % width]), cells.map((cell) => Math.floor(cell / width))];
    traces.push(markers(...at, kind, { symbol: "square", size: 5 }));
  }
  return traces;
}

// The values to colour by, their range, and the labels of the colour bar.
function logColours(grid, isRelative) {
  const usual = (leaf) => (isRelative && Number.isFinite(view.medians[leaf]) ? view.medians[leaf] : 0);
  const values = view.paths.map((_, leaf) => cellsOf(grid, leaf).map((log) => log - usual(leaf)));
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

function linearColours(name) {
  const [grid, unit] = [view.signals[name], unitOf(name)];
  const finite = unit ? [0, 100] : grid.filter(Number.isFinite);
  const [zmin, zmax] = [Math.min, Math.max].map((end) => finite.reduce((a, b) => end(a, b), finite[0] ?? 0));
  const tickvals = [zmin, (zmin + zmax) / 2, zmax];
  return { values: view.paths.map((_, leaf) => cellsOf(grid, leaf)), zmin, zmax, tickvals, ticktext: tickvals.map((x) => figure(x) + unit) };
}

function drawHeatmap() {
  const scale = byId("scale").value;
  const isLinear = scale in SIGNALS && SIGNALS[scale].look !== "log";
  const colours = isLinear ? linearColours(scale) : logColours(view.signals[scale] ?? view.norms, scale === "relative");
  const { values, zmin, zmax, tickvals, ticktext } = colours;
  const z = values.map((cells) => cells.map((value) => (Number.isNaN(value) ? null : Math.max(value, zmin))));
  const length = { len: Math.min(heatmapHeight(), 260), lenmode: "pixels", y: 1, yanchor: "top", ypad: 0 };
  const colorbar = { tickvals, ticktext, thickness: 8, outlinewidth: 0, x: 1, xpad: 4, tickfont: { size: 11 }, ...length };
  const colorscale = [0, 0.35, 0.7, 1].map((share, i) => [share, colour(`heat${i}`)]);
  const y = Array.from({ length: view.paths.length + 1 }, (_, i) => i - 0.5);
  const cells = { type: "heatmap", x: view.edges, y, z, zmin, zmax, colorscale, colorbar, hoverinfo: "none" };
  const tickfont = { family: colour("mono"), size: 11 };
  const yaxis = axis({ range: [...leafRange], showgrid: false, tickfont, ...leafTicks() });
  const layout = { height: heatmapHeight() + 38, yaxis, xaxis: { showgrid: false } };
  return draw(byId("heatmap"), [cells, ...verdictTraces(y)], layout);
}

function showCell({ points: [point], event }) {
  const { paths, firstSteps, lastSteps, norms, bounds } = view;
  const [leaf, i] = point.pointIndex;
  const cell = leaf * view.width + i;
  const isOneStep = firstSteps[i] === lastSteps[i];
  const texts = [paths[leaf], isOneStep ? `step ${count(firstSteps[i])}` : `steps ${count(firstSteps[i])} to ${count(lastSteps[i])}`];
  const norm = figure(10 ** norms[cell]);
  if (!Number.isNaN(norms[cell])) texts.push(isOneStep ? `norm ${norm}` : `largest norm ${norm}, at step ${count(peakStep(cell))}`);
  else if (!view.verdicts[cell]) texts.push("no norm recorded");
  if (bounds && Number.isFinite(bounds[cell])) texts.push(`bound ${figure(10 ** bounds[cell])}`);
  for (const [name, grid] of Object.entries(view.signals)) {
    if (!Number.isNaN(grid[cell])) texts.push(`${SIGNALS[name].label} ${figure(signalOf(name, grid[cell]))}${unitOf(name)}`);
  }
  const tooltip = byId("tooltip");
  tooltip.textContent = [...texts, ...kindsAt(cell).map((kind) => NAMES[kind]), actionAt(cell)].filter(Boolean).join("\n");
  tooltip.hidden = false;
  tooltip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20), 0)}px`;
  tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight)}px`;
}

/* One leaf */

function normTraces(leaf, y, upper) {
  const cells = view.centres.map((_, i) => leaf * view.width + i);
  const x = cells.map(peakStep);
  const traces = [line(x, y, view.isThinned ? "largest norm nearby" : "norm")];
  if (view.bounds) traces.push(line(x, upper, "bound", { color: colour("faint"), width: 1, dash: "dot" }));
  const top = [...y, ...upper].reduce((a, b) => Math.max(a, b), 0);
  const isLog = scaleFor([...y, ...upper]).type === "log";
  const bottom = isLog ? y.reduce((a, b) => (b ? Math.min(a, b) : a), top) / 2 : 0;
  for (const kind of KINDS) {
    const marked = (_, i) => view.verdicts[cells[i]] & view.verdictBits[kind];
    const heights = y.filter(marked).map((value) => (kind === "nonfinite" ? top : value || bottom));
    const text = cells.filter(marked).map((cell) => [NAMES[kind], actionAt(cell)].filter(Boolean).join(", "));
    const look = kind === "nonfinite" ? { symbol: "x", size: 8 } : {};
    traces.push({ ...markers(x.filter(marked), heights, kind, look), text, ...hover("%{text}") });
  }
  const zeros = x.filter((_, i) => isLog && y[i] === 0);
  traces.push({ ...markers(zeros, zeros.map(() => bottom), "vanishing", { symbol: "triangle-down" }), ...hover("exactly 0") });
  const dips = cells.some((cell, i) => i && kindsAt(cell).includes("exploding") && upper[i] < 0.7 * upper[i - 1]);
  byId("bound-note").hidden = !dips;
  return traces;
}

function drawLeaf() {
  const leaf = shownLeaf;
  byId("leaf-name").textContent = view.paths[leaf];
  const values = (grid) => cellsOf(grid, leaf).map((log) => (log < Infinity ? 10 ** log : null));
  const [y, upper] = [values(view.norms), view.bounds ? values(view.bounds) : []];
  const signals = Object.entries(view.signals);
  const hasNorms = !signals.length || y.some((norm) => norm !== null) || cellsOf(view.verdicts, leaf).some(Boolean);
  const panels = hasNorms + signals.length;
  const inner = panels * PANEL_HEIGHT;
  const layout = { height: inner + 38, annotations: [], hovermode: "closest", xaxis: { anchor: signals.length ? `y${panels + 1}` : "y" } };
  const traces = hasNorms ? normTraces(leaf, y, upper) : [];
  if (hasNorms) {
    addPanel(layout, upper.some((bound) => bound !== null) ? "norm, bound" : "norm", [...y, ...upper], 0, inner);
    layout.yaxis = layout.yaxis2;
    delete layout.yaxis2;
  }
  signals.forEach(([name, grid], i) => {
    const { label, look } = SIGNALS[name];
    const heights = cellsOf(grid, leaf).map((stored) => (stored < Infinity ? signalOf(name, stored) : null));
    const linear = { type: "linear", nticks: 5, ticksuffix: unitOf(name), ...(look === "share" && { range: [-5, 105] }) };
    const yaxis = addPanel(layout, label, heights, i + hasNorms, inner, look === "log" ? undefined : linear);
    traces.push({ ...line(view.centres, heights, label), name: label, yaxis });
  });
  return draw(byId("leaf"), traces, layout);
}
