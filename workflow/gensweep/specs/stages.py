"""Each stage's spec. Only the last two hold the config's names, so renaming reruns no other job."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gensweep.config.dataset import Dataset
from gensweep.config.sweep import Measure, Quality
from gensweep.specs.cells import Cell, CellMetadata, Trial
from gensweep.specs.targets import Artifact, Runner


@dataclass(frozen=True)
class SamplingSpec:
    """sample_dataset's job."""

    entry: Path
    dataset: Dataset


@dataclass(frozen=True)
class TimingSpec:
    """measure_speed's job, and check_outputs'."""

    runner: Runner
    trials: list[Trial]
    measure: Measure
    cache_dir: Path
    allocation: str | None


@dataclass(frozen=True)
class ScoringSpec:
    """score_records' job."""

    runner: Runner
    trials: list[Trial]  # as `Cell.untimed`


@dataclass(frozen=True)
class QualitySpec:
    """measure_quality's job: all the timed cells of one model."""

    source: Artifact  # on torch, at the checkpoint's precision, without its adapter
    adapter: Path | None
    fp32_mb: int
    largest_variant_mb: int
    cells: list[Cell]
    gate: Quality


@dataclass(frozen=True)
class ConfirmationSpec:
    """confirm_winners' job. Which cells are finalists is known only once they are timed."""

    cells: list[Cell]
    measure: Measure
    gate: Quality | None
    price_per_hour: float | None
    cache_dir: Path


@dataclass(frozen=True)
class SweepSpec:
    """aggregate's job: the whole sweep."""

    name: str
    directory: Path
    listings: list[CellMetadata]
    gate: Quality | None
    price_per_hour: float | None
    config: dict[str, Any]
    models: dict[str, dict[str, Any]]
    samples: dict[str, Path]
    versions: dict[str, str]  # of the libraries that engines use
    packages: dict[str, str]  # of all that is installed
    code: str


@dataclass(frozen=True)
class ReportSpec:
    """render_report's job, and summarize's."""

    directory: Path
    code: str
