"""Whether a load point meets its limits. A failed request misses every latency limit."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count, pairwise
from statistics import median
from typing import Literal

import numpy as np
from scipy import special

from gensweep.core.records import LoadPoint, Sequence

# "observed": the sample's own share of misses is within the limit. "proven": a one-sided binomial
# test shows that the true share is. "unrefuted": that test does not show the opposite.
Standard = Literal["observed", "proven", "unrefuted"]
SIGNIFICANCE = 0.05
MAX_ERROR_SHARE = 0.01  # unless a constraint gives another
# The client is the bottleneck if it runs this late, and by this share of the first-token time.
MAX_LAG_S, MAX_LAG_SHARE = 0.025, 0.1


def get_ttft_s(sequence: Sequence) -> float | None:
    """From the call's start, or from when the request was due."""
    return sequence.token_times_s[0] if sequence.token_times_s else None


def compute_tpot_s(sequence: Sequence) -> float | None:
    """(last − first) ÷ (tokens − 1); None unless tokens came at two different times."""
    times = sequence.token_times_s
    return (times[-1] - times[0]) / (len(times) - 1) if times and times[-1] > times[0] else None


METRICS: dict[str, Callable[[Sequence], float | None]] = {
    "ttft": get_ttft_s,
    "tpot": compute_tpot_s,
    "latency": lambda sequence: sequence.seconds,
}
# Each column that is a percentile over requests: its metric, and the share that may lie above it.
PERCENTILES = {
    f"{name}{suffix}_ms": (metric, share)
    for name, metric in METRICS.items()
    for suffix, share in (("", 0.5), ("_p95", 0.05), ("_p99", 0.01))
}
LOAD_COLUMNS = (*PERCENTILES, "itl_p95_ms", "error_share")


def list_requests(point: LoadPoint) -> list[Sequence]:
    """The timed ones."""
    return [sequence for window in point.windows for sequence in window.sequences]


def is_miss(request: Sequence, column: str, limit_ms: float) -> bool:
    """Whether the request failed, or took longer than a limit on `column` allows."""
    seconds = PERCENTILES[column][0](request)
    if seconds is None:  # a reply that came in one piece has no time per token
        return bool(request.error) or request.output_tokens > 1
    return bool(request.error) or 1000 * seconds > limit_ms


def compute_itl_p95_ms(requests: list[Sequence]) -> float | None:
    """Over the gaps between chunks of all requests."""
    gaps = [b - a for one in requests for a, b in pairwise(one.token_times_s or ()) if b > a]
    return 1000 * float(np.percentile(gaps, 95)) if gaps else None


def count_required_requests(constraints: dict[str, float], miss_count: int) -> int:
    """The least sample that can prove the tightest percentile despite `miss_count` misses."""
    share = min((PERCENTILES[one][1] for one in constraints if one in PERCENTILES), default=0.5)
    return next(
        n for n in count(miss_count + 1) if special.bdtr(miss_count, n, share) < SIGNIFICANCE
    )


def describe_client_overload(point: LoadPoint) -> str | None:
    """Why the point measures our client and not the server, if it does."""
    first_token_s = median([get_ttft_s(one) or 0 for one in list_requests(point)])
    if point.client_lag_s > max(MAX_LAG_S, MAX_LAG_SHARE * first_token_s):
        return f"the client was the bottleneck: it ran {1000 * point.client_lag_s:.0f} ms late"
    return None


def find_violation(
    point: LoadPoint, constraints: dict[str, float], standard: Standard
) -> str | None:
    """The first reason for which the point does not meet its limits."""
    return describe_client_overload(point) or next(
        _list_violations(point, constraints, standard), None
    )


def _list_violations(
    point: LoadPoint, constraints: dict[str, float], standard: Standard
) -> Iterator[str]:
    requests = list_requests(point)
    errors = Counter(request.error for request in requests if request.error)
    max_error_share = constraints.get("error_share", MAX_ERROR_SHARE)
    error_standard: Standard = "observed" if standard == "proven" else standard
    if not _is_within(errors.total(), len(requests), max_error_share, error_standard):
        yield f"{errors.total()} of {len(requests)} requests failed ({errors.most_common(1)[0][0]})"
    if point.backlog_growth > (0.5 if standard == "proven" else 1):
        yield f"its queue keeps growing at {point.load:.3g} requests a second"
    for column, limit in constraints.items():
        if column in PERCENTILES:
            miss_count = sum(is_miss(request, column, limit) for request in requests)
            if not _is_within(miss_count, len(requests), PERCENTILES[column][1], standard):
                yield f"{miss_count} of {len(requests)} requests miss {column} ≤ {limit:g}"
        elif column == "itl_p95_ms":
            if (value := compute_itl_p95_ms(requests)) is None:
                yield f"{column} was not measured, so its limit of {limit:g} is not met"
            elif value > limit:
                yield f"{column} is {value:.4g}, above the limit of {limit:g}"


def _is_within(miss_count: int, total: int, share: float, standard: Standard) -> bool:
    if standard == "proven":
        return bool(special.bdtr(miss_count, total, share) < SIGNIFICANCE)
    if standard == "unrefuted" and miss_count:
        return bool(special.bdtrc(miss_count - 1, total, min(share, 1)) >= SIGNIFICANCE)
    return miss_count <= share * total
