"""The reasons for which a cell does not pass."""

from collections.abc import Iterator

from gensweep.analysis.compare.changes import (
    MEMORY,
    QUALITY,
    TIMINGS,
    MeasuredCell,
    count_changed_outputs,
)
from gensweep.analysis.compare.findings import Change, Finding, Limits, Outcome


def list_column_limits(limits: Limits) -> list[tuple[tuple[str, ...], float]]:
    """Each limit that was given, with the columns that it applies to."""
    pairs = [
        (("tokens_per_s",), limits.min_speed_ratio),
        (("ttft_ms",), limits.max_ttft_ratio),
        (("latency_ms",), limits.max_latency_ratio),
        (MEMORY, limits.max_memory_ratio),
        (QUALITY, limits.max_quality_drop),
    ]
    return [(columns, limit) for columns, limit in pairs if limit is not None]


def check_status(
    old: MeasuredCell | None, new: MeasuredCell | None, limits: Limits
) -> Iterator[Finding]:
    """A failure in NEW counts even if OLD had it too, or a nightly job would get used to it."""
    ran_before = old is not None and old.row["status"] == "ok"
    if new is None:
        if ran_before and limits != Limits():
            yield Finding("broken", "missing from NEW")
    elif new.row["status"] == "failed" or (ran_before and new.row["status"] != "ok"):
        yield Finding("broken", f"{new.row['status']} in NEW: {new.row['reason']}")


def check_measurements(
    old: MeasuredCell, new: MeasuredCell, changes: dict[str, Change], limits: Limits
) -> Iterator[Finding]:
    """For a cell that ran in both sweeps."""
    if old.measurement == new.measurement and limits != Limits():
        yield Finding("broken", "NEW reuses OLD's timing; run the sweep with --fresh")
    disturbed = [name for name, cell in (("OLD", old), ("NEW", new)) if cell.row["disturbed"]]
    for columns, limit in list_column_limits(limits):
        for column in filter(changes.__contains__, columns):
            change = changes[column]
            if change.new is None:
                yield Finding("broken", f"{column} is no longer measured")
            elif change.old is None:
                continue
            elif column in QUALITY:
                yield from _check_quality(column, old, new, limit)
            elif old.row["hardware"] != new.row["hardware"]:
                yield Finding("inconclusive", "ran on other hardware")
            elif column in TIMINGS and disturbed:
                yield Finding("inconclusive", f"disturbed in {' and '.join(disturbed)}")
            else:
                yield from _check_ratio(column, change, limit)
    yield from _check_load(
        old, new, limits, is_comparable=not disturbed and old.row["hardware"] == new.row["hardware"]
    )
    gates = old.row["quality_gate"], new.row["quality_gate"]
    if limits.max_quality_drop is not None:
        yield from _check_outputs(old, new, limits.max_quality_drop)
    if gates in (("pass", "fail"), ("pass", "unclear")):
        reason = f"quality_gate went from pass to {gates[1]}"
        yield Finding("regression" if gates[1] == "fail" else "inconclusive", reason)


def _check_load(
    old: MeasuredCell, new: MeasuredCell, limits: Limits, is_comparable: bool
) -> Iterator[Finding]:
    """A saturated server keeps its tokens/s while it holds fewer users."""
    outcome: Outcome = "regression" if is_comparable else "inconclusive"
    if old.row.get("meets_limits") and not new.row.get("meets_limits"):
        yield Finding(outcome, "no longer meets its limits under load")
    for column in ("concurrency", "request_rate"):
        before, after = old.row.get(column), new.row.get(column)
        if before and after and after < (limits.min_speed_ratio or 0) * before:
            yield Finding(outcome, f"{column} went from {before:g} to {after:g}")


def _check_outputs(old: MeasuredCell, new: MeasuredCell, limit: float) -> Iterator[Finding]:
    """Agreement is measured against each sweep's own source model, so it misses a change of that.

    With the same weights, a variant's near-ties may flip and a sampler's generator may change.
    """
    changed_count = count_changed_outputs(old, new)
    if changed_count <= limit * len(old.outputs):
        return
    reason = f"{changed_count} of {len(old.outputs)} outputs changed, past the limit of {limit:g}"
    if None not in (old.weights[0], new.weights[0]) and old.weights != new.weights:
        yield Finding("regression", f"{reason}, and the weights or the adapter differ")
    elif not new.is_sampled:
        were_exact = old.row["identical_outputs"] == new.row["identical_outputs"] == 1
        cause = ", so the source model's own did" if were_exact else ""
        yield Finding("regression" if were_exact else "inconclusive", reason + cause)


def is_past(column: str, ratio: float, limit: float) -> bool:
    return ratio < limit if column == "tokens_per_s" else ratio > limit


def _check_ratio(column: str, change: Change, limit: float) -> Iterator[Finding]:
    """A timing past its limit is a regression only if noise cannot explain it."""
    if change.ratio is None or not is_past(column, change.ratio, limit):
        return
    reason = f"{column} is {change.ratio:.3f}× OLD's, past the limit of {limit:g}×"
    if column not in TIMINGS:
        yield Finding("regression", reason)
    elif change.ratio_low is None or change.ratio_high is None:
        yield Finding("inconclusive", f"{reason}, but its noise is unknown")
    elif change.ratio_low <= 1 <= change.ratio_high:
        yield Finding("inconclusive", f"{reason}, but within the noise")
    else:
        yield Finding("regression", reason)


def _check_quality(
    column: str, old: MeasuredCell, new: MeasuredCell, limit: float
) -> Iterator[Finding]:
    """Scores on the same positions have no sampling noise between them; others do."""
    drop = round(old.row[column] - new.row[column], 9)  # 0.97 - 0.96 is not above 0.01
    if drop <= limit:
        return
    reason = f"{column} fell by {drop:.3g}, past the limit of {limit:g}"
    resampled = len({(one.row["quality_positions"], one.scored_tokens) for one in (old, new)}) > 1
    record_counts = {one.row.get("scored_records") for one in (old, new)}
    low, high = old.row["top1_low"], new.row["top1_high"]
    if column == "top1_agreement" and resampled and None not in (low, high) and low <= high:
        yield Finding("inconclusive", f"{reason}, but on other positions and within the intervals")
    elif column == "task_score" and len(record_counts - {None}) > 1:
        yield Finding("inconclusive", f"{reason}, but score_sample differs")
    else:
        yield Finding("regression", reason)
