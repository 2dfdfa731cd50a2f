// The curves of one job, or of several on the same charts. All charts share one zoom.
import { drawChart } from "./chart.js";
import { get, poll } from "./poll.js";

const MEASURES = {
  loss: { title: "Loss" },
  "metrics.loss.": { title: "Held-out loss of each source" },
  expert_imbalance: { title: "Expert imbalance", unit: "×" },
  gradient_norm: { title: "Gradient norm" },
  learning_rate: { title: "Learning rate", fromZero: true },
  tokens_per_second: { title: "Tokens a second", fromZero: true },
  mfu: { title: "MFU", scale: 100, unit: "%", fromZero: true },
  step_seconds: { title: "Step time", unit: " s", fromZero: true },
  memory_bytes: { title: "Memory on a device", scale: 2 ** -30, unit: " GiB", fromZero: true },
};
const SHARE = { scale: 100, unit: "%", fromZero: true, isLinear: true };
// What each objective logs. The cards that are `above` come before a job's scored answers.
const OBJECTIVES = {
  grpo: {
    "metrics.reward": { title: "Reward", isLinear: true, above: true },
    "metrics.answer_length": { title: "Answer length in tokens", fromZero: true, above: true },
    "metrics.kl": { title: "KL from the reference", fromZero: true, above: true },
    "metrics.reward_std": { title: "Standard deviation of rewards", fromZero: true },
    "metrics.cut_off_share": { title: "Answers that were cut off", ...SHARE },
    "metrics.equal_groups_share": { title: "Groups with equal rewards", ...SHARE },
    "metrics.clipped_share": { title: "Clipped tokens", ...SHARE },
  },
  dpo: {
    loss: MEASURES.loss,
    "metrics.accuracy": { title: "Preference accuracy", ...SHARE },
    "metrics.margin": { title: "Margin" },
    "metrics.chosen_reward": { title: "Reward of chosen answers" },
    "metrics.rejected_reward": { title: "Reward of rejected answers" },
  },
  distill: {
    loss: MEASURES.loss,
    "metrics.divergence": { title: "Divergence from the teacher" },
    "metrics.next_token_loss": { title: "Next-token loss" },
  },
};
const TONES = 8;
const add = (parent, tag, values) => parent.appendChild(Object.assign(document.createElement(tag), values));
const jobs = [...document.querySelectorAll("[data-job]")].map(({ dataset }) => ({ id: dataset.job, name: dataset.name, objective: dataset.objective }));
const objective = jobs.every((job) => job.objective === jobs[0].objective) ? jobs[0].objective : "";
const hasRewards = objective === "grpo";
// In the order of their cards. The first card is the widest.
const measures = { ...OBJECTIVES[objective], ...MEASURES };
const leading = Object.keys(measures)[0];
const isComparing = jobs[0].name !== undefined;
const form = document.getElementById("view");
const view = form.elements;
const whole = document.getElementById("whole");
const cards = new Map();
// The module experts.js, once a job's page has found that it has experts.
let experts;

// A name that two jobs share does not tell their lines apart.
for (const job of jobs) job.label = jobs.some((other) => other !== job && other.name === job.name) ? `${job.name} (${job.id})` : job.name;

// The zoom stays as it was while the fields hold something that is no range of steps.
let range = {};
function readRange() {
  const inputs = [view.first, view.last];
  const [first, last] = inputs.map(({ value }) => (value === "" ? undefined : Number(value)));
  const isStep = ({ value, validity }) => !validity.badInput && /^\d{0,15}$/.test(value);
  const problem = document.getElementById("range-problem");
  problem.textContent = "";
  if (!inputs.every(isStep)) problem.textContent = "A step is a whole number, 0 or more.";
  else if (first > last) problem.textContent = `Step ${first} comes after step ${last}. Put the lower one first.`;
  else range = { first, last };
  problem.hidden = !problem.textContent;
  whole.disabled = inputs.every(({ value, validity }) => !value && !validity.badInput);
}

