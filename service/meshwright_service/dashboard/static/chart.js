// One chart: its lines, the marks of restarts and checkpoints, and dragging across it to zoom.
const LEAST_DRAG = 8;
const MANY_LINES = 16;
Chart.defaults.font.family = "system-ui, sans-serif";
export const USUAL_DIGITS = 4;
const isOrdinary = (value) => value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e15);
const rounded = (value, digits) => Number(value.toPrecision(digits));
export function short(value, digits) {
  if (!isOrdinary(value)) return rounded(value, digits).toExponential();
  return value.toLocaleString("en", { signDisplay: "negative", notation: digits > USUAL_DIGITS ? "standard" : "compact", maximumSignificantDigits: digits });
}
export const color = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();

// A function from 0..1 to the colour that far along these CSS variables, in the present theme.
export function ramp(names) {
  const stops = names.map((name) => color(name).match(/\w\w/g).map((pair) => parseInt(pair, 16)));
  return (share) => {
    const place = Math.min(Math.max(share, 0), 1) * (stops.length - 1);
    const index = Math.min(Math.floor(place), stops.length - 2);
    const channels = stops[index].map((low, channel) => Math.round(low + (stops[index + 1][channel] - low) * (place - index)));
    return `#${channels.map((value) => value.toString(16).padStart(2, "0")).join("")}`;
  };
}

export function drawChart(canvas, measure, lines, marks, view, zoom) {
  const { scale = 1, unit = "" } = measure;
  const asPoints = (pairs) => pairs.map(([x, y]) => ({ x, y: y === null || (view.isLog && y <= 0) ? NaN : y * scale }));
  const datasets = lines.flatMap((line) => {
    const tone = line.color ?? color(`--tone${line.tone}`);
    const style = { label: line.label, borderColor: tone, backgroundColor: tone, borderWidth: lines.length > MANY_LINES ? 1 : 1.75, borderJoinStyle: "round" };
    const data = asPoints(line.points);
    if (line.isEvaluation) return [{ ...style, data, borderDash: [4, 4], borderWidth: 1.25, pointRadius: data.length < 80 ? 3 : 0 }];
    if (!line.means && !view.smoothing) return [{ ...style, data, pointRadius: data.length === 1 ? 3 : 0 }];
    // Behind the smooth line stay the steps themselves, or each column's extremes, so no spike is hidden.
    // Smoothing starts from the whole curve, so that its line is the same in every zoom.
    const source = view.smoothing ? (line.all ?? line) : line;
    const smooth = smoothed(asPoints(source.means ?? source.points), view.smoothing);
    return [
      { ...style, data: smooth, label: `${line.label}, ${view.smoothing ? "smoothed" : "mean"}`, pointRadius: 0 },
      { ...style, data, borderColor: `${tone}66`, borderWidth: 1, pointRadius: 0 },
    ];
  });
  // Chart.js fits the axis to the points in the zoom, and a line may cross that with none.
  const edges = datasets.flatMap(({ data }) => [valueAt(data, view.first), valueAt(data, view.last)]).filter(Number.isFinite);
  let digits = USUAL_DIGITS;
  const axis = { grid: { color: color("--line") }, border: { display: false } };
  const ticks = { color: color("--quiet"), maxRotation: 0, autoSkipPadding: 16, includeBounds: false };
  const options = {
    animation: false,
    parsing: false,
    maintainAspectRatio: false,
    interaction: { mode: measure.isByLayer ? "nearest" : "nearestOfEach", intersect: false },
    scales: {
      x: {
        ...axis,
        type: "linear",
        min: view.first,
        max: view.last,
        afterBuildTicks: roundTicks,
        ticks: { ...ticks, callback: (step) => step.toLocaleString("en") },
      },
      y: {
        ...axis,
        type: view.isLog ? "logarithmic" : "linear",
        beginAtZero: Boolean(measure.fromZero) && !view.isLog,
        ...(edges.length && { suggestedMin: Math.min(...edges), suggestedMax: Math.max(...edges) }),
        afterBuildTicks: (scale) => (digits = digitsFor(scale.ticks.map(({ value }) => value))),
        ticks: { ...ticks, autoSkipPadding: 6, maxTicksLimit: 7, callback: (value) => short(value, digits) + unit },
      },
    },
    plugins: {
      legend: { display: false },
      tooltip: {
        position: "nearest",
        callbacks: {
          title: () => "",
          label: ({ dataset, raw }) => `${dataset.label}: ${short(raw.y, digits > USUAL_DIGITS ? digits + 1 : digits)}${unit} at step ${raw.x.toLocaleString("en")}`,
        },
      },
    },
  };
  const chart = Chart.getChart(canvas) ?? create(canvas, options, zoom);
  Object.assign(chart, { options, marks });
  chart.data.datasets = datasets;
  chart.update();
  const top = ({ points }) => Math.max(...points.map(([, y]) => y));
  const told = measure.isByLayer ? lines.reduce((high, line) => (top(line) > top(high) ? line : high)) : lines[0];
  const which = measure.isByLayer ? `. That is ${told.label}, which goes highest.` : "";
  canvas.ariaLabel = describe(measure.title, unit, digits, asPoints(told.points)) + which;
}

