"""A cell's quality columns, as pure functions of its records."""

from copy import copy
from statistics import fmean

from gensweep.analysis.finalists import find_exclusions
from gensweep.analysis.result import Result
from gensweep.core.records import Output
from gensweep.quality.gate import Assessment
from gensweep.quality.tasks import check_task_floor, estimate_task_score
from gensweep.store.cache import compute_digest


def fill_assessment(result: Result, assessment: Assessment) -> None:
    """Fill in what the source model made of the cell's outputs."""
    vars(result.row).update(assessment.columns)
    result.findings.append(assessment.finding)
    result.scored_tokens = compute_digest([(one.record, one.tokens) for one in assessment.outputs])
    if result.trial.decoding.repetition_penalty == 1:
        result.source_outputs = assessment.source_outputs


def add_task_scores(result: Result, scores: list[float | None], outputs: list[Output]) -> None:
    """Count these outputs in the score against the dataset's references."""
    row = result.row
    result.task_scores += _average_by_record(scores, outputs)
    if score := estimate_task_score(result.task_scores):
        row.task_score, row.task_score_low, row.task_score_high = score.value, score.low, score.high
        row.scored_records = sum(one is not None for one in result.task_scores)


def _meets_limits(result: Result) -> bool:
    """Whether nothing but the gate could rule the cell out."""
    ungated = copy(result)
    ungated.findings = []
    return not find_exclusions([ungated])[ungated]


def lacks_only_evidence(result: Result) -> bool:
    """Whether a cell that is ruled out could become eligible with more records or positions."""
    gate = result.row.quality_gate
    is_gate_unclear = gate == "unclear" and _meets_limits(result)
    return gate != "fail" and (result.is_floor_unclear or is_gate_unclear)


def apply_task_floor(result: Result, floor: float) -> None:
    """Rule out a cell that meets every other limit, unless it is shown to reach `floor`."""
    if _meets_limits(result):
        score = estimate_task_score(result.task_scores)
        outcome, reason = check_task_floor(score, result.row.scored_records or 0, floor)
        result.limit_violation, result.is_floor_unclear = reason or None, outcome == "unclear"


def _average_by_record(scores: list[float | None], outputs: list[Output]) -> list[float | None]:
    """One score per record, however many rollouts or repeats of it a batch held."""
    records: dict[int, list[float]] = {output.prompt: [] for output in outputs}
    for score, output in zip(scores, outputs, strict=False):
        records[output.prompt] += [] if score is None else [score]
    return [fmean(own) if own else None for own in records.values()]
