// The charts that follow the chosen workload's cells along an axis of the sweep.

const LINE_CHARTS = [
  {
    id: "first-token",
    along: "prompt_tokens",
    x: "prompt_tokens",
    y: "ttft_ms",
    note: "Lower is better.",
  },
  {
    id: "batching",
    along: "batch_size",
    x: "latency_ms",
    y: "tokens_per_s",
    note: "Up and to the left is better. The numbers are batch sizes.",
  },
  {
    id: "threading",
    along: "threads",
    x: "latency_ms",
    y: "tokens_per_s",
    note: "Up and to the left is better. The numbers are threads.",
  },
];

// A line's name leaves out the setting that varies along it.
function getLineName(cell, along) {
  if (along === "batch_size") return cell.variantName;
  return along === "threads" ? getCellName(cell).replace(/ threads=\w+/, "") : getCellName(cell);
}

function buildLineChart({ along, x, y, note }, slices) {
  const shown = selectLeaders(slices, MAX_SERIES, (slice) => slice.members);
  const series = shown.map(({ members: [first], cells: lineCells }) => ({
    name: getLineName(first, along),
    styleIndex: getStyleIndex(first),
    isLine: true,
    points: lineCells
      .toSorted((a, b) => a.row[along] - b.row[along])
      .map((cell) => ({
        ...buildPoint(cell, x, y),
        label: along !== x && formatInteger(cell.row[along]),
      })),
  }));
  return {
    x: buildAxis(x),
    y: buildAxis(y),
    series,
    notes: [
      note,
      describeFlags(shown.flatMap((slice) => slice.cells)),
      describeOmitted(shown, slices),
    ],
  };
}

// Where the chosen workload lacks the `free` axes, the model's first one that has them stands in.
function toggleAxisFigure(id, group, free, column = "tokens_per_s") {
  const ofModel = [...cellsByGroup.values()].filter(([c]) => c.row.model === group[0]?.row.model);
  const firstPoints = [...Map.groupBy(ofModel, ([c]) => c.row.workload).values()].map(
    ([first]) => first,
  );
  for (const candidate of [group, ...firstPoints]) {
    const slices = listSlices(candidate, free).filter((slice) =>
      slice.cells.some(({ row }) => row[column] != null),
    );
    if (!slices.length) continue;
    const figure = toggleSection(id, true);
    const { model, workload_label: workload } = candidate[0].row;
    figure.querySelector(".where").textContent =
      `${model} · ${workload}, varying only ${free.join(" and ")}`;
    return { figure, slices };
  }
  return { figure: toggleSection(id, false) };
}

function showScaling(group) {
  for (const chart of LINE_CHARTS) {
    const { figure, slices } = toggleAxisFigure(chart.id, group, [chart.along], chart.y);
    if (figure) drawChart(figure, buildLineChart(chart, slices));
  }
}
