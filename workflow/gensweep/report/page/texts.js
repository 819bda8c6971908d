// Generated texts beside the source model's, with the first difference marked.

const TEXTS_PER_PAGE = 4;
// The last four are indices in `sweep.texts`.
const PAIR_COLUMNS = [
  "index",
  "tokens",
  "verdict",
  "isSource",
  "prompt",
  "reference",
  "output",
  "counterpart",
];
const VERDICTS = {
  identical: "outputs are identical",
  prefix: "outputs agree until the shorter one ends",
  different: "outputs differ",
};

// Where two different texts part, in whole characters.
function countSharedPrefix(a, b) {
  let length = 0;
  for (const letter of a) {
    if (!b.startsWith(letter, length)) break;
    length += letter.length;
  }
  return length;
}

function createTextBlock(title, text, differsAt = null) {
  const block = createElement("p", { className: "text", dir: "auto" }, text);
  if (differsAt != null) {
    const [, word, rest] = text.slice(differsAt).match(/^(\s*\S{0,20})(.*)$/su);
    block.replaceChildren(
      text.slice(0, differsAt),
      createElement("mark", { textContent: word }),
      rest,
    );
  }
  return createElement("div", {}, createElement("h4", {}, title), block);
}

function createPairBlock(title, prompt, sides, reference) {
  if (reference != null) sides.push(createTextBlock("The dataset's reference", reference));
  return createElement(
    "div",
    { className: "pair" },
    createTextBlock(title, prompt),
    createElement("div", { className: "sides" }, ...sides),
  );
}

function createOutputBlock(cell, pair) {
  const [prompt, reference, output, counterpart] = PAIR_COLUMNS.slice(-4).map(
    (column) => sweep.texts[pair[column]],
  );
  const differsAt = pair.verdict === "different" ? countSharedPrefix(output, counterpart) : null;
  const sides = [createTextBlock(getCellName(cell), output, differsAt)];
  let title = `Prompt ${pair.index + 1}, ${formatInteger(pair.tokens)} tokens`;
  if (counterpart != null) {
    const author = pair.isSource
      ? "Source model"
      : `Baseline: ${getCellName(cells[cell.baseline])}`;
    sides.push(createTextBlock(author, counterpart, differsAt));
    title += ` · ${VERDICTS[pair.verdict]}`;
  }
  return createPairBlock(title, prompt, sides, reference);
}

function showOutputs(section, cell) {
  const { outputCount, comparedCount, differingCount } = cell.texts;
  const pairs = cell.texts.pairs.map((values) => zipToObject(PAIR_COLUMNS, values));
  section.querySelector(".tally").textContent = [
    comparedCount && `${differingCount} of ${comparedCount} compared outputs differ.`,
    differingCount && "Those that differ most come first, with the first difference marked.",
    pairs.length < outputCount &&
      `Shows ${formatInteger(pairs.length)} of ${formatInteger(outputCount)} outputs; results.json has all.`,
  ]
    .filter(Boolean)
    .join(" ");
  paginate(section, pairs, TEXTS_PER_PAGE, (page) =>
    section
      .querySelector(".pairs")
      .replaceChildren(...page.map((pair) => createOutputBlock(cell, pair))),
  );
}

// Opens on the variant that differs most or, if none differs, on the recommended one.
function showTexts(group) {
  const written = group.filter((cell) => cell.texts);
  const section = toggleSection("texts", written.length > 0);
  if (!section) return;
  const [mostDifferent] = written
    .filter(({ texts }) => texts.differingCount)
    .sort((a, b) => b.texts.difference - a.texts.difference);
  bindCellSelect(section, written, (cell) => showOutputs(section, cell), mostDifferent);
}
