"""The limits that a comparison is given, and what it finds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["pass", "inconclusive", "regression", "broken"]

# From best to worst. 1 is Python's status for a crash, and 2 is for bad input.
EXIT_STATUS: dict[Outcome, int] = {"pass": 0, "inconclusive": 4, "regression": 3, "broken": 5}


def get_severity(outcome: Outcome) -> int:
    return list(EXIT_STATUS).index(outcome)


@dataclass(frozen=True)
class Limits:
    """Ratios are NEW ÷ OLD. A limit of None is not checked."""

    min_speed_ratio: float | None = None
    max_ttft_ratio: float | None = None
    max_memory_ratio: float | None = None
    max_quality_drop: float | None = None
    max_latency_ratio: float | None = None


@dataclass(frozen=True)
class Finding:
    """One reason not to pass."""

    outcome: Outcome
    reason: str


def select_worst_outcome(findings: Iterable[Finding]) -> Outcome:
    outcomes: list[Outcome] = ["pass", *(finding.outcome for finding in findings)]
    return max(outcomes, key=get_severity)


@dataclass(frozen=True)
class Change:
    """One column of one cell, in both sweeps."""

    old: float | None
    new: float | None
    ratio: float | None = None
    ratio_low: float | None = None  # the 95% interval, for timings
    ratio_high: float | None = None
    noise: str | None = None  # where that interval comes from


@dataclass(frozen=True)
class CellComparison:
    """One cell, under its names in NEW if it is there."""

    cell_id: str
    model: str
    variant: str
    workload: str
    old_status: str | None  # None where the sweep lacks the cell
    new_status: str | None
    outcome: Outcome
    findings: list[Finding]
    changes: dict[str, Change] = field(default_factory=dict)  # by column of results.csv
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Difference:
    """A property of the machine, a library or a model that is not the same in both sweeps."""

    subject: str
    old: object
    new: object


@dataclass(frozen=True)
class Comparison:
    """Everything that `gensweep compare` prints."""

    old: str
    new: str
    limits: Limits
    outcome: Outcome
    exit_status: int
    findings: list[Finding]  # those about the sweeps as a whole
    notes: list[str]
    differences: list[Difference] | None  # None within one sweep
    cells: list[CellComparison]  # worst first
