"""A selection in words."""

from collections.abc import Iterator

from gensweep.analysis.choice.candidate import Candidate
from gensweep.analysis.choice.select import Selection, TaskLoss
from gensweep.analysis.choice.timings import COST, UNPAIRED_MARGIN, compute_merit
from gensweep.analysis.document import Rival
from gensweep.analysis.figures import MAX_NAMED, format_figure, format_limits, join_facts
from gensweep.core.formatting import format_count
from gensweep.quality.tasks import describe_required_records


def describe_selection(selection: Selection, is_settled: bool) -> str:
    """What to use, with its task score, cost and speed; or why there is no answer."""
    chosen, goal = selection.chosen, selection.goal
    limits = format_limits(goal["constraints"], goal["min_task_score"])
    if selection.missing:
        return _describe_missing_input(selection)
    if not chosen and not is_settled:
        demand = f"meet {limits}" if limits else "pass the quality gate"
        return f"No answer yet: nothing is shown to {demand}, but more evidence may show it."
    if not chosen:
        return f"No answer: no model has an eligible variant{limits and f' that meets {limits}'}."
    cell = chosen.cell
    rate_column = "amortized_requests_per_s" if cell.get("refresh_s") else "requests_per_s"
    columns = dict.fromkeys([selection.column, COST, "latency_ms", rate_column])
    facts = list(filter(None, (format_figure(cell, column) for column in columns)))
    if chosen.task_score is not None:
        interval = f"95% interval {cell['task_score_low']:.0%} to {cell['task_score_high']:.0%}"
        records = format_count(cell["scored_records"], "record")
        facts.insert(0, f"task score {chosen.task_score:.1%} on {records} ({interval})")
    elif cell["top1_agreement"] is not None:
        facts.append(f"{cell['top1_agreement']:.1%} top-1 agreement with the source model")
    else:
        facts.append("quality not checked")
    opening = "Use" if is_settled else "Unsettled; for now, use"
    return f"{opening} {chosen.name}: {join_facts(facts, limits)}"


def _describe_missing_input(selection: Selection) -> str:
    if selection.missing == "price":
        unpriced = [one.name for one in selection.candidates if not one.cell["price_per_hour"]]
        return (
            f"No answer by cost: there is no price for {', '.join(unpriced[:MAX_NAMED])}. "
            "Set `price_per_hour` in the config, or give `gensweep merge` a --price."
        )
    fix = "Give the dataset a `reference:` field with the right answers, and a `metric:`"
    if selection.candidates[0].detail["grid"]:
        fix = "Add a workload whose `dataset` has a `reference:` field and a `metric:`"
    elif any(one.task_score is not None for one in selection.candidates):
        fix = "A model with random weights has none; limit the workload's `models`"
    return f"No answer across models: without a task score, speed says nothing between them. {fix}."


def _describe_loss(candidate: Candidate, loss: TaskLoss) -> str:
    leader, lead = loss
    if (candidate.task_score or 0) > (leader.task_score or 0) and lead.value > 0:
        shared = format_count(lead.record_count, "shared record")
        return f"{100 * lead.value:.1f} points below {leader.name} on {shared}"
    pairing = "paired by record" if lead.is_paired else "unpaired"
    return (
        f"{candidate.task_score:.1%} against {leader.task_score:.1%} for {leader.name}, {pairing}"
    )


def _describe_sample(loss: TaskLoss) -> str:
    lead = loss[1]
    required = describe_required_records(lead.estimate_required_records(), lead.record_count)
    return f"a sample of {lead.record_count:,} is too small to decide, and {required}"


def list_rivals(selection: Selection) -> Iterator[Rival]:
    """Why each candidate that is not simply behind the chosen one lost."""
    for one in selection.candidates:
        figure = format_figure(one.cell, selection.column)
        if one is selection.chosen:
            continue
        if loss := selection.worse.get(one):
            reason = f"clearly worse at the task: {_describe_loss(one, loss)}"
            yield {"cell": one.index, "outcome": "ruled_out", "reason": reason}
        elif loss := selection.undecided.get(one):
            reason = f"may be worse at the task: {_describe_loss(one, loss)}"
            reason += f"; {_describe_sample(loss)}"
            yield {"cell": one.index, "outcome": "unsettled", "reason": reason}
        elif one in selection.tied:
            reason = f"unpaired timings cannot tell {figure} from the chosen cell's"
            yield {"cell": one.index, "outcome": "tied", "reason": reason}
        elif one in selection.noisy:
            reason = f"unpaired timings are too noisy to rank {figure}; time more calls"
            yield {"cell": one.index, "outcome": "unsettled", "reason": reason}
        elif selection.chosen and compute_merit(one, selection.column) > compute_merit(
            selection.chosen, selection.column
        ):
            reason = "its lead in the survey was reversed in the confirm rounds"
            yield {"cell": one.index, "outcome": "ruled_out", "reason": reason}


def describe_rivals(selection: Selection, rivals: list[tuple[Candidate, Rival]]) -> Iterator[str]:
    """A note for each of the first few rivals."""
    for one, rival in rivals[:MAX_NAMED]:
        figure = format_figure(one.cell, selection.column)
        figure = figure and f" ({figure})" * (figure not in rival["reason"])
        yield f"{one.name}{figure} is {rival['outcome'].replace('_', ' ')}: {rival['reason']}."
    if omitted := rivals[MAX_NAMED:]:
        yield f"The models' own answers explain {format_count(len(omitted), 'more cell')}."


def list_caveats(selection: Selection) -> Iterator[str]:
    """What a reader must know of the chosen cell, and of how it was compared."""
    chosen, candidates = selection.chosen, selection.candidates
    if not chosen:
        return
    if loss := selection.undecided.get(chosen):
        yield (
            f"It may be up to {100 * loss[1].high:.0f} points worse at the task "
            f"({_describe_loss(chosen, loss)}): {_describe_sample(loss)}."
        )
    if chosen.task_score == 0:
        yield "Its task score is 0. Check the prompt, `metric` and `max_new_tokens` in outputs.csv."
    if selection.goal["objective"] == "cost" and not chosen.cell["price_per_hour"]:
        yield "No `price_per_hour` is set, so cost is counted as this machine's time per request."
    priced = [one for one in candidates if one.cell[COST] and one not in selection.worse]
    if selection.goal["objective"] != "cost" and chosen in priced:
        cheapest = min(priced, key=lambda one: one.cell[COST])
        if compute_merit(cheapest, COST) - compute_merit(chosen, COST) > UNPAIRED_MARGIN:
            figure = format_figure(cheapest.cell, COST)
            yield f"{cheapest.name} is cheaper, at {figure}, but the objective is not `cost`."
    if len(candidates) > 1:
        if disturbed := [one.name for one in candidates if one.cell["disturbed"]]:
            yield f"Other load disturbed {', '.join(disturbed[:MAX_NAMED])}. Run it again."
        origin = "runs" if len({one.cell.get("run") for one in candidates}) > 1 else "models"
        yield f"Timings of different {origin} are unpaired, so figures that are close tie."
