"""Choosing one of the cells that each model's answer recommends."""

from dataclasses import dataclass, field
from typing import Literal

from gensweep.analysis.choice.candidate import Candidate
from gensweep.analysis.choice.scores import (
    MAX_UNPROVEN_LOSS,
    SETTLED_WITHIN,
    TaskLead,
    estimate_task_lead,
)
from gensweep.analysis.choice.timings import compare_timings, compute_merit, estimate_rank_key
from gensweep.analysis.document import Goal

TaskLoss = tuple[Candidate, TaskLead]  # the candidate that leads, and its lead


@dataclass
class Selection:
    """One workload point's outcome."""

    goal: Goal
    column: str
    candidates: list[Candidate]  # best `column` first
    chosen: Candidate | None = None
    missing: Literal["metric", "price"] | None = None  # why the candidates cannot be compared
    worse: dict[Candidate, TaskLoss] = field(default_factory=dict)  # clearly, at the task
    # Too few records to decide: the chosen cell, or one that is ahead of it in `column`, may be
    # worse at the task.
    undecided: dict[Candidate, TaskLoss] = field(default_factory=dict)
    tied: list[Candidate] = field(default_factory=list)
    noisy: list[Candidate] = field(default_factory=list)


def select_candidate(goal: Goal, column: str, candidates: list[Candidate]) -> Selection:
    """The best in `column` that does the task well enough."""
    ranked = sorted(candidates, key=lambda one: estimate_rank_key(one, column), reverse=True)
    selection = Selection(goal, column, ranked, missing=_find_missing_input(goal, ranked))
    if selection.missing or not ranked:
        return selection
    # Every candidate has cleared the floor, if there is one.
    compares_scores = not goal["min_task_score"] and all(c.task_score is not None for c in ranked)
    leads = {
        one: [(rival, estimate_task_lead(rival, one)) for rival in ranked if rival is not one]
        for one in (ranked if compares_scores else ())
    }
    suspected: dict[Candidate, TaskLoss] = {}
    for one, own in leads.items():
        losses = [pair for pair in own if pair[1].value > 0]
        losses.sort(key=lambda pair: pair[1].value, reverse=True)
        if clear := [pair for pair in losses if pair[1].is_clear(len(own))]:
            selection.worse[one] = clear[0]
        elif losses and losses[0][1].value > MAX_UNPROVEN_LOSS:
            suspected[one] = losses[0]
    eligible = [one for one in ranked if one not in selection.worse and one not in suspected]
    if not eligible:  # on different records, each may lose to another
        eligible = [max(ranked, key=lambda one: one.task_score or 0)]
        if eligible[0] in selection.worse:
            suspected[eligible[0]] = selection.worse.pop(eligible[0])
    near = [one for one in eligible if compare_timings(eligible[0], one, column) == "tied"]
    scored = near[:1] if goal["min_task_score"] else near  # above a floor, no score is better
    chosen = selection.chosen = max(scored, key=lambda one: one.task_score or 0)
    for one in (one for one in eligible if one is not chosen):
        outcome = compare_timings(chosen, one, column)
        selection.tied += [one] * (outcome == "tied")
        selection.noisy += [one] * (outcome == "unsettled")
    for one, loss in suspected.items():
        if ranked.index(one) <= ranked.index(chosen):
            selection.undecided[one] = loss
    # The gate has already compared the variants of one model.
    open_leads = [
        (rival, lead)
        for rival, lead in leads.get(chosen, ())
        if rival.cell["model"] != chosen.cell["model"]
        and rival not in selection.worse
        and lead.high > SETTLED_WITHIN
    ]
    if open_leads:
        selection.undecided[chosen] = max(open_leads, key=lambda pair: pair[1].high)
    return selection


def _find_missing_input(
    goal: Goal, candidates: list[Candidate]
) -> Literal["metric", "price"] | None:
    models, machines = ({one.cell[key] for one in candidates} for key in ("model", "hardware"))
    if len(models) > 1 and any(one.task_score is None for one in candidates):
        return "metric"
    prices = [one.cell["price_per_hour"] for one in candidates]
    needs_prices = goal["objective"] == "cost" and (len(machines) > 1 or any(prices))
    return "price" if needs_prices and not all(prices) else None


def list_pareto_front(candidates: list[Candidate], column: str) -> list[Candidate]:
    """Those that no other equals or beats in both `column` and task score, and beats in one."""
    points = {
        one: (compute_merit(one, column), one.task_score)
        for one in candidates
        if one.task_score is not None and one.cell[column]
    }
    return [
        one
        for one, (merit, score) in points.items()
        if not any(
            other != (merit, score) and other[0] >= merit and other[1] >= score
            for other in points.values()
        )
    ]
