"""A cell, and where its records are stored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gensweep.engines.base import Decoding
from gensweep.specs.targets import Runner


@dataclass(frozen=True)
class Load:
    """How requests arrive at a server."""

    kind: Literal["concurrency", "request_rate"]
    value: float | None  # None searches for the most that meets `constraints`
    constraints: dict[str, float]  # those on latencies and errors, which also set the sample size


@dataclass(frozen=True)
class Trial:
    """What a runner is timed on."""

    timing: Path
    prompts: Path
    sample: Path | None  # where outputs can be scored against references
    decoding: Decoding
    batch_size: int
    samples_per_prompt: int
    max_total_tokens: int | None
    check: Path | None = None
    stop: tuple[str, ...] = ()
    json_schema: dict[str, Any] | None = None
    load: Load | None = None
    is_grid: bool = False  # its prompts have an exact length
    times_refresh: bool = False

    @property
    def measurement(self) -> str:
        """Names this one timing."""
        return f"{self.timing.parent.name}/{self.timing.name}"


@dataclass(frozen=True)
class QualityPlan:
    """Where a cell's quality evidence is stored."""

    evidence: Path  # on its timed outputs
    supplements: Path  # holds numbered entries, which are made only while the verdict is open
    supplement_prompts: Path
    is_source: bool  # the source model itself, at its own precision or a wider one

    def get_evidence_entry(self, number: int) -> Path:
        """The cell's own evidence for 0, and otherwise that supplement."""
        return self.supplements / str(number) if number else self.evidence


@dataclass(frozen=True)
class Cell:
    """One model × variant point × workload point. `trial` is None where it cannot run."""

    id: str
    group: str  # the cells among which one is recommended
    baseline: str  # the id of the cell that it is compared with
    runner: Runner
    batch_size: int
    num_beams: int
    constraints: dict[str, float]
    random_weights: bool
    trial: Trial | None = None
    unsupported: str | None = None
    failure: str | None = None
    quality: QualityPlan | None = None
    objective: str = "tokens_per_s"  # the column by which its group is ranked
    price_per_hour: float | None = None  # the variant's own
    min_task_score: float | None = None
    untimed: Trial | None = None  # for `score_sample`; its `timing` entry holds a `Scoring`
    refresh_every: int | None = None


@dataclass(frozen=True)
class CellMetadata:
    """A cell as the results name it."""

    cell: Cell
    columns: dict[str, Any]  # names, labels and the value of each axis
    point: dict[str, Any]
    meaning: dict[str, Any]
    group_label: str
