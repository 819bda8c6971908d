// The charts that rank one workload's cells: speed against quality, and speedups.

const MAX_BARS = 20;

// The cells that no other cell beats on both speed and quality, fastest first.
function findParetoFront(group) {
  const front = [];
  const compareSpeeds = (a, b) =>
    b.row.tokens_per_s - a.row.tokens_per_s || b.row.top1_agreement - a.row.top1_agreement;
  for (const cell of group.toSorted(compareSpeeds)) {
    if (!front.length || cell.row.top1_agreement > front.at(-1).row.top1_agreement)
      front.push(cell);
  }
  return front;
}

function drawQualityChart(figure, group) {
  const buildQualityPoint = (cell) => ({
    ...buildPoint(cell, "tokens_per_s", "top1_agreement"),
    hasRing: cell.row.recommended,
  });
  const variants = [...Map.groupBy(group, (cell) => cell.variantName).values()];
  const named = selectLeaders(variants, MAX_SERIES, (members) => members);
  const others = variants.filter((members) => !named.includes(members)).flat();
  const comparable = group.filter(({ row }) => row.hardware === group[0].row.hardware);
  const gate = { value: sweep.minTop1, name: `Gate, ${formatPercent(sweep.minTop1)}` };
  drawChart(figure, {
    x: buildAxis("tokens_per_s"),
    y: buildAxis("top1_agreement", gate),
    series: [
      { name: "Slower variants", isMuted: true, points: others.map(buildQualityPoint) },
      ...named.map((members) => ({
        name: members[0].variantName,
        styleIndex: getStyleIndex(members[0]),
        points: members.map((cell) => ({
          ...buildQualityPoint(cell),
          label: cell.batchName && `${cell.row.batch_size}`,
        })),
      })),
    ],
    front: listFrontCorners(findParetoFront(comparable).map(buildQualityPoint)),
    ringName: "Recommended",
    notes: [
      "Up and to the right is better.",
      group[0].batchName && "The numbers are batch sizes.",
      sweep.minTop1 != null &&
        "To pass the gate, the whole interval must clear it. The source model itself is exempt.",
      describeFlags(group),
    ],
  });
}

function createSpeedupBar(cell, largest) {
  const { row } = cell;
  const createSpan = (className, from, to) => {
    const [left, width] = [from, to - from].map((value) => `${(100 * value) / largest}%`);
    return createElement("span", { className, style: `left: ${left}; width: ${width}` });
  };
  const kind = row.recommended ? "best" : hasFailedGate(cell) ? "hatched" : "";
  const interval = getInterval(row, "confirmed_speedup");
  const role = row.recommended ? " ★" : row.baseline ? " (baseline)" : "";
  const bar = createElement(
    "li",
    {},
    createElement("span", {}, getCellName(cell) + role + getCellWarning(cell)),
    createElement("b", {}, formatRatio(row.speedup)),
    createElement(
      "span",
      { className: "track" },
      createSpan(`bar ${kind}`, 0, row.speedup),
      ...(interval ? [createSpan("whisker", ...interval)] : []),
    ),
  );
  return attachTooltip(bar, () => listTooltipLines(cell));
}

function drawSpeedupChart(figure, group) {
  const shown = selectLeaders(group, MAX_BARS).sort((a, b) => b.row.speedup - a.row.speedup);
  const largest = Math.max(...shown.flatMap(({ row }) => [row.speedup, row.speedup_high ?? 0]));
  const bars = shown.map((cell) => createSpeedupBar(cell, largest));
  fillFigure(
    figure,
    [createElement("ul", { className: "bars" }, ...bars)],
    [
      "Tokens/s ÷ the baseline's.",
      shown.some(({ row }) => row.recommended) && "★ is recommended.",
      shown.some(({ row }) => row.speedup_high) && "A line is the interval in paired rounds.",
      shown.some(hasFailedGate) && "Hatched bars did not pass the quality gate.",
      describeOmitted(shown, group),
    ],
  );
}

function showRanking(group) {
  for (const [id, column, draw] of [
    ["quality", "top1_agreement", drawQualityChart],
    ["speedups", "speedup", drawSpeedupChart],
  ]) {
    const measured = group.filter(({ row }) => row[column] != null);
    const figure = toggleSection(id, measured.length > 1);
    if (figure) draw(figure, measured);
  }
}
