// Scatter and line charts, in SVG. Coordinates are percentages and names are HTML text, so a chart
// fits any screen or paper without being drawn again, and no name is cut short.

const COLOUR_COUNT = 7; // --series-0 and up, in report.css
const SHAPES = [
  "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
  "M-4.5-4.5h9v9h-9z",
  "M0-6.5L6.5 0L0 6.5L-6.5 0z",
  "M0-6L6 5H-6z",
  "M0 6L6-5H-6z",
  "M-2-6h4v4h4v4h-4v4h-4v-4h-4v-4h4z",
  "M6 0L-5 6V-6z",
  "M-6 0L5 6V-6z",
];
const MAX_TICK_STEPS = 5;
const TICK_FORMATS = {
  plain: new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 }),
  percent: new Intl.NumberFormat("en", { style: "percent", maximumFractionDigits: 2 }),
};

function createSvg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// A linear scale over `values`, with round ticks. An axis of shares need not start at zero.
function buildScale(axis, values, isVertical) {
  const all = [...values, axis.limit?.value].filter(Number.isFinite);
  const largest = all.reduce((a, b) => Math.max(a, b), 0) || 1;
  const smallest = axis.isShare ? all.reduce((a, b) => Math.min(a, b), largest) : 0;
  const minStep = Math.max(largest - smallest, axis.isShare ? 0.01 : 0) / MAX_TICK_STEPS;
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = magnitude * [1, 2, 2.5, 5, 10].find((factor) => factor * magnitude >= minStep);
  const last = Math.ceil(largest / step - 1e-9);
  const first = Math.min(Math.floor(smallest / step + 1e-9), last - 1);
  return {
    ticks: Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step),
    formatTick: TICK_FORMATS[axis.isShare ? "percent" : "plain"].format,
    locate(value) {
      const share = (value / step - first) / (last - first);
      return `${(100 * (isVertical ? 1 - share : share)).toFixed(3)}%`;
    },
  };
}

// No two series of a chart share both colour and shape, nor a colour while one is unused.
// A series keeps its `styleIndex` where it can, so that a variant looks alike in every chart.
function assignStyles(series) {
  const usedStyles = new Set();
  const usedColours = new Set();
  return series.map(({ styleIndex, isMuted }, position) => {
    if (isMuted) return { colour: "var(--neutral)", shape: "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0" };
    if (usedColours.size === COLOUR_COUNT) usedColours.clear();
    let index = styleIndex ?? position;
    const getKey = () => index % (COLOUR_COUNT * SHAPES.length);
    while (usedStyles.has(getKey()) || usedColours.has(index % COLOUR_COUNT)) index += 1;
    usedStyles.add(getKey());
    usedColours.add(index % COLOUR_COUNT);
    return {
      colour: `var(--series-${index % COLOUR_COUNT})`,
      shape: SHAPES[index % SHAPES.length],
    };
  });
}

const createMarker = (style, isHollow) =>
  createSvg("path", { d: style.shape, class: isHollow ? "marker hollow" : "marker" });
const createRing = () => createSvg("circle", { r: 11, class: "ring" });
const createKeyLine = (kind) => createSvg("line", { x1: -12, x2: 12, class: kind });

function createLegendEntry(name, symbol, colour = "") {
  const key = createSvg("svg", { viewBox: "-12 -12 24 24", style: `color: ${colour}` }, symbol);
  return createElement("li", {}, key, name);
}

