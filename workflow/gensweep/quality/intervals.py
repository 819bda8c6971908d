"""Confidence intervals for quality figures. Positions within one output are not independent."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from gensweep.core.statistics import Interval

RESAMPLE_COUNT = 2000
RESAMPLE_BLOCK = 200  # bounds memory for thousands of outputs


def estimate_ratio(
    totals: Sequence[float], counts: Sequence[int], confidence: float = 0.95
) -> Interval:
    """Σ totals ÷ Σ counts, with a percentile interval from resampling whole outputs."""
    value = sum(totals) / sum(counts)
    if len({total / count for total, count in zip(totals, counts, strict=True)}) == 1:
        return Interval(value, value, value)
    rng, pairs = np.random.default_rng(0), np.array([totals, counts], float)
    sums = np.hstack(
        [
            pairs[:, rng.integers(len(counts), size=(RESAMPLE_BLOCK, len(counts)))].sum(-1)
            for _ in range(RESAMPLE_COUNT // RESAMPLE_BLOCK)
        ]
    )
    low, high = np.quantile(sums[0] / sums[1], [(1 - confidence) / 2, (1 + confidence) / 2])
    return Interval(value, float(low), float(high))


def estimate_share(hits: float, count: int, confidence: float = 0.95) -> Interval:
    """Clopper and Pearson's exact interval for independent trials."""
    tail, misses = (1 - confidence) / 2, count - hits
    low = special.betaincinv(hits, misses + 1, tail) if hits > 0 else 0
    high = special.betaincinv(hits + 1, misses, 1 - tail) if misses > 0 else 1
    return Interval(hits / count, float(low), float(high))


def estimate_agreement(
    hits: Sequence[int], counts: Sequence[int], confidence: float = 0.95
) -> Interval:
    """Resampling is too sure when misses are rare, so the exact interval widens it."""
    resampled = estimate_ratio(hits, counts, confidence)
    exact = estimate_share(sum(hits), sum(counts), confidence)
    return Interval(exact.value, min(resampled.low, exact.low), max(resampled.high, exact.high))


def compute_upper_tail(hits: int, count: int, probability: float) -> float:
    """The chance of `hits` or more in `count` independent trials."""
    return float(special.bdtrc(hits - 1, count, probability)) if hits else 1.0
