"""A comparison for people: in a terminal, a pull request or a CI summary."""

from collections import Counter
from collections.abc import Callable

from gensweep.analysis.compare.findings import CellComparison, Change, Comparison, Limits
from gensweep.core.formatting import (
    format_count,
    format_interval,
    format_number,
    format_percent,
    format_ratio,
)
from gensweep.report.markdown_syntax import escape_markdown, render_bullets, render_table
from gensweep.report.summary import format_property

MAX_ROWS = 100

_COLUMNS: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "tokens_per_s": ("Tokens/s", format_number),
    "ttft_ms": ("First token, ms", format_number),
    "latency_ms": ("Whole call, ms", format_number),
    "peak_rss_mb": ("Memory, MB", format_number),
    "peak_vram_mb": ("Device memory, MB", format_number),
    "top1_agreement": ("Top-1", format_percent),
    "task_score": ("Task score", format_percent),
}


def render_comparison(comparison: Comparison) -> str:
    """The outcome, then the cells from worst to best, then what differs around them."""
    gated = comparison.limits != Limits()
    tally = Counter(_describe_result(cell, gated) for cell in comparison.cells)
    blocks = [
        f"## gensweep compare: {comparison.outcome}"
        if gated or comparison.exit_status
        else "## gensweep compare",
        render_bullets(
            [
                f"OLD: {comparison.old}",
                f"NEW: {comparison.new}",
                "Cells: " + ", ".join(f"{n:,} {result}" for result, n in tally.items()),
                f"Limits: {_describe_limits(comparison.limits)}",
                *(finding.reason for finding in comparison.findings),
                *comparison.notes,
            ]
        ),
    ]
    listed = [cell for cell in comparison.cells if _describe_result(cell, gated) != "unsupported"]
    if listed:
        titles = [title for title, _ in _COLUMNS.values()]
        rows = [_format_row(cell, gated) for cell in listed[:MAX_ROWS]]
        blocks.append(
            render_table(["Result", "Model", "Variant", "Workload", *titles, "Why"], rows)
        )
        blocks.append("Figures read OLD → NEW, then NEW ÷ OLD with its 95% interval.")
    if rest := listed[MAX_ROWS:]:
        blocks.append(
            escape_markdown(f"Use --format json for {format_count(len(rest), 'more cell')}.")
        )
    if comparison.differences:
        changed = [
            [d.subject, format_property(d.old), format_property(d.new)]
            for d in comparison.differences
        ]
        blocks += ["### What differs", render_table(["Subject", "OLD", "NEW"], changed)]
    elif comparison.differences is not None:
        blocks.append("The machine, packages and weights are the same, as far as both record them.")
    return "\n\n".join(blocks) + "\n"


def _describe_limits(limits: Limits) -> str:
    phrases = {
        "tokens/s at least {:g}×": limits.min_speed_ratio,
        "first-token time at most {:g}×": limits.max_ttft_ratio,
        "whole-call time at most {:g}×": limits.max_latency_ratio,
        "memory at most {:g}×": limits.max_memory_ratio,
        "quality down by at most {:g}": limits.max_quality_drop,
    }
    given = [phrase.format(limit) for phrase, limit in phrases.items() if limit is not None]
    return (
        "; ".join(given)
        or "none, so only a new failure sets the exit status. Add --fail-below 0.95 for a gate."
    )


def _describe_result(cell: CellComparison, gated: bool) -> str:
    if cell.findings:
        return cell.outcome
    if cell.changes:
        return "pass" if gated else "compared"
    if cell.new_status == "ok":
        return "new"
    return cell.new_status or "removed"


def _format_row(cell: CellComparison, gated: bool) -> list[str]:
    figures = [
        _format_change(cell.changes[column], show) if column in cell.changes else ""
        for column, (_, show) in _COLUMNS.items()
    ]
    reasons = dict.fromkeys([*(finding.reason for finding in cell.findings), *cell.remarks])
    names = [cell.model, cell.variant, cell.workload]
    return [_describe_result(cell, gated), *names, *figures, "; ".join(reasons)]


def _format_change(change: Change, show: Callable[[float | None], str]) -> str:
    text = f"{show(change.old)} → {show(change.new)}"
    if change.ratio is not None:
        text += f", {format_ratio(change.ratio)}"
    if spread := format_interval(change.ratio_low, change.ratio_high, "{:.2f}".format):
        text += f" ({spread})"
    return text
