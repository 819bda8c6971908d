"""Intervals and verdicts. Rates are compared as logarithms, so intervals are ratios."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

SAME_WITHIN = 0.05
# With fewer values than this, even the largest lies below the true p95 in over 5% of samples.
P95_MIN_VALUES = 59


@dataclass(frozen=True)
class Interval:
    """An estimate with its confidence interval."""

    value: float
    low: float
    high: float


def compute_t_half_width(values: Sequence[float]) -> float:
    """Half the width of Student's 95% interval for the mean of two or more values."""
    quantile = special.stdtrit(len(values) - 1, 0.975)
    return float(quantile * np.std(values, ddof=1) / math.sqrt(len(values)))


def estimate_paired_ratio(
    rates: Sequence[float], baseline_rates: Sequence[float], other_half_width: float = 0
) -> Interval:
    """The geometric mean of round-by-round ratios, with a 95% t interval on their logarithms.

    `other_half_width` is an independent error that all the rounds share.
    """
    logs = [math.log(a / b) for a, b in zip(rates, baseline_rates, strict=True)]
    mean, half = float(np.mean(logs)), math.hypot(compute_t_half_width(logs), other_half_width)
    return Interval(math.exp(mean), math.exp(mean - half), math.exp(mean + half))


def classify_speedup(speedup: Interval) -> str:
    """`same` comes first: a difference within ±5% may be real, but is no reason to switch."""
    if speedup.low >= 1 - SAME_WITHIN and speedup.high <= 1 + SAME_WITHIN:
        return "same"
    if speedup.low > 1:
        return "faster"
    return "slower" if speedup.high < 1 else "unclear"


def compute_p95(values: Sequence[float]) -> float | None:
    """The 95th percentile, where there are enough values to support one."""
    return float(np.percentile(values, 95)) if len(values) >= P95_MIN_VALUES else None


def is_slowing(rates: Sequence[float]) -> bool:
    """Whether rates fall steadily, and the last third is over 5% below the first."""
    third = len(rates) // 3
    if third < 2 or np.median(rates[-third:]) > (1 - SAME_WITHIN) * np.median(rates[:third]):
        return False
    from scipy import stats  # slow to import, and seldom needed

    return bool(stats.kendalltau(range(len(rates)), rates, alternative="less").pvalue < 0.01)
