"""Paired speedups and verdicts, from the confirm rounds."""

import math
from pathlib import Path

from gensweep.analysis.result import Result
from gensweep.analysis.rollouts import (
    amortize_rate,
    estimate_refresh_half_width,
    get_generation_share,
)
from gensweep.core.records import Call, LoadPoint, Round
from gensweep.core.statistics import (
    Interval,
    classify_speedup,
    compute_t_half_width,
    estimate_paired_ratio,
)
from gensweep.measure.load_limits import find_violation
from gensweep.measure.prefixes import can_truncate, count_steps, truncate_call
from gensweep.measure.rate import compute_log_half_width, compute_pass_rates, compute_tokens_per_s
from gensweep.measure.schedule import MIN_PASSES
from gensweep.store.cache import read_record


def _select_matching_calls(result: Result, calls: list[Call]) -> list[Call]:
    """The survey's calls on the batches of a round's `calls`, and ending where those do."""
    survey, steps = result.timing.timed, {call.batch: call for call in calls}
    matching = [call for call in survey if call.batch in steps]
    if not can_truncate(result.cell.runner, result.trial, survey):
        return matching
    return [truncate_call(call, count_steps(steps[call.batch])) for call in matching]


def compute_round_rates(result: Result) -> list[float]:
    """The objective's rate in each confirm round, scaled to the whole workload by the survey.

    A draft, say, pays on some prompts and not on others.
    """
    whole = compute_tokens_per_s(result.timing.timed)
    if result.trial.load:
        return list(map(result.objective.compute_rate, result.rounds))
    return [
        result.objective.compute_rate(calls)
        * whole
        / compute_tokens_per_s(_select_matching_calls(result, calls))
        for calls in result.rounds
    ]


def _estimate_scaling_half_width(result: Result) -> float:
    """What the survey's noise adds to an interval, where the rounds did not cover all its work."""
    survey = result.timing.timed
    covered = _select_matching_calls(result, [call for calls in result.rounds for call in calls])
    if result.trial.load or covered == survey:
        return 0
    own = compute_log_half_width(survey, result.timing.stopped_narrow)
    pass_count = max(1, len(compute_pass_rates(survey)))
    if own is not None and pass_count >= MIN_PASSES:
        return own
    # A pass is no noisier than a round, which bounds what so few passes leave open.
    logarithms = list(map(math.log, compute_round_rates(result)))
    bound = compute_t_half_width(logarithms) * math.sqrt(len(logarithms) / pass_count)
    return min(own or math.inf, bound)


def _estimate_shared_half_width(result: Result) -> float:
    """The errors that all rounds share: the scaling's, and that of the survey's refresh time."""
    scaling = get_generation_share(result.row) * _estimate_scaling_half_width(result)
    return math.hypot(scaling, estimate_refresh_half_width(result.row, result.timing))


def compute_amortized_round_rates(result: Result) -> list[float]:
    """`compute_round_rates`, with the time of any refreshes."""
    return [amortize_rate(result.row, rate) for rate in compute_round_rates(result)]


def estimate_paired_speedup(result: Result, other: Result) -> Interval | None:
    """`result` ÷ `other` in the objective's rate, where both were confirmed."""
    if not result.rounds or not other.rounds:
        return None
    shared_error = math.hypot(*map(_estimate_shared_half_width, (result, other)))
    rates, other_rates = map(compute_amortized_round_rates, (result, other))
    return estimate_paired_ratio(rates, other_rates, shared_error)


def apply_rounds(results: list[Result], entries_by_cell: dict[str, list[Path]]) -> None:
    """Give the finalists that confirm_winners chose their rounds, speedups and verdicts."""
    finalists = [result for result in results if result.cell.id in entries_by_cell and result.ok]
    for result in finalists:
        _assign_rounds(result, [read_record(e, Round) for e in entries_by_cell[result.cell.id]])
    for result in finalists:
        baseline = result.baseline
        if result is not baseline and (speedup := estimate_paired_speedup(result, baseline)):
            result.row.confirmed_speedup = speedup.value
            result.row.speedup_low, result.row.speedup_high = speedup.low, speedup.high
            result.row.verdict = classify_speedup(speedup)


def _assign_rounds(result: Result, rounds: list[Round]) -> None:
    key, row = result.trial.measurement, result.row
    if failure := next((one.failures[key] for one in rounds if key in one.failures), None):
        row.status, row.reason = "failed", f"in a confirm round, {failure}"
        return
    result.rounds = [one.calls[key] for one in rounds]
    if (load := result.trial.load) and not result.limit_violation:
        pooled = LoadPoint(0, [window for windows in result.rounds for window in windows], 0)
        limits = {name: limit for name, limit in load.constraints.items() if name == "error_share"}
        if violation := find_violation(pooled, limits, "unrefuted"):
            result.limit_violation = f"in confirm rounds, {violation}"
            row.meets_limits = False
    row.disturbed = row.disturbed or any(one.disturbed for one in rounds)
