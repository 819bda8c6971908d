// The answer over all models: task score against cost, and the records on which models disagree.

const RECORDS_PER_PAGE = 3;
const TRADE_OFF_NOUNS = { cost_per_1k_requests: "cost", latency_ms: "latency" };

function buildTradeOffChart(choice, candidates) {
  const { column, min_task_score: floor } = choice;
  const buildCandidatePoint = (cell) => ({
    ...buildPoint(cell, column, "task_score"),
    hasRing: cell === cells[choice.cell],
  });
  const front = candidates.filter((cell) => choice.pareto.some((index) => cells[index] === cell));
  const named = candidates.filter(
    (cell, i) => i < MAX_SERIES || front.includes(cell) || cell === cells[choice.cell],
  );
  const others = candidates.filter((cell) => !named.includes(cell));
  return {
    x: buildAxis(column),
    y: buildAxis("task_score", { value: floor, name: `Your minimum, ${formatPercent(floor)}` }),
    series: [
      ...named.map((cell) => ({
        name: cell.name + cell.batchName,
        points: [buildCandidatePoint(cell)],
      })),
      { name: "Other candidates", isMuted: true, points: others.map(buildCandidatePoint) },
    ],
    front: listFrontCorners(front.map(buildCandidatePoint)),
    ringName: "Chosen",
    notes: [
      `Up and to the ${column in TRADE_OFF_NOUNS ? "left" : "right"} is better.`,
      "Each point is a model's recommended variant, with its 95% interval.",
      describeFlags(candidates),
    ],
  };
}

function createDisagreementBlock({ record, prompt, reference, outputs }) {
  const sides = outputs.map(({ cell, text, score }) => {
    const block = createTextBlock(`${cells[cell].name} · score ${formatPercent(score)}`, text);
    block.classList.toggle(
      "lower",
      outputs.some((other) => other.score > score),
    );
    return block;
  });
  return createPairBlock(`Record ${record + 1}`, prompt, sides, reference);
}

function showChoice(choice) {
  const candidates = (choice?.candidates ?? [])
    .map((index) => cells[index])
    .filter(({ row }) => row.task_score != null && row[choice.column] != null);
  const figure = toggleSection("trade-off", candidates.length > 1);
  if (figure) {
    const noun = TRADE_OFF_NOUNS[choice.column] ?? "capacity";
    figure.querySelector("h3").textContent = `Task score against ${noun}`;
    drawChart(figure, buildTradeOffChart(choice, candidates));
  }
  const section = toggleSection("disagreements", choice?.disagreements.length > 0);
  if (!section) return;
  const [shownCount, total] = [choice.disagreements.length, choice.disagreement_count];
  section.querySelector(".tally").textContent =
    `Scores differ on ${formatInteger(total)} ${total === 1 ? "record" : "records"}.` +
    (shownCount < total ? " Those that differ most are here; outputs.csv has all." : "");
  paginate(section, choice.disagreements, RECORDS_PER_PAGE, (page) =>
    section.querySelector(".pairs").replaceChildren(...page.map(createDisagreementBlock)),
  );
}
