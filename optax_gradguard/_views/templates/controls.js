/* The table of leaves, the links from the findings, and the wiring */

const tableBodies = [...byId("leaves").tBodies];
let lines = [];

function showLeaf(leaf) {
  shownLeaf = leaf;
  for (const line of lines) line.ariaCurrent = Number(line.dataset.leaf) === leaf ? "true" : null;
  return drawLeaf();
}

// A leaf is found by its path, by its label in the heatmap, or by its tag in TensorBoard.
function matches(leaf, word) {
  const spellings = [view.paths[leaf], labels[leaf], `grad/norm/${view.tags[leaf]}`];
  const dotted = `${wordsOf(view.paths[leaf]).join(".")}.`.toLowerCase();
  const wanted = wordsOf(word).join(".") + (word.endsWith("]") ? "." : "");
  const isTag = word.includes("/") && word.endsWith(`/${view.tags[leaf].toLowerCase()}`);
  const texts = word.includes("/") ? spellings : spellings.slice(0, 2).concat(view.tags[leaf]);
  return isTag || texts.some((text) => text.toLowerCase().includes(word)) || (wanted.length > 1 && dotted.includes(wanted));
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  for (const line of lines) line.hidden = !words.every((word) => matches(Number(line.dataset.leaf), word));
  const shown = lines.filter((line) => !line.hidden).length;
  byId("shown").textContent = `${count(shown)} of ${count(lines.length)}. Click a leaf to plot it, or a heading to sort.`;
}

function sortBy(heading) {
  const column = heading.cellIndex;
  const isAscending = heading.ariaSort ? heading.ariaSort === "descending" : column === 0;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = isAscending ? "ascending" : "descending";
  const key = (line) => {
    if (column === 0) return Number(line.dataset.leaf);
    const text = line.cells[column].textContent;
    return text === "NaN" || text === "Inf" ? Number.MAX_VALUE : Number(text.replace(/,|by /g, ""));
  };
  for (const body of tableBodies) {
    const [all, isKnown] = [[...body.rows], (line) => !Number.isNaN(key(line))];
    const known = all.filter(isKnown).sort((a, b) => (isAscending ? key(a) - key(b) : key(b) - key(a)));
    for (const line of [...known, ...all.filter((line) => !isKnown(line))]) body.append(line);
  }
}

function redraw() {
  fitLabels();
  search();
  return Promise.all([drawTimeline(), drawHeatmap(), showLeaf(shownLeaf)]);
}

function zoomOut() {
  [stepRange, leafRange] = [view.wholeRun, view.allLeaves];
  return redraw();
}

function chooseView(number) {
  view = { ...load(views[number]), number };
  byId("source").value = number;
  tableBodies.forEach((body, i) => (body.hidden = i !== number));
  lines = [...tableBodies[number].rows];
  shownLeaf = Number(lines[0].dataset.leaf);
  const scale = byId("scale");
  for (const option of scale.options) {
    option.hidden = option.disabled = option.value in SIGNALS && !view.signals[option.value];
  }
  if (scale.selectedOptions[0].disabled) scale.value = "absolute";
  if (view.norms.every(Number.isNaN)) scale.value = Object.keys(view.signals)[0] ?? "absolute";
  byId("heatmap-hint").textContent = view.isThinned ? "A cell shows the largest value of its steps." : "";
  [stepRange, leafRange] = [view.wholeRun, view.allLeaves];
}

async function showEvidence({ view: number, first, last, leaf, evidence, lasts }) {
  if (Number(number) !== view.number) chooseView(Number(number));
  const [start, end] = view.wholeRun;
  const span = lasts ? end - start : Math.min(Math.max((end - start) / 20, 20, 1.2 * (last - first)), end - start);
  const from = Math.max(Math.min((Number(first) + Number(last) - span) / 2, end - span), start);
  [stepRange, leafRange] = [[from, from + span], view.allLeaves];
  if (leaf) shownLeaf = Number(leaf);
  markedStep = Number(first);
  await redraw();
  const section = byId(leaf && evidence !== "loss" ? "leaf-section" : "timeline-section");
  section.focus({ preventScroll: true });
  section.scrollIntoView({ block: "start" });
}

function wirePlots() {
  const heatmap = byId("heatmap");
  // The first click of a double one has already chosen a leaf, so that choice is taken back.
  let [leafBeforeClicks, clickedAt] = [shownLeaf, -Infinity];
  const isSameGesture = () => performance.now() - clickedAt < heatmap._context.doubleClickDelay + 1000;
  heatmap.on("plotly_click", ({ points: [point], event }) => {
    if (event.detail > 1 && isSameGesture()) return;
    [leafBeforeClicks, clickedAt] = [shownLeaf, performance.now()];
    showLeaf(point.pointIndex[0]);
  });
  for (const plot of plots) {
    plot.on("plotly_doubleclick", () => {
      if (plot === heatmap && isSameGesture()) shownLeaf = leafBeforeClicks;
      zoomOut();
    });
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
}

// A browser may fill the controls in again when the reader comes back to the page.
function applyControls() {
  if (Number(byId("source").value) !== view.number) chooseView(Number(byId("source").value));
  return redraw();
}

async function start() {
  chooseView(Number(byId("source").value));
  await redraw();
  wirePlots();
  byId("source").onchange = applyControls;
  byId("scale").onchange = drawHeatmap;
  byId("search").oninput = search;
  for (const button of document.querySelectorAll("button.reset")) button.onclick = zoomOut;
  for (const button of document.querySelectorAll("button[data-view]")) button.onclick = () => showEvidence(button.dataset);
  for (const heading of byId("leaves").tHead.rows[0].cells) heading.onclick = () => sortBy(heading);
  for (const line of tableBodies.flatMap((body) => [...body.rows])) {
    line.onclick = () => showLeaf(Number(line.dataset.leaf));
    line.onkeydown = (event) => void (event.key === "Enter" && line.click());
    KINDS.forEach((kind, i) => line.cells[5 + i].textContent !== "0" && line.cells[5 + i].classList.add(kind));
  }
  addEventListener("keydown", (event) => void (event.key === "Escape" && zoomOut()));
  let drawnWidth = innerWidth;
  addEventListener("resize", () => void (innerWidth !== drawnWidth && (drawnWidth = innerWidth) && redraw()));
  addEventListener("pageshow", (event) => void (event.persisted && applyControls()));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  document.body.dataset.ready = "true";
}

start();
