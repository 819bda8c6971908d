"""Which cells may be recommended, and which of those are worth confirming."""

from collections import defaultdict

from gensweep.analysis.result import Result
from gensweep.analysis.rollouts import get_request_rate
from gensweep.core.columns import USUAL_LENGTH
from gensweep.quality.findings import select_worst

CANDIDATES = 2
MAX_CANDIDATES = 4  # counting those that the survey cannot tell from the best
CLOSE_RATIO = 0.95
NOISY_RATIO = 0.8
FAR_RATIO = 0.5


def find_exclusions(group: list[Result]) -> dict[Result, str | None]:
    """What rules out each cell, however fast it is."""
    own = {result: _find_exclusion(result) for result in group}
    eligible = [result for result in group if not own[result]]
    return {result: own[result] or _check_output_length(result, eligible) for result in group}


def _check_output_length(result: Result, eligible: list[Result]) -> str | None:
    """A lead in tokens/s is no gain if each request takes longer."""
    row = result.row
    if result.cell.objective not in ("tokens_per_s", "amortized_tokens_per_s"):
        return None
    if result.baseline in eligible and (row.speedup or 0) > 1 > (row.request_speedup or 1):
        return f"writes {row.length_ratio:.2f}× the tokens, so each request is slower"
    if row.length_ratio is not None and row.length_ratio <= USUAL_LENGTH[1]:
        return None
    for rival in (other.row for other in eligible if other.row.batch_size == row.batch_size):
        longer = (row.new_tokens or 0) / (rival.new_tokens or 1)
        if longer > USUAL_LENGTH[1] and get_request_rate(row) < get_request_rate(rival):
            return f"writes {longer:.2f}× the tokens of a rival, so each request is slower"
    return None


def _find_exclusion(result: Result) -> str | None:
    row = result.row
    if not result.ok:
        return f"{row.status}: {row.reason}"
    if result.findings and row.quality_gate != "pass":
        return f"quality: {select_worst(result.findings)[1]}"
    if result.limit_violation:
        return result.limit_violation
    for column, limit in result.cell.constraints.items():
        if result.trial.load and column in result.trial.load.constraints:
            continue
        value = getattr(row, column)
        if value is None:
            return f"{column} was not measured, so its limit of {limit:g} is not met"
        if value > limit:
            return f"{column} is {value:.4g}, above the limit of {limit:g}"
    if result.cell.random_weights and result.cell.runner.speculation:
        return "acceptance on random weights says nothing of a trained model"
    return None


def _is_close(result: Result, best: Result) -> bool:
    """Whether the survey leaves open which is faster."""
    high = result.objective.get_interval(result.row)[1] or 0
    is_within_noise = high >= best.rate and result.rate >= NOISY_RATIO * best.rate
    return is_within_noise or result.rate >= CLOSE_RATIO * best.rate


def _select_candidates(ranked: list[Result]) -> list[Result]:
    best = ranked[0]
    rivals = [r for r in ranked if r is not best.baseline and r.rank_key[0] == best.rank_key[0]]
    return [best] + [
        result
        for index, result in enumerate(rivals[:MAX_CANDIDATES])
        if index < CANDIDATES or _is_close(result, best)
    ]


def is_far_behind(result: Result, finalists: list[Result]) -> bool:
    """Whether no noise between processes could make `result` the fastest of `finalists`."""
    return any(
        result.rate < FAR_RATIO * other.rate and result.has_comparable_machine(other)
        for other in finalists
    )


def select_finalists(group: list[Result]) -> list[Result]:
    """The best candidates with their baselines. One alone gets rounds too, for its noise."""
    allowed = [result for result, reason in find_exclusions(group).items() if not reason]
    # Equal variants share a timing. The cheapest, or else the baseline, stands for them.
    allowed.sort(key=lambda result: (-result.rate, not result.row.baseline))
    eligible = {result.trial.measurement: result for result in reversed(allowed)}
    # Survey timings of unlike nodes do not compare, so each kind sends its own best.
    pools = defaultdict(list)
    for result in sorted(eligible.values(), key=lambda result: result.rank_key, reverse=True):
        pools[result.timing.machine].append(result)
    chosen = [result for ranked in pools.values() for result in _select_candidates(ranked)]
    # Rounds at two different capacities would compare nothing.
    chosen += [
        r.baseline for r in chosen if r.baseline.ok and r.baseline.rank_key[0] == r.rank_key[0]
    ]
    distinct = {result.trial.measurement: result for result in chosen}
    return [distinct[key] for key in sorted(distinct)]
