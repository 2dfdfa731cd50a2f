// A sweep's plots: each run's score against each key. The page's live part carries what they show.
import { USUAL_DIGITS, color, digitsFor, short } from "./chart.js";

const MOST_NAMED_VALUES = 8;
const LONGEST_TICK = 18;
const MARGIN = 0.06;
const source = document.getElementById("scores");
const canvases = [...document.querySelectorAll("#plots canvas")];
let drawn;

function draw() {
  const { scale, runs, axes } = JSON.parse((drawn = source.dataset.plots));
  document.getElementById("plots").hidden = !runs.length;
  if (runs.length) axes.forEach((axis, index) => plot(canvases[index], axis, runs, scale));
}

function plot(canvas, axis, runs, scale) {
  const isCategory = axis.scale === "category";
  const valueAt = (place) => (isCategory ? axis.values[place] : String(place));
  const points = runs.map((run, index) => ({ x: axis.places[index], y: run.score, run }));
  const style = (tone, isFilled) => ({ borderColor: color(tone), backgroundColor: isFilled ? color(tone) : "transparent", borderWidth: 1.5, pointRadius: 4, pointHoverRadius: 6, pointHitRadius: 6 });
  const [best, ...others] = points;
  const datasets = [
    { label: "best", data: [best], ...style("--good", true), pointStyle: "rectRot", pointRadius: 7, pointHoverRadius: 9 },
    { label: "finished", data: others.filter(({ run }) => run.finished), ...style("--tone0", true) },
    { label: "unfinished", data: others.filter(({ run }) => !run.finished), ...style("--quiet", false) },
  ];
  const x = isCategory ? categories(axis.values) : numbers(axis.scale, axis.values, axis.values.length <= MOST_NAMED_VALUES);
  const y = numbers(scale, runs.map(({ score }) => score), false);
  const options = {
    animation: false,
    maintainAspectRatio: false,
    interaction: { mode: "nearest", intersect: true },
    scales: { x, y: { ...y, ticks: { ...y.ticks, maxTicksLimit: 11, autoSkipPadding: 6 }, title: { display: true, text: source.dataset.score + (scale === "logarithmic" ? ", log scale" : ""), color: color("--quiet") } } },
    onHover: (_, found) => (canvas.style.cursor = found.length ? "pointer" : "default"),
    // A finger has no other way to the tooltip than a tap.
    onClick: ({ native }, [found]) => found && native.pointerType !== "touch" && location.assign(`/jobs/${datasets[found.datasetIndex].data[found.index].run.id}`),
    plugins: {
      legend: { display: false },
      tooltip: { callbacks: { title: () => "", label: ({ raw }) => `${valueAt(raw.x)}: ${short(raw.y, USUAL_DIGITS + 1)} after ${raw.run.step.toLocaleString("en")} steps` } },
    },
  };
  const chart = Chart.getChart(canvas) ?? new Chart(canvas, { type: "scatter", data: { datasets: [] }, options });
  chart.options = options;
  chart.data.datasets = datasets;
  chart.update();
  canvas.ariaLabel = `${source.dataset.score} by ${axis.key}: lowest ${short(best.y, USUAL_DIGITS)} at ${valueAt(best.x)}`;
}

function axisWith(callback) {
  const ticks = { color: color("--quiet"), maxRotation: 0, autoSkipPadding: 12, maxTicksLimit: MOST_NAMED_VALUES, includeBounds: false, callback };
  return { grid: { color: color("--line") }, border: { display: false }, ticks };
}

function categories(names) {
  const cut = (name) => (name.length > LONGEST_TICK ? `${name.slice(0, 6)}…${name.slice(7 - LONGEST_TICK)}` : name);
  const afterBuildTicks = (scale) => (scale.ticks = names.map((_, value) => ({ value })));
  const axis = axisWith((place) => cut(names[place]));
  return { ...axis, ticks: { ...axis.ticks, maxRotation: 45, maxTicksLimit: 20 }, type: "linear", min: -0.5, max: names.length - 0.5, afterBuildTicks };
}

// With `namesEach`, the ticks are the values themselves. A margin keeps the outermost points whole.
function numbers(type, values, namesEach) {
  const isLog = type === "logarithmic";
  const [to, from] = isLog ? [Math.log10, (power) => 10 ** power] : [Number, Number];
  const [low, high] = [to(Math.min(...values)), to(Math.max(...values))];
  const margin = MARGIN * (high - low || Math.abs(low) || 1);
  const [min, max] = [from(low - margin), from(high + margin)];
  let digits = USUAL_DIGITS;
  const afterBuildTicks = (scale) => {
    if (namesEach) scale.ticks = values.map((value) => ({ value }));
    else if (isLog) scale.ticks = roundFactors(min, max).map((value) => ({ value }));
    if (!isLog) digits = digitsFor(scale.ticks.map(({ value }) => value));
  };
  // Powers of ten read best when all are written alike.
  const isSmall = isLog && min < 1e-3;
  const text = (value) => (isSmall ? Number(value.toPrecision(digits)).toExponential().replace("e+0", "").replace("+", "") : written(value, digits));
  return { ...axisWith(text), type, min, max, afterBuildTicks };
}

// A width of 1,024 is not 1.024K.
const written = (value, digits) => (Number.isInteger(value) && Math.abs(value) < 1e6 ? value.toLocaleString("en") : short(value, digits));

// Chart.js would put up to nine ticks between two powers of ten, and skip them unevenly.
function roundFactors(min, max) {
  const [first, last] = [Math.floor(Math.log10(min)), Math.ceil(Math.log10(max))];
  const factors = max / min > 1000 ? [1] : max / min > 30 ? [1, 3] : [1, 2, 5];
  const powers = Array.from({ length: last - first + 1 }, (_, index) => first + index);
  return powers.flatMap((power) => factors.map((factor) => Number(`${factor}e${power}`))).filter((value) => value >= min && value <= max);
}

draw();
addEventListener("refreshed", () => source.dataset.plots !== drawn && draw());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
