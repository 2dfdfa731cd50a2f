// The curves of the loss and of a task's own metrics. It asks only for what it has not seen.
import { get, poll } from "./poll.js";

const chart = document.getElementById("curve");
const metrics = document.getElementById("metrics");
const metricCharts = new Map();
const points = [];
let cursor = 0;

function apply(change) {
  // A change with no loss is an attempt that went back to that step.
  const isPoint = "loss" in change;
  while (points.length && points.at(-1).step > change.step - (isPoint ? 1 : 0)) points.pop();
  if (isPoint) points.push(change);
}

function draw() {
  document.getElementById("no-steps").hidden = points.length > 0;
  chart.hidden = points.length === 0;
  const names = new Set(points.flatMap((point) => Object.keys(point.metrics ?? {})));
  metrics.hidden = names.size === 0;
  if (chart.hidden) return;
  plot(chart, (point) => point.loss, (point) => point.eval);
  // Every card is added before any is drawn, since each new one narrows the others.
  for (const name of names) addChart(name.replace(/^eval_/, ""));
  for (const [name, element] of metricCharts) {
    plot(element, (point) => point.metrics?.[name], (point) => point.metrics?.[`eval_${name}`]);
  }
}

function addChart(name) {
  if (metricCharts.has(name)) return;
  const add = (parent, tag, values) => parent.appendChild(Object.assign(document.createElement(tag), values));
  const card = add(metrics, "section", { className: "card" });
  add(card, "h2", { className: "text", textContent: name });
  metricCharts.set(name, add(card, "div", { role: "img", ariaLabel: `${name} by step` }));
}

function plot(element, training, evaluation) {
  const color = (name) => getComputedStyle(element).getPropertyValue(name);
  const trace = (name, value, among, mode, variable) => ({
    name,
    mode,
    x: among.map((point) => point.step),
    y: among.map((point) => value(point) ?? null),
    line: { color: color(variable), width: 2 },
    hovertemplate: "%{y:.4f}",
  });
  const axis = { gridcolor: color("--line"), zeroline: false, automargin: true };
  Plotly.react(
    element,
    [
      trace("training", training, points, points.length > 1 ? "lines" : "markers", "--accent"),
      trace("evaluation", evaluation, points.filter((point) => evaluation(point) != null), "lines+markers", "--second"),
    ],
    {
      uirevision: "keep the zoom",
      margin: { l: 10, r: 10, t: 10, b: 10 },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { color: color("--quiet"), family: "system-ui, sans-serif" },
      hovermode: "x unified",
      hoverlabel: { bgcolor: color("--card") },
      legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
      xaxis: { ...axis, title: { text: "step" } },
      yaxis: { ...axis },
    },
    { responsive: true, displayModeBar: false },
  );
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);

poll(async () => {
  for (let more = true; more; ) {
    const news = await (await get(`${chart.dataset.source}?cursor=${cursor}`)).json();
    ({ cursor, more } = news);
    news.changes.forEach(apply);
    if (news.changes.length) draw();
  }
});
