// One cell's raw calls over time.

const CALL_KINDS = ["Timed", "Disturbed, counted", "Warm-up", "Disturbed, retaken"];

function getCallKind(call) {
  if (call.phase === "warmup") return "Warm-up";
  if (call.phase === "retaken") return "Disturbed, retaken";
  return call.disturbed ? "Disturbed, counted" : "Timed";
}

const buildCallPoint = (call) => ({
  x: call.started_s,
  y: call.tokens_per_s,
  listLines: () => [
    `Tokens/s: ${formatNumber(call.tokens_per_s)}`,
    `Latency, ms: ${formatNumber(call.latency_ms)}`,
    `Other load, cores: ${formatNumber(call.other_load)}`,
  ],
});

function buildCallsChart(cell) {
  const calls = cell.calls.map((values) => zipToObject(sweep.callColumns, values));
  const rate = cell.row.tokens_per_s;
  return {
    x: { title: "Seconds since the cell's first call" },
    y: buildAxis("tokens_per_s", { value: rate, name: `Reported, ${formatNumber(rate)}` }),
    series: [...Map.groupBy(calls, getCallKind)].map(([name, members]) => ({
      name,
      styleIndex: CALL_KINDS.indexOf(name),
      points: members.map(buildCallPoint),
    })),
    notes: [
      !cell.grid && "Calls differ in their prompts, so their spread is not all noise.",
      cell.confirmRates.length &&
        `Confirm rounds, in fresh processes: ${cell.confirmRates.map(formatNumber).join("; ")}.`,
      calls.length < cell.callCount &&
        `Shows ${formatInteger(calls.length)} of ${formatInteger(cell.callCount)} calls; samples.csv has all.`,
    ],
  };
}

function showCalls(group) {
  const timed = group.filter((cell) => cell.calls.length);
  const figure = toggleSection("calls", timed.length > 0);
  if (figure) bindCellSelect(figure, timed, (cell) => drawChart(figure, buildCallsChart(cell)));
}