// As many significant digits as it takes to write each tick to a twentieth of the way to its neighbour.
export function digitsFor(values) {
  const gap = (index) => Math.abs(values[index] - values[index ? index - 1 : 1]);
  let digits = USUAL_DIGITS;
  while (digits < 16 && values.some((value, index) => Math.abs(rounded(value, digits) - value) > gap(index) / 20)) digits++;
  return digits;
}

// The height of a line where it passes a step, or NaN.
function valueAt(points, step) {
  const index = points.findIndex(({ x }) => x >= step);
  if (index < 1) return NaN;
  const [left, right] = [points[index - 1], points[index]];
  return left.y + ((right.y - left.y) * (step - left.x)) / (right.x - left.x);
}

// Chart.js would count from the first step shown, which is seldom a round one.
function roundTicks(scale) {
  const least = Math.max((scale.max - scale.min) / Math.max(scale.chart.width / 110, 3), 1);
  const size = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(least))).find((each) => each >= least);
  const first = Math.ceil(scale.min / size);
  const length = Math.floor(scale.max / size) - first + 1;
  scale.ticks = Array.from({ length }, (_, index) => ({ value: (first + index) * size }));
}

// An exponential mean, corrected for its start as TensorBoard's is.
function smoothed(points, weight) {
  let [sum, total] = [0, 0];
  return points.map(({ x, y }) => {
    if (Number.isNaN(y)) return { x, y };
    [sum, total] = [sum * weight + y, total * weight + 1];
    return { x, y: sum / total };
  });
}

function describe(title, unit, digits, points) {
  const finite = points.filter(({ y }) => !Number.isNaN(y));
  if (!finite.length) return `${title} by step: nothing to draw`;
  const at = ({ x, y }) => `${short(y, digits)}${unit} at step ${x.toLocaleString("en")}`;
  const highest = finite.reduce((high, point) => (point.y > high.y ? point : high));
  return `${title} by step: from ${at(finite[0])} to ${at(finite.at(-1))}, and highest ${at(highest)}`;
}

function create(canvas, options, zoom) {
  const chart = new Chart(canvas, { type: "line", data: { datasets: [] }, options, plugins: [overlay] });
  const inside = (event) => Math.min(Math.max(event.offsetX, chart.chartArea.left), chart.chartArea.right);
  const drag = (ends) => Object.assign(chart, { drag: ends }).draw();
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    drag([inside(event), inside(event)]);
  });
  canvas.addEventListener("pointermove", (event) => chart.drag && drag([chart.drag[0], inside(event)]));
  canvas.addEventListener("pointercancel", () => drag(null));
  canvas.addEventListener("pointerup", () => {
    const [left, right] = chart.drag?.sort((a, b) => a - b) ?? [0, 0];
    drag(null);
    const step = (pixel) => chart.scales.x.getValueForPixel(pixel);
    if (right - left >= LEAST_DRAG) zoom(Math.max(Math.floor(step(left)), 0), Math.ceil(step(right)));
  });
  canvas.addEventListener("dblclick", () => zoom());
  return chart;
}

// Lines have their points at different steps, which none of the built-in modes allows for.
Chart.Interaction.modes.nearestOfEach = (chart, event) =>
  chart.getSortedVisibleDatasetMetas().flatMap(({ data, index: datasetIndex }) => {
    const distance = (point) => (point.skip ? Infinity : Math.abs(point.x - event.x) + Math.abs(point.y - event.y) / 50);
    const element = data.reduce((best, point) => (distance(point) < distance(best) ? point : best), data[0]);
    return element && distance(element) < 80 ? [{ element, datasetIndex, index: data.indexOf(element) }] : [];
  });

const overlay = {
  id: "overlay",
  beforeDatasetsDraw({ ctx, chartArea: { top, bottom, left, right }, scales: { x }, marks, drag }) {
    const pixels = (steps) => steps.map((step) => x.getPixelForValue(step)).filter((pixel) => pixel >= left - 1 && pixel <= right + 1);
    ctx.save();
    ctx.fillStyle = color("--good");
    for (const pixel of pixels(marks?.checkpoints ?? [])) ctx.fill(new Path2D(`M${pixel} ${bottom - 8} l5 8 h-10 z`));
    ctx.strokeStyle = color("--good");
    for (const pixel of pixels(marks?.best ?? [])) ctx.stroke(new Path2D(`M${pixel} ${top} V${bottom}`));
    ctx.strokeStyle = color("--bad");
    ctx.setLineDash([3, 3]);
    for (const pixel of pixels(marks?.restarts ?? [])) ctx.stroke(new Path2D(`M${pixel} ${top} V${bottom}`));
    ctx.fillStyle = `${color("--accent")}22`;
    if (drag) ctx.fillRect(drag[0], top, drag[1] - drag[0], bottom - top);
    ctx.restore();
  },
};
