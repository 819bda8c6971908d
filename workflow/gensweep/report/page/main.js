// The evidence shows one workload point and one model at a time.

const PROBLEMS_PER_PAGE = 10;

const answersByWorkload = Map.groupBy(sweep.answers, (answer) => answer.workload);
const answerArticles = document.querySelectorAll("#answers .answer");
const choiceArticles = document.querySelectorAll("#answers .choice");

const findChoice = (answer) => sweep.choices.find(({ groups }) => groups.includes(answer.group));

function showShipCommand(group) {
  const section = toggleSection("ship", group.length > 0);
  if (!section) return;
  const content = section.querySelector(".content");
  bindCellSelect(section, group, (cell) => content.replaceChildren(createShipBlock(cell)));
}

function showAnswer(answer) {
  const choice = findChoice(answer);
  for (const article of document.querySelectorAll("#answers .selected"))
    article.classList.remove("selected");
  answerArticles[sweep.answers.indexOf(answer)].classList.add("selected");
  choiceArticles[sweep.choices.indexOf(choice)]?.classList.add("selected");
  const group = cellsByGroup.get(answer.group) ?? [];
  toggleSection("no-evidence", group.length === 0);
  for (const caption of document.querySelectorAll(".where")) {
    const isOverModels = caption.closest("#trade-off, #disagreements");
    caption.textContent = isOverModels ? answer.workload : `${answer.model} · ${answer.workload}`;
  }
  showChoice(choice);
  for (const show of [
    showShipCommand,
    showLoad,
    showRanking,
    showScaling,
    showLengthGrid,
    showCalls,
    showTexts,
  ])
    show(group);
  fitPage();
}

// A workload point opens on its chosen model, or else on the model that was last shown.
function selectAnswer(initial) {
  const [workloadSelect, modelSelect] = ["workload", "model"].map((id) =>
    document.getElementById(id),
  );
  const workloads = [...answersByWorkload.keys()];
  bindSelect(workloadSelect, workloads, formatPlain, initial.workload, (workload) => {
    const answers = answersByWorkload.get(workload);
    const group = initial?.group ?? cells[findChoice(answers[0])?.cell]?.group;
    initial = null;
    const answer =
      answers.find((one) => one.group === group) ??
      answers.find((one) => one.model === modelSelect.value);
    bindSelect(modelSelect, answers, (one) => one.model, answer, showAnswer);
  });
}

const findLinkedAnswer = (link) => sweep.answers.find(({ group }) => group === link.dataset.group);
const pointLinks = document.querySelectorAll("#headline a");
for (const link of pointLinks) link.onclick = () => selectAnswer(findLinkedAnswer(link));

const problemSection = document.getElementById("problems");
if (problemSection) {
  const problems = [...problemSection.querySelectorAll(".problem")];
  paginate(problemSection, problems, PROBLEMS_PER_PAGE, (page) =>
    problems.forEach((problem) => (problem.hidden = !page.includes(problem))),
  );
}
bindTableControls();
showTable();
if (pointLinks.length) selectAnswer(findLinkedAnswer(pointLinks[0]));
