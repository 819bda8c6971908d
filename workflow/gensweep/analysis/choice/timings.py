"""Ranking timings that were never paired: of different models, or on different machines."""

import math
from statistics import fmean
from typing import Literal

from gensweep.analysis.choice.candidate import Candidate
from gensweep.analysis.document import ObjectiveName
from gensweep.analysis.recommend import NEAR
from gensweep.core.statistics import SAME_WITHIN, compute_t_half_width

COST = "cost_per_1k_requests"
CAPACITIES = ("concurrency", "request_rate")
# Twice the margin of paired rounds, since no interval sees a machine's drift between two jobs.
UNPAIRED_MARGIN = math.log(1 + 2 * SAME_WITHIN)
Bounds = tuple[float, float]  # logarithms of ratios to the cell's own figure; more is better


def select_column(objective: ObjectiveName, candidates: list[Candidate]) -> str:
    """The per-request figure that ranks `candidates`, which share a workload point."""
    point = candidates[0].detail["point"]
    capacity = next((key for key in CAPACITIES if point.get(key) == "search"), None)
    is_fixed_rate = bool(point.get("request_rate")) and not capacity
    prices = {one.cell["price_per_hour"] for one in candidates}
    if is_fixed_rate:  # every server that keeps up has the same throughput
        return COST if objective == "cost" and len(prices) > 1 else "latency_ms"
    if objective == "cost" and any(prices):
        return COST
    if point.get("refresh_every"):
        return "amortized_requests_per_s"
    if objective == "cost":
        return "requests_per_s"
    return capacity or ("requests_per_s" if objective == "throughput" else "latency_ms")


def compute_merit(candidate: Candidate, column: str) -> float:
    """The logarithm of the column's value, signed so that more is better."""
    if not (value := candidate.cell.get(column)):
        return -math.inf
    return -math.log(value) if column in (COST, "latency_ms") else math.log(value)


def _list_round_logs(candidate: Candidate, column: str) -> list[float]:
    """Each confirm round's rate ÷ the survey's, as a logarithm, if `column` follows that rate."""
    cell = candidate.cell
    if column in CAPACITIES or cell["latency_ms_high"] or cell.get("amortized_tokens_per_s"):
        return []
    rates = candidate.detail.get("confirm_tokens_per_s", [])
    return [math.log(max(rate, 1e-9) / cell["tokens_per_s"]) for rate in rates]


def _estimate_shift(candidate: Candidate, column: str) -> float:
    """The survey's process counts as one more round."""
    return fmean([0, *_list_round_logs(candidate, column)])


def estimate_rank_key(candidate: Candidate, column: str) -> tuple[float, float]:
    """The merit over all of the cell's processes and, between equal capacities, its speed there."""
    speed_column = "latency_ms" if column == "request_rate" else "requests_per_s"
    merit = compute_merit(candidate, column) + _estimate_shift(candidate, column)
    return merit, compute_merit(candidate, speed_column)


def _estimate_noise(candidate: Candidate, column: str) -> tuple[Bounds, Bounds | None]:
    """The figure's 95% interval and, if it was sampled more than once, the samples' range."""
    cell, detail = candidate.cell, candidate.detail
    if column in CAPACITIES:
        return (0, 0), None
    if column == "latency_ms" and (high := cell["latency_ms_high"]):
        low = cell["latency_ms_low"] or 1e-9
        return (math.log(cell[column] / high), math.log(cell[column] / low)), None
    if rate := cell.get("amortized_tokens_per_s"):
        high = cell["amortized_tokens_per_s_high"]
        half_width = math.log(high / rate) if high else NEAR
        return (-half_width, half_width), None

    def compute_logs(rates: list[float]) -> list[float]:
        return [math.log(max(rate, 1e-9) / cell["tokens_per_s"]) for rate in rates]

    shift, rounds = _estimate_shift(candidate, column), detail.get("confirm_tokens_per_s", [])
    if len(logs := [one - shift for one in compute_logs(rounds)]) > 1:
        # Fresh processes show more noise than the survey can, which may itself have been lucky.
        mean, half_width = fmean(logs), compute_t_half_width(logs)
        interval = min(0, mean - half_width), max(0, mean + half_width)
    elif cell["tokens_per_s_high"]:
        low, high = compute_logs([cell["tokens_per_s_low"], cell["tokens_per_s_high"]])
        interval, logs = (low, high), compute_logs(detail.get("pass_tokens_per_s", []))
    else:
        return (-NEAR, NEAR), None
    return interval, (min(0, *logs), max(0, *logs)) if logs else None


def compare_timings(
    candidate: Candidate, other: Candidate, column: str
) -> Literal["apart", "tied", "unsettled"]:
    """Whether the two figures clearly differ, are near, or are far apart but too noisy to rank."""
    behind, ahead = sorted((candidate, other), key=lambda one: estimate_rank_key(one, column))
    gap = estimate_rank_key(ahead, column)[0] - estimate_rank_key(behind, column)[0]
    (interval, extremes), (other_interval, other_extremes) = (
        _estimate_noise(one, column) for one in (ahead, behind)
    )
    if gap > UNPAIRED_MARGIN and gap + interval[0] > other_interval[1]:
        return "apart"
    if extremes and other_extremes and gap + extremes[0] - other_extremes[1] > NEAR:
        return "apart"
    return "tied" if gap < NEAR else "unsettled"
