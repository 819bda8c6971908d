"""The columns of `refresh_every` and `logprobs`, as pure functions of a cell's records."""

import math
from statistics import fmean

from gensweep.core.columns import Row
from gensweep.core.records import Timing
from gensweep.core.statistics import compute_t_half_width

CLIP_RANGE = 0.2  # PPO's usual epsilon


def amortize_rate(row: Row, tokens_per_s: float) -> float:
    """`tokens_per_s` with one refresh per `row.refresh_every` requests, if the row has any."""
    if not (tokens_per_s and row.refresh_s and row.refresh_every and row.new_tokens):
        return tokens_per_s
    return 1 / (1 / tokens_per_s + row.refresh_s / (row.refresh_every * row.new_tokens))


def get_generation_share(row: Row) -> float:
    """The share of the amortized time in which the engine generates."""
    return (row.amortized_tokens_per_s or row.tokens_per_s or 1) / (row.tokens_per_s or 1)


def get_request_rate(row: Row) -> float:
    """Requests a second, amortized if the row has refreshes."""
    return row.amortized_requests_per_s or row.requests_per_s or 0


def estimate_refresh_half_width(row: Row, timing: Timing) -> float:
    """What the refreshes' noise adds around the logarithm of the amortized rate."""
    seconds = [refresh.seconds for refresh in timing.refreshes]
    if not seconds:
        return 0
    return (1 - get_generation_share(row)) * compute_t_half_width(seconds) / fmean(seconds)


def fill_refresh(row: Row, timing: Timing) -> None:
    """Fill in the refresh time and the amortized rates, after the plain rates."""
    assert row.tokens_per_s and row.new_tokens
    row.refresh_s = fmean(refresh.seconds for refresh in timing.refreshes)
    rate = row.amortized_tokens_per_s = amortize_rate(row, row.tokens_per_s)
    row.amortized_requests_per_s = rate / row.new_tokens
    if row.tokens_per_s_high:
        generation = get_generation_share(row) * math.log(row.tokens_per_s_high / row.tokens_per_s)
        factor = math.exp(math.hypot(generation, estimate_refresh_half_width(row, timing)))
        row.amortized_tokens_per_s_low = rate / factor
        row.amortized_tokens_per_s_high = rate * factor


def fill_logprob_errors(row: Row, log_ratios: list[float]) -> None:
    """Fill in how far the cell's log-probabilities are from the source model's."""
    errors = list(map(abs, log_ratios))
    low, high = math.log(1 - CLIP_RANGE), math.log(1 + CLIP_RANGE)
    row.logprob_error_mean, row.logprob_error_max = fmean(errors), max(errors)
    row.logprob_clipped_share = fmean(not low <= ratio <= high for ratio in log_ratios)
