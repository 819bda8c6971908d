"""Giving a results document its `choices`."""

from collections import defaultdict

from gensweep.analysis.choice import wording
from gensweep.analysis.choice.candidate import Candidate
from gensweep.analysis.choice.disagreements import find_disagreements
from gensweep.analysis.choice.select import Selection, list_pareto_front, select_candidate
from gensweep.analysis.choice.timings import compute_merit, select_column
from gensweep.analysis.document import Answer, Choice, Document, Rival


def add_choices(document: Document) -> None:
    """Set `choices` and each cell's `chosen`. Answers compete if their workload label is one."""
    by_workload = defaultdict(list)
    for answer in document["answers"]:
        by_workload[answer["workload"]].append(answer)
    pairs = zip(document["cells"], document["details"], strict=True)
    failed_groups = {detail["group"] for cell, detail in pairs if cell["status"] == "failed"}
    choices = [_build_choice(document, own, failed_groups) for own in by_workload.values()]
    document["choices"], chosen = choices, {choice["cell"] for choice in choices}
    for index, cell in enumerate(document["cells"]):
        cell["chosen"] = index in chosen


def _build_choice(document: Document, answers: list[Answer], failed_groups: set[str]) -> Choice:
    goal = answers[0]["goal"]
    candidates = [Candidate(document, one["cell"]) for one in answers if one["cell"] is not None]
    losers = [one for one in answers if one["cell"] is None]
    stand_ins = [Candidate(document, one["cell"]) for one in map(_select_stand_in, losers) if one]
    timed = candidates or stand_ins
    column = select_column(goal["objective"], timed) if timed else "latency_ms"
    selection = select_candidate(goal, column, candidates)
    chosen, rivals = selection.chosen, _list_rivals(document, answers, selection)
    failed = [one for one in losers if one["group"] in failed_groups]
    is_open = bool(
        selection.undecided or any(rival["outcome"] == "unsettled" for _, rival in rivals)
    )
    is_settled = not is_open and not (chosen and failed)
    sentence = wording.describe_selection(selection, is_settled)
    notes = list(wording.list_caveats(selection))
    if len(answers) == 1:
        sentence = sentence if chosen else answers[0]["sentence"]
        notes += answers[0]["notes"]
    else:
        notes = [
            *wording.describe_rivals(selection, rivals),
            *(
                _describe_absence(one, one in failed)
                for one in losers
                if one in failed or not one["rivals"]
            ),
            *notes,
        ]
    runs = {one.get("run") for one in answers}
    if absent := [run for run in document.get("runs", ()) if run not in runs]:
        notes.append(
            f"No workload of {', '.join(absent)} has the same records, settings, limits and "
            "quality gate, so that took no part."
        )
    compared = sorted(selection.candidates, key=lambda one: one is not chosen) + stand_ins
    disagreements, disagreement_count = find_disagreements(compared)
    return {
        "workload": answers[0]["workload"],
        "groups": [one["group"] for one in answers],
        "objective": goal["objective"],
        "column": column,
        "min_task_score": goal["min_task_score"],
        "cell": chosen.index if chosen else None,
        "settled": bool(chosen) and is_settled,
        "sentence": sentence,
        "notes": notes,
        "candidates": [one.index for one in selection.candidates],
        "pareto": [one.index for one in list_pareto_front(selection.candidates, column)],
        "rivals": [rival for _, rival in rivals],
        "disagreements": disagreements,
        "disagreement_count": disagreement_count,
    }


def _select_stand_in(answer: Answer) -> Rival | None:
    """The cell that represents a model without a candidate: the best that may yet be eligible."""
    rivals = answer["rivals"] if answer["cell"] is None else []
    return min(rivals, key=lambda rival: rival["outcome"] != "unsettled", default=None)


def _describe_absence(answer: Answer, has_failed: bool) -> str:
    run = f" on {answer['run']}" if "run" in answer else ""
    cause = "cells of it failed, and none" if has_failed else "none of its cells"
    return f"{answer['model']}{run} took no part: {cause} is eligible."


def _list_rivals(
    document: Document, answers: list[Answer], selection: Selection
) -> list[tuple[Candidate, Rival]]:
    """The candidates that lost, and the cells of each model's answer that concern the choice."""
    chosen, column = selection.chosen, selection.column
    rivals = [(Candidate(document, one["cell"]), one) for one in wording.list_rivals(selection)]
    worse = {one.index for one in selection.worse}
    for answer in (one for one in answers if one["cell"] not in worse and not selection.missing):
        stand_in = _select_stand_in(answer)
        for rival in answer["rivals"]:
            one = Candidate(document, rival["cell"])
            is_ahead = not chosen or compute_merit(one, column) > compute_merit(chosen, column)
            if is_ahead and (rival["outcome"] != "tied" or len(answers) == 1):
                rivals.append((one, rival))
            elif chosen and rival is stand_in:
                # It is behind in `column`, so it matters only by a task score that could win.
                is_better = (one.task_score or 0) > (chosen.task_score or 0)
                could_win = is_better and not selection.goal["min_task_score"]
                rivals.append((one, rival if could_win else {**rival, "outcome": "ruled_out"}))
    return sorted(rivals, key=lambda pair: compute_merit(pair[0], column), reverse=True)
