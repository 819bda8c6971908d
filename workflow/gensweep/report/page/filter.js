// Filtering cells by column. A value matches only as a whole: batch_size=1 does not match 16.

const WORD_COLUMNS = [
  ...["cell_id", "model", "workload_label", "variant_label", "engine", "precision", "device"],
  ...["quality_gate", "status"],
];
const COMPARISONS = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
};

// With one model, its recommended cell is always the chosen one.
const ROLES = sweep.choices.some(({ groups }) => groups.length > 1)
  ? ["chosen", "recommended"]
  : ["recommended"];

class FilterError extends Error {}

function listBadges({ row, flags }) {
  return [
    ...ROLES.filter((role) => row[role]).map((role) => ["best", role]),
    ...(row.baseline ? [["", "baseline"]] : []),
    ...(row.status === "ok" ? [] : [[row.status, row.status]]),
    ...flags.map((flag) => ["warn", `⚠ ${flag}`]),
  ];
}

function getWords(cell) {
  const listTexts = () => [
    ...WORD_COLUMNS.map((column) => cell.row[column]),
    ...listBadges(cell).map(([, text]) => text),
  ];
  return (cell.words ??= new Set(listTexts().join(" ").toLowerCase().split(" ")));
}

// A share may be typed as the table shows it: 95% is 0.95.
const parseNumber = (text) =>
  text.endsWith("%") ? text.slice(0, -1) / 100 : Number(text.replaceAll(",", "") || NaN);

function parseTerm(term) {
  const [, name, operator, quoted] = term.match(/^([^=<>!]+)(<=|>=|!=|[=<>])(.*)$/) ?? [];
  const column = sweep.columns.find((one) => one.toLowerCase() === name);
  const hasWord = (cell) => getWords(cell).has(term);
  if (!column) {
    if (!name || cells.some(hasWord)) return hasWord;
    throw new FilterError(`No column is named ${name}. Open a row to see the columns' names.`);
  }
  const text = quoted.replaceAll('"', "");
  const number = parseNumber(text);
  if (operator in COMPARISONS) {
    if (Number.isNaN(number)) throw new FilterError(`${name}${operator} needs a number.`);
    return ({ row }) => row[column] != null && COMPARISONS[operator](row[column], number);
  }
  const isEqual = (value) => value === number || formatPlain(value).toLowerCase() === text;
  // A label also has values that its column lacks, such as concurrency=search.
  return (cell) => (isEqual(cell.row[column]) || hasWord(cell)) === (operator === "=");
}

// A predicate for each term of `query`: a whole word of a cell's labels, or `column=value`,
// with !=, <, <=, > or >= in place of =. Throws a FilterError for a term that cannot match.
function parseFilter(query) {
  const compact = query.toLowerCase().replace(/\s*(<=|>=|!=|[=<>])\s*/g, "$1");
  return (compact.match(/(?:[^\s"]|"[^"]*")+/g) ?? []).map(parseTerm);
}
