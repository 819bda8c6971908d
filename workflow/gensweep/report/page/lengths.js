// One variant's figures over prompt and output lengths, as a shaded table.

const LENGTH_AXES = ["prompt_tokens", "new_tokens"];
const HEAT_COLUMNS = [
  "tokens_per_s",
  "speedup",
  "ttft_ms",
  "latency_ms",
  "peak_vram_mb",
  "peak_rss_mb",
];

function drawHeatMap(figure, gridCells, column) {
  const [promptLengths, outputLengths] = LENGTH_AXES.map((axis) =>
    listDistinct(gridCells.map(({ row }) => row[axis])).sort(compareNumbers),
  );
  const largest = Math.max(...gridCells.map(({ row }) => row[column] ?? 0));
  const createHeader = (text, properties = {}) => createElement("th", properties, text);

  function createField(promptLength, outputLength) {
    const cell = gridCells.find(
      ({ row }) => row.prompt_tokens === promptLength && row.new_tokens === outputLength,
    );
    const value = cell?.row[column];
    if (value == null) return createElement("td");
    const field = createElement(
      "td",
      { className: "shaded", style: `--share: ${(100 * value) / largest}%` },
      formatValue(column, value) + (cell.flags.length ? " ⚠" : ""),
    );
    field.dataset.title = `${formatInteger(promptLength)} prompt tokens`;
    return attachTooltip(field, () => listTooltipLines(cell));
  }

  const header = createElement(
    "thead",
    {},
    createElement(
      "tr",
      {},
      createHeader(""),
      createHeader("Prompt tokens", { colSpan: promptLengths.length }),
    ),
    createElement(
      "tr",
      {},
      createHeader(""),
      ...promptLengths.map((n) => createHeader(formatInteger(n))),
    ),
  );
  const rows = outputLengths.map((outputLength) =>
    createElement(
      "tr",
      {},
      createHeader(`${formatInteger(outputLength)} new tokens`),
      ...promptLengths.map((promptLength) => createField(promptLength, outputLength)),
    ),
  );
  const grid = createElement("table", {}, header, createElement("tbody", {}, ...rows));
  const container = createElement("div", { className: "fit heat" }, grid);
  const colourBar = createElement(
    "p",
    { className: "colour-bar muted" },
    createElement("b", {}, getColumnTitle(column)),
    "0",
    createElement("span"),
    formatValue(column, largest),
  );
  const hasGaps = gridCells.length < promptLengths.length * outputLengths.length;
  fillFigure(
    figure,
    [container, colourBar],
    [hasGaps && "Gaps were not measured.", describeFlags(gridCells)],
  );
  fitTable(container);
}

function showLengthGrid(group) {
  const { figure, slices } = toggleAxisFigure("lengths", group, LENGTH_AXES);
  if (!figure) return;
  let chosenColumn = HEAT_COLUMNS[0];
  const grids = new Map(slices.map((slice) => [slice.members[0], slice.cells]));
  bindCellSelect(figure, [...grids.keys()], (cell) => {
    const gridCells = grids.get(cell);
    const columns = HEAT_COLUMNS.filter((name) => gridCells.some(({ row }) => row[name] != null));
    bindSelect(figure.querySelector(".metric"), columns, getColumnTitle, chosenColumn, (column) => {
      chosenColumn = column;
      drawHeatMap(figure, gridCells, column);
    });
  });
}
