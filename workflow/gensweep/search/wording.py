"""What a search tells the user: a line for each step, a table, and the answer."""

from tabulate import tabulate

from gensweep.core.formatting import format_number, format_ratio
from gensweep.report.summary import describe_confirmation
from gensweep.search.policy import Policy
from gensweep.search.state import Evaluation, Outcomes, Stage, Step, find_recommended

ACTIONS = {
    Stage.TIMED: "Timing",
    Stage.JUDGED: "Judging",
    Stage.VALIDATED: "Judging on held-out prompts:",
    Stage.CONFIRMED: "Paired rounds on held-out prompts:",
}
STAGE_NOTES = {
    Stage.PROPOSED: "not finished",
    Stage.TIMED: "not judged",
    Stage.JUDGED: "passed on the search prompts",
    Stage.VALIDATED: "passed on held-out prompts",
    Stage.CONFIRMED: "won the paired rounds",
}


def describe_step(step: Step) -> str:
    """What is about to run."""
    return f"{ACTIONS[step.stage]} {', '.join(one.name for one in step.candidates)}"


def describe_outcomes(step: Step, outcomes: Outcomes | None) -> str:
    """How a step ended. None is a timeout."""
    if outcomes is None:
        return "out of time; its finished work is cached"
    if step.stage == Stage.CONFIRMED and (winner := find_recommended(outcomes)):
        return f"{winner} is recommended"
    row = outcomes[step.candidates[-1].name].row
    if row["status"] != "ok":
        return f"{row['status']}: {row['reason']}"
    if step.stage == Stage.TIMED:
        disturbance = ", disturbed by other load" * row["disturbed"]
        return f"{format_number(row['tokens_per_s'])} tok/s{disturbance}"
    return row["why_not"] or f"pass, top-1 agreement {row['top1_agreement']:.3f}"


def render_table(policy: Policy) -> str:
    """Every candidate that has had a step, fastest first."""
    answer = policy.select_answer()
    evaluations = sorted(policy.state.evaluations.values(), key=lambda one: -one.tokens_per_s)
    rows = [
        (
            one.candidate.name,
            format_number(one.tokens_per_s or None),
            "" if one.top1_agreement is None else f"{one.top1_agreement:.3f}",
            "winner" if one is answer else _describe_status(one),
        )
        for one in evaluations
    ]
    headers = "candidate", "search tok/s", "top-1", ""
    alignment = ("left", "right", "right", "left") if rows else None
    return tabulate(rows, headers, colalign=alignment, disable_numparse=True)


def _describe_status(evaluation: Evaluation) -> str:
    if evaluation.failure:
        return f"could not run: {evaluation.failure}"
    if evaluation.outranked_by and not evaluation.rejection:
        return f"did not beat {evaluation.outranked_by} in paired rounds"
    return evaluation.rejection or STAGE_NOTES[evaluation.stage]


def describe_answer(policy: Policy) -> str:
    """The answer, with the evidence that it has and lacks. A line for each sentence."""
    answer, leader = policy.select_answer(), policy.select_leader()
    if not answer or not leader or not answer.held_out_step:
        return "No candidate has passed the gate, so the answer is the source model, not timed."
    row, finalists = answer.held_out_row, answer.held_out_step.candidates
    lines = [
        f"Winner: {answer.candidate.name}, at {format_number(row['tokens_per_s'])} tok/s.",
        f"It passed the gate on held-out prompts, with a top-1 agreement of "
        f"{row['top1_agreement']:.3f}.",
    ]
    if speedup := describe_confirmation(row):
        lines.append(f"In paired rounds it ran at {speedup} the speed of {finalists[0].name}.")
    elif len(finalists) > 1:
        rivals = " and ".join(one.name for one in finalists if one != answer.candidate)
        lines.append(f"In paired rounds it was not clearly beaten by {rivals}.")
    elif leader is answer and policy.plan_confirmation():
        lines.append("Its lead has not been confirmed in paired rounds.")
    if leader is not answer:
        lead = format_ratio(leader.tokens_per_s / answer.tokens_per_s)
        lines.append(f"{leader.candidate.name} timed at {lead} its speed, but is not confirmed.")
    if row["disturbed"]:
        lines.append("Other load on the machine disturbed its timing.")
    return "\n".join(lines)
