"""Gating one sweep: is any variant confirmed slower than its baseline?"""

from collections.abc import Iterator, Sequence
from typing import Any

from gensweep.analysis.compare.findings import (
    EXIT_STATUS,
    CellComparison,
    Change,
    Comparison,
    Finding,
    Limits,
    get_severity,
    select_worst_outcome,
)
from gensweep.analysis.compare.noise import OWN
from gensweep.analysis.compare.selection import parse_cell_filter
from gensweep.analysis.document import Document


def compare_variants(document: Document, conditions: Sequence[str]) -> Comparison:
    """Each selected cell as NEW, against its baseline as OLD."""
    rows, is_selected = document["cells"], parse_cell_filter(conditions, document["cells"])
    cells = []
    for row, detail in zip(rows, document["details"], strict=True):
        if row["baseline"] or detail["baseline"] is None or not is_selected(row):
            continue
        baseline = rows[detail["baseline"]]
        findings = list(_check_variant(row, baseline))
        rates = baseline["tokens_per_s"], row["tokens_per_s"]
        ratio = row.get("confirmed_speedup") or row["speedup"]
        change = Change(
            *rates, ratio, row["speedup_low"], row["speedup_high"], row["verdict"] and OWN
        )
        names = row["cell_id"], row["model"], row["variant_label"], row["workload_label"]
        changes = {"tokens_per_s": change} if all(rates) else {}
        cells.append(
            CellComparison(
                *names,
                baseline["status"],
                row["status"],
                select_worst_outcome(findings),
                findings,
                changes,
            )
        )
    findings = []
    if not any(cell.changes for cell in cells):
        findings.append(
            Finding("broken", "No variant ran beside its baseline, so nothing was compared.")
        )
    outcome = select_worst_outcome(
        [*findings, *(finding for cell in cells for finding in cell.findings)]
    )
    sweep = f"{document['name']}, {document['created_at']}"
    return Comparison(
        old=f"the baseline of {sweep}",
        new="its other variants",
        limits=Limits(min_speed_ratio=1),
        outcome=outcome,
        exit_status=EXIT_STATUS[outcome],
        findings=findings,
        notes=[],
        differences=None,
        cells=sorted(cells, key=lambda cell: -get_severity(cell.outcome)),
    )


def _check_variant(row: dict[str, Any], baseline: dict[str, Any]) -> Iterator[Finding]:
    if failed := next((one for one in (row, baseline) if one["status"] == "failed"), None):
        yield Finding("broken", f"{failed['variant_label']} failed: {failed['reason']}")
    elif row["status"] == baseline["status"] == "ok":
        if row["disturbed"]:
            yield Finding("inconclusive", "disturbed")
        elif row["verdict"] == "slower":
            yield Finding("regression", "confirmed slower than the baseline")
        elif not row["verdict"] and (row["speedup"] or 0) < 1:
            yield Finding("inconclusive", "may be slower, and had no confirm rounds")
