// The table of all cells, which sorts and filters. A row opens to every column.

const ROWS_PER_PAGE = 25;
const FIGURE_COLUMNS = [
  ...["task_score", "concurrency", "request_rate", "latency_ms", "ttft_ms", "cost_per_1k_requests"],
  ...["tokens_per_s", "speedup", "peak_vram_mb", "peak_rss_mb", "top1_agreement", "quality_gate"],
];
const FILTER_COLUMNS = [
  ...["run", "model", "workload", "variant", "engine", "precision", "threads", "batch_size"],
  ...["hardware", "quality_gate", "status"],
];
const NATURAL = new Intl.Collator("en", { numeric: true });

const table = {
  section: document.getElementById("cells"),
  filters: new Map(), // the value that is selected for a column
  sortColumn: null,
  sortSign: 1,
};
const getTablePart = (selector) => table.section.querySelector(selector);
const numericColumns = new Set(
  sweep.columns.filter((column) =>
    cells.every(({ row }) => row[column] == null || typeof row[column] === "number"),
  ),
);
const mainColumns = [
  ...["model"].filter((column) => hasVariedValues(cells, column)),
  ...["workload_label", "variant_label"],
  ...["batch_size"].filter((column) => hasVariedValues(cells, column)),
  ...FIGURE_COLUMNS.filter((column) => sweep.columns.includes(column)),
];
const hasMachines = hasVariedValues(measuredCells, "hardware");

// Blanks go last in both directions.
function compareCells(a, b) {
  const [x, y] = [a.row[table.sortColumn], b.row[table.sortColumn]];
  if (x == null || y == null) return (x == null) - (y == null);
  const isNumeric = numericColumns.has(table.sortColumn);
  return table.sortSign * (isNumeric ? x - y : NATURAL.compare(formatPlain(x), formatPlain(y)));
}

function sortTable(column, sign) {
  Object.assign(table, { sortColumn: column, sortSign: sign });
  getTablePart(".sort").value = column ? `${sign} ${column}` : "";
  showTable();
}

function createHeaderCell(column) {
  const isSorted = table.sortColumn === column;
  function onclick() {
    sortTable(column, isSorted ? -table.sortSign : numericColumns.has(column) ? -1 : 1);
    getTablePart("th[aria-sort] button").focus({ preventScroll: true });
  }
  const title = `${column}: ${sweep.meanings[column] ?? "a setting"}`;
  const ariaSort = isSorted ? (table.sortSign > 0 ? "ascending" : "descending") : null;
  return createElement(
    "th",
    { className: numericColumns.has(column) ? "numeric" : "", ariaSort },
    createElement("button", { onclick, title }, getColumnTitle(column)),
  );
}

function createDetailRow(cell, columnCount) {
  const facts = sweep.columns
    .filter((column) => cell.row[column] != null)
    .map((column) =>
      createElement(
        "div",
        { title: sweep.meanings[column] ?? "" },
        createElement("dt", {}, column),
        createElement("dd", {}, formatValue(column, cell.row[column])),
      ),
    );
  const field = createElement(
    "td",
    { className: "wide", colSpan: columnCount },
    ...(cell.row.status === "ok" ? [createShipBlock(cell)] : []),
    createElement("dl", { className: "every-column" }, ...facts),
  );
  return createElement("tr", { className: "detail" }, field);
}

function createVariantField(cell, columnCount) {
  const { row } = cell;
  const button = createElement("button", { ariaExpanded: "false" }, row.variant_label);
  button.onclick = () => {
    const wasOpen = button.ariaExpanded === "true";
    button.ariaExpanded = `${!wasOpen}`;
    if (wasOpen) button.closest("tr").nextSibling.remove();
    else button.closest("tr").after(createDetailRow(cell, columnCount));
  };
  const remarks = [hasMachines && row.hardware, row.why_not].filter(Boolean);
  return createElement(
    "td",
    { className: "wide" },
    button,
    ...listBadges(cell).flatMap((parts) => [" ", createBadge(...parts)]),
    ...remarks.map((remark) => createElement("small", {}, remark)),
  );
}

function createTableRow(cell, columns) {
  const fields = columns.map((column) => {
    if (column === "variant_label") return createVariantField(cell, columns.length);
    const isName = ["model", "workload_label"].includes(column);
    const className = isName ? "name" : numericColumns.has(column) ? "numeric" : "";
    const field = createElement("td", { className }, formatValue(column, cell.row[column]));
    field.dataset.title = getColumnTitle(column);
    return field;
  });
  return createElement("tr", { className: cell.row.recommended ? "recommended" : "" }, ...fields);
}

function listMatchingCells() {
  const predicates = [
    ...[...table.filters].map(
      ([column, value]) =>
        (cell) =>
          cell.row[column] === value,
    ),
    ...parseFilter(getTablePart("[type=search]").value),
  ];
  return cells.filter((cell) => predicates.every((isMatch) => isMatch(cell)));
}

function showTable() {
  let shown = [];
  try {
    shown = listMatchingCells();
    const counts = [shown.length, cells.length].map(formatInteger).join(" of ");
    getTablePart(".tally").textContent = `${counts} cells. A variant's name opens every column.`;
  } catch (error) {
    if (!(error instanceof FilterError)) throw error;
    getTablePart(".tally").textContent = error.message;
  }
  if (table.sortColumn) shown.sort(compareCells);
  const columns = listDistinct([...mainColumns, table.sortColumn ?? mainColumns[0]]);
  getTablePart("thead").replaceChildren(createElement("tr", {}, ...columns.map(createHeaderCell)));
  paginate(table.section, shown, ROWS_PER_PAGE, (page) => {
    getTablePart("tbody").replaceChildren(...page.map((cell) => createTableRow(cell, columns)));
    fitTable(getTablePart(".fit"));
  });
}

function createColumnFilter(column) {
  const values = listDistinct(cells.map(({ row }) => row[column]))
    .filter((value) => value != null)
    .sort(NATURAL.compare);
  if (values.length < 2) return [];
  const options = ["All", ...values].map((value) => new Option(value));
  const select = createElement("select", { name: column }, ...options);
  select.onchange = () => {
    if (select.selectedIndex) table.filters.set(column, values[select.selectedIndex - 1]);
    else table.filters.delete(column);
    showTable();
  };
  return [createElement("label", {}, getColumnTitle(column), select)];
}

function bindTableControls() {
  getTablePart(".filters").append(...FILTER_COLUMNS.flatMap(createColumnFilter));
  getTablePart("[type=search]").oninput = showTable;
  const options = listDistinct([...mainColumns, ...numericColumns]).flatMap((column) => [
    new Option(`${getColumnTitle(column)} ▲`, `1 ${column}`),
    new Option(`${getColumnTitle(column)} ▼`, `-1 ${column}`),
  ]);
  const select = getTablePart(".sort");
  select.append(new Option("The sweep's order", ""), ...options);
  select.onchange = () => {
    const [, sign, column] = select.value.match(/^(\S+) (.*)$/) ?? [];
    sortTable(column, Number(sign));
  };
}
