// Latency against throughput under load: a line per server, with the limit and each capacity.

const LOAD_METRICS = {
  ttft_p95_ms: "First token, 95th percentile, ms",
  ttft_p99_ms: "First token, 99th percentile, ms",
  ttft_ms: "First token, median, ms",
  tpot_p95_ms: "Time per token, 95th percentile, ms",
  tpot_ms: "Time per token, median, ms",
  latency_p95_ms: "Whole reply, 95th percentile, ms",
  latency_ms: "Whole reply, median, ms",
};

// The points of every cell that differs from `cell` only in its load.
function listLoadPoints(cell) {
  const key = getSliceKey(cell, []);
  const siblings = cell.isSearch ? [cell] : measuredCells.filter((one) => !one.isSearch);
  return siblings
    .filter((one) => one.curve && getSliceKey(one, []) === key)
    .flatMap((one) => one.curve.map((point) => ({ ...point, cell: one })))
    .sort((a, b) => a.load - b.load);
}

function buildLoadPoint(point, column) {
  const { cell } = point;
  return {
    x: point.tokens_per_s,
    y: point[column],
    label: `${point.load}`,
    isHollow: cell.flags.length > 0,
    hasRing: cell.isSearch && point.load === (cell.row.concurrency ?? cell.row.request_rate),
    listLines: () => [
      cell.name,
      `${cell.loadUnit}: ${point.load}, from ${point.requests} requests`,
      `Tokens/s: ${formatNumber(point.tokens_per_s)}`,
      `${LOAD_METRICS[column]}: ${formatNumber(point[column])}`,
      point.violation ?? "Within the limits",
    ],
  };
}

function buildLoadChart(group, column) {
  const shown = selectLeaders(group, MAX_SERIES);
  const limit = group[0].constraints[column];
  return {
    x: { title: "Tokens/s over all requests" },
    y: {
      title: LOAD_METRICS[column],
      limit: { value: limit, name: `Your limit, ${formatValue(column, limit)} ms` },
    },
    series: shown.map((cell) => ({
      name: getCellName(cell),
      styleIndex: getStyleIndex(cell),
      isLine: true,
      points: listLoadPoints(cell).map((point) => buildLoadPoint(point, column)),
    })),
    ringName: "Capacity",
    notes: [
      `Down and to the right is better. The numbers are ${group[0].loadUnit.toLowerCase()}.`,
      group[0].isSearch && "Only a capacity comes from a full run; the other points are rough.",
      describeFlags(shown),
      describeOmitted(shown, group),
    ],
  };
}

function showLoad(group) {
  const loaded = group.filter((cell) => cell.curve);
  const figure = toggleSection("load", loaded.length > 0);
  if (!figure) return;
  const columns = Object.keys(LOAD_METRICS);
  bindSelect(
    figure.querySelector("select"),
    columns,
    (column) => LOAD_METRICS[column],
    columns.find((column) => column in loaded[0].constraints),
    (column) => drawChart(figure, buildLoadChart(loaded, column)),
  );
}