// `all` is the whole of a job's curves, which the smoothed lines come from. `part` is what the zoom shows.
async function load(job) {
  const query = String(new URLSearchParams(Object.entries(range).filter(([, step]) => step !== undefined)));
  const ask = async (query, known) => {
    const response = await get(`/jobs/${job.id}/curves?${query}&seen=${known?.query === query ? known.version : -1}`);
    return response.status === 204 ? known : { ...(await response.json()), query };
  };
  const [all, zoomed] = await Promise.all([ask("", job.all), query && ask(query, job.part)]);
  const part = zoomed || all;
  if (all.layers && !isComparing) experts ??= await import("./experts.js");
  if (experts && all !== job.all) job.loads = await (await get(`/jobs/${job.id}/expert-loads.json`)).json();
  const isNew = all !== job.all || part !== job.part;
  Object.assign(job, { all, part });
  return isNew;
}

// A zoom in which no job has two logged steps grows to the nearest ones.
function stepsShown(marks) {
  const end = Math.max(...jobs.map(({ all }) => all?.end ?? 0), ...marks.checkpoints);
  const logging = jobs.filter(({ part }) => part?.query && part.end);
  const nearest = logging.every(({ part }) => part.nearest.length) ? logging.flatMap(({ part }) => part.nearest) : [];
  const first = Math.min(range.first ?? 0, ...nearest);
  return { first, last: Math.max(range.last ?? end, first + 1, ...nearest) };
}

// A metric shares a card with its evaluation. On one job's page, all held-out sources share one too,
// whose name ends in a dot: `metrics.eval_loss.wiki` is drawn on `metrics.loss.`
function cardOf(series) {
  // With rewards, an evaluation's loss is minus its reward, and has nothing to do with the training loss.
  if (hasRewards && /^(metrics\.)?eval_loss(\.|$)/.test(series)) return undefined;
  const [, metric] = (!isComparing && series.match(/^metrics\.eval_(\w+)\./)) || [];
  return metric ? `metrics.${metric}.` : series.replace(/^(metrics\.)?eval_/, "$1");
}

function sourceLines(card) {
  const { all, part } = jobs[0];
  const names = Object.keys(all.series).filter((name) => cardOf(name) === card.name).sort();
  const lines = names.map((name, index) => ({
    ...(part.series[name] ?? all.series[name]),
    label: name.replace(/^metrics\.\w+\./, ""),
    tone: index % TONES,
    isEvaluation: true,
  }));
  card.legend.replaceChildren();
  for (const { label, tone } of lines) add(add(card.legend, "li", { className: "text" }), "i", { className: `dots tone${tone}` }).after(label);
  return lines;
}

function draw() {
  const found = jobs.flatMap((job) => Object.keys(job.all?.series ?? {}));
  const names = new Set(found.map(cardOf).filter(Boolean));
  document.getElementById("no-steps").hidden = names.size > 0;
  // Every card is added before any is drawn, since each new one moves the others.
  for (const name of [...Object.keys(measures), ...names]) if (names.has(name) && !cards.has(name)) addCard(name);
  for (const card of cards.values()) {
    card.element.hidden = !names.has(card.name);
    card.isStale = true;
  }
  const bestKey = document.querySelector(".legend li:has(.best)");
  if (bestKey) bestKey.hidden = jobs[0].all?.best === undefined;
  const byLayer = [...cards.values()].find((card) => card.isByLayer);
  if (byLayer) experts.drawLoads(byLayer.element, jobs[0]);
  drawNext();
}

