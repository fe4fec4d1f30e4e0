/* The data of the source and branch that is shown, and the labels of its leaves */

const byId = (id) => document.getElementById(id);
const views = JSON.parse(byId("data").textContent);
const KINDS = ["nonfinite", "exploding", "vanishing"];
const ACTIONS = ["", "clipped", "zeroed", "leaf skipped", "step skipped"];
// The label and the look of each lane of the timeline, and the label and the scale of each signal.
const { lanes: LANES, signals: SIGNALS } = JSON.parse(byId("legend").textContent);

function unpack(text, Type) {
  return new Type(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
}

// A grid is leaves by buckets of steps, and holds logarithms to base 10 unless its look says otherwise.
function load(data) {
  const { firstSteps, lastSteps } = data;
  const between = firstSteps.slice(1).map((first, i) => (first + lastSteps[i]) / 2);
  const edges = [firstSteps[0] - 0.5, ...between, lastSteps.at(-1) + 0.5];
  const slack = (edges.at(-1) - edges[0]) / 200;
  const Offset = { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array, 8: Float64Array }[data.offsetBytes];
  return {
    ...data,
    edges,
    width: firstSteps.length,
    wholeRun: [edges[0] - slack, edges.at(-1) + slack],
    allLeaves: [data.paths.length - 0.5, -0.5],
    centres: firstSteps.map((first, i) => (first + lastSteps[i]) / 2),
    isThinned: firstSteps.some((first, i) => first !== lastSteps[i]),
    offsets: unpack(data.offsets, Offset),
    norms: unpack(data.norms, Float32Array),
    bounds: data.bounds && unpack(data.bounds, Float32Array),
    verdicts: unpack(data.verdicts, Uint8Array),
    medians: unpack(data.medians, Float32Array),
    signals: Object.fromEntries(Object.entries(data.signals).map(([name, x]) => [name, unpack(x, Float32Array)])),
  };
}

// What is shown: the view's data, the plotted leaf, the ranges of the zoom, and the labels.
let view, shownLeaf, stepRange, leafRange, labels;

const cellsOf = (grid, leaf) => Array.from(grid.subarray(leaf * view.width, (leaf + 1) * view.width));
const kindsAt = (cell) => KINDS.filter((kind) => view.verdicts[cell] & view.verdictBits[kind]);
const actionAt = (cell) => ACTIONS[view.verdicts[cell] >> 4];
const peakStep = (cell) => view.firstSteps[cell % view.width] + view.offsets[cell];
const signalOf = (name, stored) => (SIGNALS[name].look === "log" ? 10 ** stored : stored);
const unitOf = (name) => (SIGNALS[name].look === "share" ? "%" : "");

const count = (n) => n.toLocaleString("en-US");
function figure(value) {
  const rounded = Number(value.toPrecision(3));
  return rounded && (Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e5) ? rounded.toExponential() : String(rounded);
}

// Plotly reads some HTML in its labels.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const wordsOf = (path) => path.split(/[.[\]'"/]+/).filter(Boolean);

// Takes letters off the longest words until the label fits. A layer's number is never lost.
function abbreviate(words, longest) {
  const parts = words.map((word) => word.slice(0, 99).match(/^(.*?)(\d*)$/s).slice(1));
  const text = () => parts.map((part) => part.join("")).join(".");
  while (text().length > longest) {
    const widest = parts.reduce((a, b) => (b[0].length > a[0].length ? b : a));
    if (widest[0].length <= 1) return `…${text().slice(1 - longest)}`;
    widest[0] = widest[0].slice(0, -1);
  }
  return text();
}

// Paths as they are if they fit. Otherwise dotted, without the start that all share.
function shortLabels(paths, longest) {
  if (paths.every((path) => path.length <= longest)) return paths;
  const parts = paths.map(wordsOf);
  let shared = 0;
  while (parts.every((words) => words.length > shared + 1 && words[shared] === parts[0][shared])) shared++;
  // A layer's number keeps the word before it.
  if (shared && /^\d/.test(parts[0][shared])) shared--;
  return parts.map((words) => abbreviate(words.slice(shared), longest));
}
