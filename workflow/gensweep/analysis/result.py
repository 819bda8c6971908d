"""A cell with all that is known of it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from gensweep.analysis.objective import OBJECTIVES, Objective
from gensweep.core.columns import Row
from gensweep.core.records import Call, Output, Scoring, Timing
from gensweep.core.tokens import Tokens
from gensweep.quality.findings import Finding
from gensweep.specs.cells import Cell, Trial


@dataclass(eq=False)
class Result:
    """A cell with its row. `timing` and `trial` are there only when the row is `ok`."""

    cell: Cell
    row: Row
    timing: Timing = field(init=False)
    trial: Trial = field(init=False)
    baseline: "Result" = field(init=False)
    findings: list[Finding] = field(default_factory=list)
    scored_tokens: str | None = None  # a digest of the positions that quality scored
    source_outputs: dict[int, Tokens] = field(default_factory=dict)  # by record, where it wrote one
    output_scores: list[float | None] = field(default_factory=list)  # parallel to the timed outputs
    scoring: Scoring | None = None
    task_scores: list[float | None] = field(default_factory=list)  # by record: timed, then untimed
    limit_violation: str | None = None  # why it misses its limits under load, or `min_task_score`
    is_floor_unclear: bool = False  # its task score's interval includes `min_task_score`
    rounds: list[list[Call]] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the cell was timed."""
        return self.row.status == "ok"

    @property
    def objective(self) -> Objective:
        """How its group is ranked."""
        return OBJECTIVES[self.cell.objective]

    @property
    def rate(self) -> float:
        """The objective's figure in the survey. More is better."""
        return self.objective.get_rate(self.row)

    @property
    def rank_key(self) -> tuple[float, float]:
        """Sorts the best result last."""
        return self.objective.get_rank_key(self.row)

    def is_cut_off(self, output: Output) -> bool:
        """Whether the token limit ended `output`."""
        eos_ids = self.cell.runner.target.setup.model.eos_ids
        return output.finish_reason in (None, "length") and output.tokens[-1] not in eos_ids

    def list_cut_off_outputs(self) -> list[Output]:
        """The timed outputs that the token limit ended."""
        return list(filter(self.is_cut_off, self.timing.outputs))

    def has_comparable_machine(self, other: "Result") -> bool:
        """False for unlike nodes of one partition. A CPU and a GPU variant differ by choice."""
        is_same_device = (self.row.device == "cpu") == (other.row.device == "cpu")
        return self.timing.machine == other.timing.machine or not is_same_device

    @property
    def measurement(self) -> str:
        """Names its timing, also among those of a cache that was since emptied."""
        return f"{self.trial.measurement}@{self.timing.measured_at}"


def group_results(results: Iterable[Result]) -> list[list[Result]]:
    """The cells that compete for each recommendation."""
    groups = defaultdict(list)
    for result in results:
        groups[result.cell.group].append(result)
    return list(groups.values())
