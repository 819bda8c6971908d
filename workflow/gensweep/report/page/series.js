// Turning cells into a chart's points and series.

const MAX_SERIES = 10;
const TOOLTIP_COLUMNS = [
  ...["task_score", "latency_ms", "ttft_ms", "cost_per_1k_requests", "tokens_per_s", "speedup"],
  ...["confirmed_speedup", "top1_agreement", "quality_gate"],
];

const variantLabels = listDistinct(cells.map(({ row }) => row.variant_label));
const getStyleIndex = ({ row }) => variantLabels.indexOf(row.variant_label);

const buildAxis = (column, limit) => ({
  title: getColumnTitle(column),
  isShare: SHARE_COLUMNS.test(column),
  limit,
});

function listTooltipLines(cell) {
  const { row } = cell;
  const facts = TOOLTIP_COLUMNS.filter((column) => row[column] != null).map(
    (column) => `${getColumnTitle(column)}: ${formatWithInterval(row, column)}`,
  );
  return [cell.name + cell.batchName + getCellWarning(cell), row.workload_label, ...facts];
}

const buildPoint = (cell, xColumn, yColumn) => ({
  x: cell.row[xColumn],
  y: cell.row[yColumn],
  xInterval: getInterval(cell.row, xColumn),
  yInterval: getInterval(cell.row, yColumn),
  isHollow: cell.flags.length > 0,
  listLines: () => listTooltipLines(cell),
});

// The steps through `points`, which are sorted from the best x to the best y.
const listFrontCorners = (points) =>
  points.flatMap((point, i) => (i ? [{ x: point.x, y: points[i - 1].y }, point] : [point]));

// The `limit` fastest of `items`, with the baseline and the recommended cell, in their order.
function selectLeaders(items, limit, listMembers = (cell) => [cell]) {
  const getSpeed = (item) => Math.max(...listMembers(item).map(({ row }) => row.tokens_per_s));
  const fastest = items.toSorted((a, b) => getSpeed(b) - getSpeed(a)).slice(0, limit);
  const hasRole = (item) => listMembers(item).some(({ row }) => row.baseline || row.recommended);
  return items.filter((item) => fastest.includes(item) || hasRole(item));
}

function describeFlags(shownCells) {
  const flags = listDistinct(shownCells.flatMap((cell) => cell.flags));
  return flags.length ? `Hollow shapes and ⚠ mean: ${flags.join(" or ")}.` : "";
}

const describeOmitted = (shown, all) =>
  shown.length < all.length ? `Shows ${shown.length} of ${all.length}; the table has all.` : "";
