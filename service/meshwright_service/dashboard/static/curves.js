// The curves of one job, or of several on the same charts. All charts share one zoom.
import { drawChart } from "./chart.js";
import { get, poll } from "./poll.js";

const MEASURES = {
  loss: { title: "Loss" },
  gradient_norm: { title: "Gradient norm" },
  learning_rate: { title: "Learning rate", fromZero: true },
  tokens_per_second: { title: "Tokens a second", fromZero: true },
  mfu: { title: "MFU", scale: 100, unit: "%", fromZero: true },
  step_seconds: { title: "Step time", unit: " s", fromZero: true },
  memory_bytes: { title: "Memory on a device", scale: 2 ** -30, unit: " GiB", fromZero: true },
};
const jobs = [...document.querySelectorAll("[data-job]")].map(({ dataset }) => ({ id: dataset.job, name: dataset.name }));
const isComparing = jobs[0].name !== undefined;
const form = document.getElementById("view");
const view = form.elements;
const whole = document.getElementById("whole");
const cards = new Map();

const stepIn = (input) => (/^\d{1,15}$/.test(input.value) ? Number(input.value) : undefined);
function range() {
  const [first, last] = [stepIn(view.first), stepIn(view.last)];
  return { first, last: last > (first ?? 0) ? last : undefined };
}

async function load(job) {
  const wanted = Object.entries(range()).filter(([, step]) => step !== undefined);
  const query = String(new URLSearchParams(wanted));
  const response = await get(`/jobs/${job.id}/curves?${query}&seen=${job.query === query ? job.version : -1}`);
  if (response.status !== 204) Object.assign(job, await response.json(), { query });
  return response.status !== 204;
}

function draw() {
  const found = jobs.flatMap((job) => Object.keys(job.series ?? {}));
  const names = new Set(found.map((name) => name.replace(/^(metrics\.)?eval_/, "$1")));
  document.getElementById("no-steps").hidden = names.size > 0;
  // Every card is added before any is drawn, since each new one moves the others.
  for (const name of [...Object.keys(MEASURES), ...names]) if (names.has(name) && !cards.has(name)) addCard(name);
  for (const card of cards.values()) {
    card.element.hidden = !names.has(card.name);
    card.isStale = true;
  }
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
  const lines = jobs.flatMap(({ series = {}, name }, index) => [
    { ...series[card.name], label: name ?? "training", tone: index },
    { ...series[evaluation], label: `${name ?? ""} evaluation`.trim(), tone: isComparing ? index : 1, isEvaluation: true },
  ]);
  const marks = isComparing ? { restarts: [], checkpoints: [] } : jobs[0];
  const end = Math.max(...jobs.map((job) => job.end ?? 0), ...marks.checkpoints);
  const { first = 0, last = Math.max(end, first + 1) } = range();
  const settings = { first, last, isLog: view.log.checked, smoothing: Number(view.smoothing.value) };
  drawChart(card.canvas, card, lines.filter((line) => line.points), marks, settings, zoom);
  next = setTimeout(drawNext, 20);
}

function addCard(name) {
  const add = (parent, tag, values) => parent.appendChild(Object.assign(document.createElement(tag), values));
  const measure = MEASURES[name] ?? { title: name.replace("metrics.", "") };
  const element = add(document.getElementById("charts"), "section", { className: name === "loss" ? "card first" : "card" });
  const head = add(element, "div", { className: "controls" });
  add(head, "h2", { className: "text", textContent: measure.title });
  if (name === "loss") {
    const legend = add(head, "ul", { className: "legend end" });
    const keys = isComparing
      ? { solid: "training", dots: "evaluation" }
      : { "solid tone0": "training", "dots tone1": "evaluation", restart: "restart", checkpoint: "checkpoint" };
    for (const [className, text] of Object.entries(keys)) add(add(legend, "li"), "i", { className }).after(text);
  }
  const canvas = add(add(element, "div", { className: "plot" }), "canvas", { role: "img" });
  cards.set(name, { ...measure, name, element, canvas });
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
    if (["", "0", null].includes(values.get(name))) address.searchParams.delete(name);
    else address.searchParams.set(name, values.get(name));
  }
  history.replaceState(null, "", address);
  whole.disabled = !view.first.value && !view.last.value;
  draw();
  refreshNow();
}

for (const [name, value] of new URLSearchParams(location.search)) {
  if (name === "log") view.log.checked = true;
  else if (["smoothing", "first", "last"].includes(name)) view[name].value = value;
}
whole.disabled = !view.first.value && !view.last.value;
const refreshNow = poll(async () => (await Promise.all(jobs.map(load))).includes(true) && draw(), 1000);
view.smoothing.addEventListener("input", draw);
form.addEventListener("change", changed);
form.addEventListener("submit", (event) => event.preventDefault());
whole.addEventListener("click", () => (view.first.focus({ preventScroll: true }), zoom()));
addEventListener("scroll", drawNext, { passive: true });
addEventListener("resize", drawNext);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
