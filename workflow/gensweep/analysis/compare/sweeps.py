"""Compare two sweeps, cell by cell."""

from collections.abc import Iterator, Sequence

from gensweep.analysis.compare import checks
from gensweep.analysis.compare.changes import (
    TIMINGS,
    MeasuredCell,
    compute_changes,
    count_changed_outputs,
    index_cells,
)
from gensweep.analysis.compare.environment import list_differences
from gensweep.analysis.compare.findings import (
    EXIT_STATUS,
    CellComparison,
    Comparison,
    Finding,
    Limits,
    get_severity,
    select_worst_outcome,
)
from gensweep.analysis.compare.noise import BORROWED, SURVEY
from gensweep.analysis.compare.selection import parse_cell_filter
from gensweep.analysis.document import Document
from gensweep.analysis.redaction import redact_document
from gensweep.core.columns import USUAL_LENGTH
from gensweep.core.formatting import format_count

_NOISE_NOTES = {
    BORROWED: "no confirm rounds, so the spread between processes is borrowed from other cells",
    SURVEY: "no confirm rounds to go by, so the noise is the survey interval of tokens/s, "
    "which misses the spread between processes",
}


def compare_sweeps(
    old: Document, new: Document, limits: Limits, conditions: Sequence[str] = ()
) -> Comparison:
    """With no limit at all, only a cell that now fails or has lost its `pass` sets the status."""
    if old.get("redacted") or new.get("redacted"):  # so that their paths match
        old, new = redact_document(old), redact_document(new)
    is_selected = parse_cell_filter(conditions, old["cells"] + new["cells"])
    before, after = index_cells(old), index_cells(new)
    cells = [
        _compare_cell(cell.row, before.get(cell_id), after.get(cell_id), limits)
        for cell_id, cell in (before | after).items()
        if is_selected(cell.row) or (cell_id in before and is_selected(before[cell_id].row))
    ]
    findings = list(_check_coverage(cells, limits))
    notes = list(_list_notes(cells, limits))
    if limits == Limits():
        findings, notes = [], [*(finding.reason for finding in findings), *notes]
    outcome = select_worst_outcome(
        [*findings, *(finding for cell in cells for finding in cell.findings)]
    )
    if new["created_at"] < old["created_at"]:
        notes.insert(0, "NEW was made before OLD. Are they the right way round?")
    return Comparison(
        old=f"{old['name']}, {old['created_at']}",
        new=f"{new['name']}, {new['created_at']}",
        limits=limits,
        outcome=outcome,
        exit_status=EXIT_STATUS[outcome],
        findings=findings,
        notes=notes,
        differences=list_differences(old, new),
        cells=sorted(cells, key=_get_sort_key),
    )


def _compare_cell(
    names: dict[str, str], old: MeasuredCell | None, new: MeasuredCell | None, limits: Limits
) -> CellComparison:
    findings = list(checks.check_status(old, new, limits))
    changes, remarks = {}, []
    if old and new and old.row["status"] == new.row["status"] == "ok":
        changes = compute_changes(old, new)
        findings += dict.fromkeys(checks.check_measurements(old, new, changes, limits))
        remarks = list(_list_remarks(old, new))
    return CellComparison(
        cell_id=names["cell_id"],
        model=names["model"],
        variant=names["variant_label"],
        workload=names["workload_label"],
        old_status=old.row["status"] if old else None,
        new_status=new.row["status"] if new else None,
        outcome=select_worst_outcome(findings),
        findings=findings,
        changes=changes,
        remarks=remarks,
    )


def _list_remarks(old: MeasuredCell, new: MeasuredCell) -> Iterator[str]:
    """What may explain a change."""
    for column in ("hardware", "allocation", "threads", "scheme"):
        if old.row[column] != new.row[column]:
            yield f"{column} went from {old.row[column] or 'none'} to {new.row[column] or 'none'}"
    for name, cell in (("OLD", old), ("NEW", new)):
        yield from (f"{flag} in {name}" for flag in ("disturbed", "slowing") if cell.row[flag])
    if old.measurement == new.measurement:
        yield "the same timing in both"
    if changed_count := count_changed_outputs(old, new):
        yield f"{changed_count} of {len(old.outputs)} outputs changed"
    before, after = old.row["output_tokens"], new.row["output_tokens"]
    if before and after and not USUAL_LENGTH[0] <= after / before <= USUAL_LENGTH[1]:
        yield f"writes {after / before:.2f}× as many tokens"


def _check_coverage(cells: list[CellComparison], limits: Limits) -> Iterator[Finding]:
    """A limit that met no figure has checked nothing, and must not look like a pass."""
    if not any(cell.changes for cell in cells):
        yield Finding("broken", "No cell ran in both sweeps, so nothing was compared.")
        return
    compared = {
        column
        for cell in cells
        for column, change in cell.changes.items()
        if change.old is not None and change.new is not None
    }
    for columns, _ in checks.list_column_limits(limits):
        if compared.isdisjoint(columns):
            yield Finding("inconclusive", f"No cell has {' or '.join(columns)} in both sweeps.")


def _list_notes(cells: list[CellComparison], limits: Limits) -> Iterator[str]:
    for source, note in _NOISE_NOTES.items():
        for column in TIMINGS:
            found = sum(column in c.changes and c.changes[column].noise == source for c in cells)
            if found:
                yield f"{column} of {format_count(found, 'cell')}: {note}."
    if vague := sum(cell.outcome == "pass" and _may_exceed_limits(cell, limits) for cell in cells):
        yield f"{format_count(vague, 'cell')} passed with an interval that reaches past the limit."


def _may_exceed_limits(cell: CellComparison, limits: Limits) -> bool:
    return any(
        end is not None and checks.is_past(column, end, limit)
        for columns, limit in checks.list_column_limits(limits)
        for column, change in cell.changes.items()
        if column in columns
        for end in (change.ratio_low, change.ratio_high)
    )


def _get_sort_key(cell: CellComparison) -> tuple[int, float]:
    speed = cell.changes.get("tokens_per_s")
    return -get_severity(cell.outcome), speed.ratio if speed and speed.ratio is not None else 1
