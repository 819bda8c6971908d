// The sweep's cells, and how to name them and their numbers.

const sweep = JSON.parse(document.getElementById("payload").textContent);

const zipToObject = (columns, values) =>
  Object.fromEntries(columns.map((name, i) => [name, values[i]]));
const listDistinct = (values) => [...new Set(values)];
const compareNumbers = (a, b) => a - b;

// `row` holds the columns of results.csv; the other keys come from the payload's details.
const cells = sweep.cells.map((values, index) => ({
  ...sweep.details[index],
  row: zipToObject(sweep.columns, values),
}));
const measuredCells = cells.filter(({ row }) => row.status === "ok");
const cellsByGroup = Map.groupBy(measuredCells, (cell) => cell.group);

const hasVariedValues = (items, column) =>
  items.some(({ row }) => row[column] !== items[0].row[column]);

// Within its group, a cell is named by its variant, and by each of these that is a choice there.
for (const group of cellsByGroup.values()) {
  const [hasBatchSizes, hasMachines] = ["batch_size", "hardware"].map((column) =>
    hasVariedValues(group, column),
  );
  for (const cell of group) {
    cell.variantName = cell.row.variant_label + (hasMachines ? ` on ${cell.row.hardware}` : "");
    cell.batchName = hasBatchSizes ? `, batch ${cell.row.batch_size}` : "";
  }
}

const hasFailedGate = ({ row }) => ["fail", "unclear"].includes(row.quality_gate);
const getCellName = (cell) => cell.variantName + cell.batchName;
const getCellWarning = (cell) => (cell.flags.length ? ` ⚠ ${cell.flags.join(", ")}` : "");

const THREE_DIGITS = new Intl.NumberFormat("en", {
  minimumSignificantDigits: 3,
  maximumSignificantDigits: 3,
});
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

// Ties round to even, as in the figures that Python formats.
const PERCENT = new Intl.NumberFormat("en", {
  style: "percent",
  minimumFractionDigits: 1,
  roundingMode: "halfEven",
});

const createFormatter = (format) => (value) => (value == null ? "" : format(value));
const formatInteger = createFormatter(WHOLE.format);
const formatNumber = createFormatter((value) =>
  (value === 0 || Math.abs(value) >= 100 ? WHOLE : THREE_DIGITS).format(value),
);
const formatRatio = createFormatter((value) => `${value.toFixed(2)}×`);
const formatPercent = createFormatter(PERCENT.format);
const formatPlain = createFormatter((value) =>
  typeof value === "object" ? JSON.stringify(value) : `${value}`,
);

const COLUMN_TITLES = {
  task_score: "Task score",
  concurrency: "Users",
  request_rate: "Request rate",
  latency_ms: "Latency, ms",
  ttft_ms: "First token, ms",
  cost_per_1k_requests: "Cost per 1,000 requests",
  requests_per_s: "Replies a second",
  amortized_requests_per_s: "Replies a second, counting refreshes",
  refresh_s: "Refresh, s",
  batch_size: "Batch",
  prompt_tokens: "Prompt tokens",
  new_tokens: "New tokens",
  tokens_per_s: "Tokens/s",
  speedup: "Speedup",
  confirmed_speedup: "In paired rounds",
  peak_vram_mb: "GPU memory, MB",
  peak_rss_mb: "Memory, MB",
  top1_agreement: "Top-1 agreement",
  quality_gate: "Gate",
  run: "Run",
  model: "Model",
  workload: "Workload",
  workload_label: "Workload",
  variant: "Variant",
  variant_label: "Variant",
  engine: "Engine",
  precision: "Precision",
  threads: "Threads",
  hardware: "Hardware",
  status: "Status",
};
const SHARE_COLUMNS = /top1|_share$|^task_|^(identical_outputs|adapter_kept|acceptance_rate)$/;

const getColumnTitle = (column) => COLUMN_TITLES[column] ?? column;

function formatValue(column, value) {
  if (typeof value !== "number" || sweep.settings.includes(column)) return formatPlain(value);
  if (/speedup|_ratio$/.test(column)) return formatRatio(value);
  if (SHARE_COLUMNS.test(column)) return formatPercent(value);
  return Number.isInteger(value) ? formatInteger(value) : formatNumber(value);
}

// The ends of the 95% interval of `column`, or null where there is none.
function getInterval(row, column) {
  if (column === "speedup") return null;
  const stem = { top1_agreement: "top1", confirmed_speedup: "speedup" }[column] ?? column;
  const ends = [row[`${stem}_low`], row[`${stem}_high`]];
  return ends.some((end) => end == null) ? null : ends;
}

function formatWithInterval(row, column) {
  const ends = getInterval(row, column)?.map((end) => formatValue(column, end));
  return formatValue(column, row[column]) + (ends ? ` (${ends.join(" to ")})` : "");
}

// The cells that differ from `cell` in nothing but the `free` columns.
function getSliceKey(cell, free) {
  const axes = [
    ...["model", "variant", "workload", "engine", "precision", "device", "threads", "speculate"],
    ...["batch_size", "num_beams", "hardware", ...sweep.settings],
    ...(cell.grid ? ["prompt_tokens", "new_tokens"] : []),
  ];
  return JSON.stringify(axes.map((axis) => (free.includes(axis) ? null : cell.row[axis])));
}

// For each cell of `group`, the cells along the `free` columns through it, if there are several.
function listSlices(group, free) {
  const candidates = measuredCells.filter(
    ({ row }) => row.model === group[0]?.row.model && row.workload === group[0].row.workload,
  );
  const slices = Map.groupBy(candidates, (cell) => getSliceKey(cell, free));
  return [...Map.groupBy(group, (cell) => getSliceKey(cell, free))]
    .map(([key, members]) => ({ members, cells: slices.get(key) }))
    .filter((slice) => free.some((column) => hasVariedValues(slice.cells, column)));
}
