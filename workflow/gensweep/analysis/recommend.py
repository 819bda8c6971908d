"""Choosing one cell for a model and workload point, and saying why not each of the others."""

import math
from dataclasses import astuple, dataclass, field
from statistics import geometric_mean

from gensweep.analysis.confirmed import compute_amortized_round_rates, estimate_paired_speedup
from gensweep.analysis.finalists import find_exclusions
from gensweep.analysis.result import Result
from gensweep.analysis.rollouts import amortize_rate
from gensweep.core.statistics import SAME_WITHIN, Interval, classify_speedup
from gensweep.measure.rate import compute_pass_rates

NEAR = math.log(1.25)  # rates further apart than this are no tie, however wide their intervals


@dataclass(frozen=True)
class Decision:
    """A group's outcome."""

    group: list[Result]
    ruled_out: dict[Result, str | None]  # why, or None for a cell that is eligible
    winner: Result | None
    tied: list[Result] = field(default_factory=list)
    unsettled: list[Result] = field(default_factory=list)  # far off, but with wide intervals


def _are_apart(rates: list[float], other_rates: list[float]) -> bool:
    """Whether the slowest of `rates` is far above the fastest of `other_rates`.

    Few noisy samples give a wide interval, which matters only if the noise could close the gap.
    """
    return bool(rates and other_rates) and math.log(min(rates) / max(other_rates)) > NEAR


def _list_round_rates(result: Result) -> list[float]:
    scale = result.objective.get_scale(result.row)
    return [scale * rate for rate in compute_amortized_round_rates(result)]


def _list_pass_rates(result: Result) -> list[float]:
    rates = compute_pass_rates(result.timing.timed, result.objective.compute_rate)
    scale = result.objective.get_scale(result.row)
    return [scale * amortize_rate(result.row, rate) for rate in rates]


def _can_rank(result: Result, other: Result) -> bool:
    return bool(result.rounds and other.rounds) or result.has_comparable_machine(other)


def _is_better(result: Result, other: Result) -> bool:
    """By tier, then from the paired rounds or, without them, from intervals that are apart."""
    objective = result.objective
    if not _can_rank(result, other):
        return False
    if result.rank_key[0] != other.rank_key[0]:
        return result.rank_key > other.rank_key
    scale, other_scale = objective.get_scale(result.row), objective.get_scale(other.row)
    if speedup := estimate_paired_speedup(result, other):
        gain = Interval(*(scale / other_scale * bound for bound in astuple(speedup)))
        return classify_speedup(gain) == "faster" or _are_apart(
            _list_round_rates(result), _list_round_rates(other)
        )
    if _are_apart(_list_pass_rates(result), _list_pass_rates(other)):
        return result.rate > math.exp(NEAR) * other.rate
    low, high = objective.get_interval(result.row)[0], objective.get_interval(other.row)[1]
    low, high = low and scale * low, high and other_scale * high
    is_apart = (low or result.rate) > (high or other.rate)
    return is_apart and result.rate > (1 + SAME_WITHIN) * other.rate


def _select_best(eligible: list[Result]) -> Result:
    if confirmed := [result for result in eligible if result.rounds]:
        return max(confirmed, key=lambda r: (r.rank_key[0], geometric_mean(_list_round_rates(r))))
    comparable = [result for result in eligible if result.has_comparable_machine(eligible[0])]
    return max(comparable, key=lambda result: result.rank_key)


def _list_contenders(eligible: list[Result]) -> list[Result]:
    """Those that beat their baseline or need not, and the baselines that nothing beats."""
    better = [r for r in eligible if r is not r.baseline and r.baseline in eligible]
    better = [result for result in better if _is_better(result, result.baseline)]
    beaten = {result.baseline for result in better}
    unopposed = [r for r in eligible if r is r.baseline or r.baseline not in eligible]
    return better + [result for result in unopposed if result not in beaten]


def recommend_cell(group: list[Result]) -> Decision:
    """Mark the best eligible cell. The baseline stays unless something clearly beats it."""
    ruled_out = find_exclusions(group)
    for result, reason in ruled_out.items():
        result.row.why_not = reason
    eligible = [result for result in group if not result.row.why_not]
    if not eligible:
        return Decision(group, ruled_out, None)
    winner = _select_best(_list_contenders(eligible))
    winner.row.recommended = True
    tied, unsettled = [], []
    for result in eligible:
        if result is winner:
            continue
        if not _can_rank(winner, result):
            result.row.why_not = f"timed on other hardware than {format_name(winner, result)}"
        elif result.rank_key[0] < winner.rank_key[0]:
            result.row.why_not = f"holds less load than {format_name(winner, result)}"
        elif _is_better(winner, result):
            worse = "costlier" if result.cell.objective == "cost_per_1k_requests" else "slower"
            result.row.why_not = f"{worse} than {format_name(winner, result)}"
        elif abs(math.log((result.rate or 1) / (winner.rate or 1))) < NEAR:
            result.row.why_not = f"tied with {format_name(winner, result)}"
            tied.append(result)
        else:
            result.row.why_not = f"too noisy to rank against {format_name(winner, result)}"
            unsettled.append(result)
    return Decision(group, ruled_out, winner, tied, unsettled)


def format_name(result: Result, beside: Result) -> str:
    """The variant's label, with its batch size where that is what differs."""
    differs = result.row.batch_size != beside.row.batch_size
    return result.row.variant_label + (f" at batch size {result.row.batch_size}" if differs else "")
