"""A cell's columns under load, as pure functions of its requests."""

from statistics import fmean
from typing import Any

import numpy as np

from gensweep.analysis.speed import fill_rates
from gensweep.core.columns import Row
from gensweep.core.records import Call, LoadPoint, Sequence, Timing
from gensweep.core.statistics import compute_t_half_width
from gensweep.measure import load_limits
from gensweep.measure.load_limits import PERCENTILES, list_requests
from gensweep.measure.rate import compute_tokens_per_s
from gensweep.specs.cells import Load

COLUMNS_WITH_INTERVAL = ("ttft_p95_ms", "latency_ms")


def find_load_violation(timing: Timing, load: Load) -> str | None:
    """Why the cell does not meet its limits. A capacity must be proven."""
    standard: load_limits.Standard = "observed" if load.value else "proven"
    return load_limits.find_violation(timing.load_points[-1], load.constraints, standard)


def _compute_percentile_ms(requests: list[Sequence], column: str) -> float | None:
    metric, share = PERCENTILES[column]
    values = [value for one in requests if not one.error and (value := metric(one)) is not None]
    return 1000 * float(np.quantile(values, 1 - share)) if values else None


def _compute_goodput(windows: list[Call], constraints: dict[str, float]) -> float:
    """Requests end at the rate of tokens ÷ their length, which no window's edge rounds."""
    successes = [one for window in windows for one in window.sequences if not one.error]
    limits = [(column, limit) for column, limit in constraints.items() if column in PERCENTILES]
    good = [one for one in successes if not any(load_limits.is_miss(one, *pair) for pair in limits)]
    token_count = sum(one.output_tokens for one in successes)
    return compute_tokens_per_s(windows) * len(good) / token_count if good else 0


def _fill_interval(row: Row, column: str, parts: list[float | None]) -> None:
    """Student's interval, from the same figure in each window."""
    value = getattr(row, column)
    if value is not None and len(known := [part for part in parts if part is not None]) > 1:
        half_width = compute_t_half_width(known)
        setattr(row, f"{column}_low", max(0, value - half_width))
        setattr(row, f"{column}_high", value + half_width)


def fill_load(row: Row, timing: Timing, load: Load) -> None:
    """Fill in the rates and latencies of the cell's last load point."""
    point = timing.load_points[-1]
    windows, requests = point.windows, list_requests(point)
    successes = [request for request in requests if not request.error]
    if load.value or not find_load_violation(timing, load):
        setattr(row, load.kind, int(point.load) if load.kind == "concurrency" else point.load)
    row.samples = row.requests = len(requests)
    row.prompts = len({request.prompt for request in requests})
    row.error_share = 1 - len(successes) / len(requests)
    row.prompt_tokens = fmean(request.prompt_tokens for request in successes)
    row.new_tokens = fmean(request.output_tokens for request in successes)
    row.output_tokens = row.new_tokens * len(timing.outputs)
    fill_rates(row, windows, row.new_tokens, stopped_narrow=False)
    for column in PERCENTILES.keys() & vars(row).keys():
        if (
            len(successes) >= load_limits.count_required_requests({column: 0}, 0)
            or "_p9" not in column
        ):
            setattr(row, column, _compute_percentile_ms(requests, column))
    for column in COLUMNS_WITH_INTERVAL:
        parts = [_compute_percentile_ms(window.sequences, column) for window in windows]
        _fill_interval(row, column, parts)
    row.goodput_per_s = _compute_goodput(windows, load.constraints)
    parts = [_compute_goodput([window], load.constraints) for window in windows]
    _fill_interval(row, "goodput_per_s", parts)
    row.itl_p95_ms = load_limits.compute_itl_p95_ms(successes)
    row.client_lag_ms = 1000 * point.client_lag_s


def compute_cached_share(timing: Timing) -> float | None:
    """None unless the server reports its cache."""
    known = [s for call in timing.timed for s in call.sequences if s.cached_tokens is not None]
    total = sum(sequence.prompt_tokens for sequence in known)
    return sum(sequence.cached_tokens or 0 for sequence in known) / total if total else None


def describe_curve(timing: Timing, load: Load) -> list[dict[str, Any]]:
    """The latest run at each load, in rising order. Short runs give rough percentiles."""
    latest: dict[float, LoadPoint] = {point.load: point for point in timing.load_points}
    return [
        {
            "load": value,
            "requests": len(requests := list_requests(point)),
            "tokens_per_s": compute_tokens_per_s(point.windows),
            **{column: _compute_percentile_ms(requests, column) for column in PERCENTILES},
            "violation": load_limits.find_violation(point, load.constraints, "observed"),
        }
        for value, point in sorted(latest.items())
    ]