// `chart` has:
//   x, y: {title, isShare, limit: {value, name}}
//   series: [{name, isLine, isMuted, styleIndex, points}]
//   front: the corners of a Pareto front, as points; ringName: what a ring means
// A point has x, y and listLines, and may have xInterval, yInterval, label, isHollow and hasRing.
function createPlot(chart) {
  const series = chart.series
    .map((one) => ({ ...one, points: one.points.filter(({ x, y }) => x != null && y != null) }))
    .filter((one) => one.points.length);
  const points = series.flatMap((one) => one.points);
  const [x, y] = ["x", "y"].map((key) => {
    const values = points.flatMap((point) => [point[key], ...(point[`${key}Interval`] ?? [])]);
    return buildScale(chart[key], values, key === "y");
  });
  const createLine = (kind, [x1, x2], [y1, y2]) =>
    createSvg("line", {
      class: kind,
      ...{ x1: x.locate(x1), x2: x.locate(x2), y1: y.locate(y1), y2: y.locate(y2) },
    });
  const createPath = (kind, path) =>
    path.slice(1).map((to, i) => createLine(kind, [path[i].x, to.x], [path[i].y, to.y]));
  const createVertical = (kind, value) =>
    createLine(kind, [value, value], [y.ticks[0], y.ticks.at(-1)]);
  const createHorizontal = (kind, value) =>
    createLine(kind, [x.ticks[0], x.ticks.at(-1)], [value, value]);

  function createPoint(point, style) {
    const position = { x: x.locate(point.x), y: y.locate(point.y) };
    const node = createSvg(
      "svg",
      { ...position, class: "point", "data-x": point.x, "data-y": point.y },
      createMarker(style, point.isHollow),
      ...(point.hasRing ? [createRing()] : []),
      ...(point.label ? [createSvg("text", { y: point.hasRing ? -15 : -10 }, point.label)] : []),
    );
    return attachTooltip(node, point.listLines);
  }

  const createIntervals = (point) => [
    ...(point.xInterval ? [createLine("interval", point.xInterval, [point.y, point.y])] : []),
    ...(point.yInterval ? [createLine("interval", [point.x, point.x], point.yInterval)] : []),
  ];
  const styles = assignStyles(series);
  const legend = series.map(({ name }, i) =>
    createLegendEntry(name, createMarker(styles[i]), styles[i].colour),
  );
  const guides = [];
  for (const [{ limit }, createRule] of [
    [chart.x, createVertical],
    [chart.y, createHorizontal],
  ]) {
    if (limit?.value == null) continue;
    guides.push(createRule("limit", limit.value));
    legend.push(createLegendEntry(limit.name, createKeyLine("limit")));
  }
  if (chart.front?.length > 1) {
    guides.push(...createPath("front", chart.front));
    legend.push(
      createLegendEntry("Pareto front: nothing is better on both axes", createKeyLine("front")),
    );
  }
  if (points.some((point) => point.hasRing))
    legend.push(createLegendEntry(chart.ringName, createRing()));

  const plot = createSvg(
    "svg",
    { class: "plot", role: "img", "aria-label": `${chart.y.title} against ${chart.x.title}` },
    ...x.ticks.flatMap((tick) => [
      createVertical("grid", tick),
      createSvg("text", { x: x.locate(tick), y: "100%", dy: 22 }, x.formatTick(tick)),
    ]),
    ...y.ticks.flatMap((tick) => [
      createHorizontal("grid", tick),
      createSvg("text", { x: -9, y: y.locate(tick), dy: 4, class: "end" }, y.formatTick(tick)),
    ]),
    ...guides,
    ...series.map((one, i) =>
      createSvg(
        "g",
        { "data-series": one.name, style: `color: ${styles[i].colour}` },
        ...(one.isLine ? createPath("line", one.points) : []),
        ...one.points.flatMap(createIntervals),
        ...one.points.map((point) => createPoint(point, styles[i])),
      ),
    ),
  );
  return [
    createElement("ul", { className: "legend" }, ...legend),
    createElement("p", { className: "muted" }, `↑ ${chart.y.title}`),
    createElement("div", { className: "frame" }, plot),
    createElement("p", { className: "muted x-title" }, `${chart.x.title} →`),
  ];
}

function fillFigure(figure, nodes, notes) {
  figure.querySelector(".content").replaceChildren(...nodes);
  figure.querySelector("figcaption").textContent = notes.filter(Boolean).join(" ");
  figure.querySelectorAll(".plot").forEach(hideOverlappingLabels);
}

const drawChart = (figure, chart) => fillFigure(figure, createPlot(chart), chart.notes);