// One chart a task, so that the first shows at once and the page stays quick. Those out of sight wait.
let next;
function drawNext() {
  clearTimeout(next);
  const isInSight = ({ element }) => element.getBoundingClientRect().top < innerHeight + 200;
  const card = [...cards.values()].find((card) => card.isStale && !card.element.hidden && (!card.canvas.ariaLabel || isInSight(card)));
  if (!card) return;
  card.isStale = false;
  const evaluation = card.name.replace(/^(metrics\.)?/, "$1eval_");
  const lines = jobs.flatMap(({ all, part, label }, index) => {
    // A series that is seldom logged may have no step in the zoom, and its line still crosses it.
    const line = (name) => ({ ...(part?.series[name] ?? all?.series[name]), all: all?.series[name] });
    return [
      { ...line(card.name), label: label ?? "training", tone: index },
      { ...(cardOf(evaluation) && line(evaluation)), label: `${label ?? ""} evaluation`.trim(), tone: isComparing ? index : 1, isEvaluation: true },
    ];
  });
  const { restarts = [], checkpoints = [], best } = (isComparing ? null : jobs[0].part) ?? {};
  const marks = { restarts, checkpoints, best: best === undefined ? [] : [best] };
  let shown = lines.filter((line) => line.points);
  if (card.isByLayer) shown = experts.layerLines(jobs[0]);
  else if (card.legend) shown = sourceLines(card);
  // A log scale would hide negative values, a curve of zeros, and the zeros of a reward or a share.
  const values = shown.flatMap(({ points }) => points.map(([, y]) => y));
  const isLog = view.log.checked && !card.isLinear && values.some((y) => y > 0) && !values.some((y) => y < 0);
  card.scaleNote.hidden = isLog === view.log.checked;
  const settings = { ...stepsShown(marks), isLog, smoothing: Number(view.smoothing.value) };
  drawChart(card.canvas, card, shown, marks, settings, zoom);
  next = setTimeout(drawNext, 20);
}

function addCard(name) {
  const isBySource = !isComparing && /^metrics\.\w+\.$/.test(name);
  const title = name.replace("metrics.", "");
  const [, scorer] = (hasRewards && title.match(/^reward_([^.]+)$/)) || [];
  const unlisted = scorer ? { title: `Score from ${scorer}`, isLinear: true } : { title: isBySource ? `Held-out ${title.slice(0, -1)} of each source` : title };
  const measure = measures[name] ?? unlisted;
  const parent = (!measure.above && document.getElementById("more-charts")) || document.getElementById("charts");
  const element = add(parent, "section", { className: name === leading ? "card first" : "card" });
  // Each function's own score comes right after the answers.
  if (scorer && !measures[name] && !isComparing) element.style.order = -1;
  const head = add(element, "div", { className: "controls" });
  add(head, "h2", { className: "text", textContent: measure.title });
  const scaleNote = add(head, "small", { className: "quiet", textContent: "linear scale", hidden: true });
  if (name === leading) {
    const legend = add(head, "ul", { className: "legend end" });
    const keys = isComparing
      ? { solid: "training", dots: "evaluation" }
      : { "solid tone0": "training", "dots tone1": "evaluation", restart: "restart", checkpoint: "checkpoint", best: "best checkpoint" };
    for (const [className, text] of Object.entries(keys)) add(add(legend, "li"), "i", { className }).after(text);
  }
  const isByLayer = name === "expert_imbalance" && !isComparing;
  if (isByLayer) experts.explainLayers(element, head, jobs[0]);
  const canvas = add(add(element, "div", { className: "plot" }), "canvas", { role: "img" });
  const legend = isBySource && add(element, "ul", { className: "legend" });
  cards.set(name, { ...measure, name, element, canvas, isByLayer, legend, scaleNote });
}

function zoom(first = "", last = "") {
  [view.first.value, view.last.value] = [first, last];
  changed();
}

// The address holds the view, so that it can be reloaded and sent to others.
function changed() {
  const address = new URL(location);
  const values = new FormData(form);
  for (const name of ["smoothing", "log", "first", "last"]) {
    if (!values.get(name) || (values.get(name) === "0" && name !== "last")) address.searchParams.delete(name);
    else address.searchParams.set(name, values.get(name));
  }
  history.replaceState(null, "", address);
  readRange();
  draw();
  refreshNow();
}

for (const [name, value] of new URLSearchParams(location.search)) {
  if (name === "log") view.log.checked = true;
  else if (["smoothing", "first", "last"].includes(name)) view[name].value = value;
}
readRange();
const refreshNow = poll(async () => (await Promise.all(jobs.map(load))).includes(true) && draw(), 1000);
view.smoothing.addEventListener("input", draw);
form.addEventListener("change", changed);
form.addEventListener("submit", (event) => event.preventDefault());
whole.addEventListener("click", () => (view.first.focus({ preventScroll: true }), zoom()));
addEventListener("scroll", drawNext, { passive: true });
addEventListener("resize", drawNext);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
