"""What a search has measured, and the steps that measure more."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from gensweep.config.candidates import Candidate


class Stage(IntEnum):
    """What a step does, and how far a candidate has come."""

    PROPOSED = 0
    TIMED = 1  # on the search prompts
    JUDGED = 2  # passed the gate on the search prompts
    VALIDATED = 3  # timed, and passed the gate, on the held-out prompts
    CONFIRMED = 4  # recommended after paired rounds on the held-out prompts


@dataclass(frozen=True)
class Step:
    """One sweep. Only `CONFIRMED` has several candidates: the baseline first, the leader last."""

    stage: Stage
    candidates: tuple[Candidate, ...]


@dataclass(frozen=True)
class Outcome:
    """A candidate's cell in one sweep."""

    row: dict[str, Any]  # as in results.csv
    run_s: float = 0  # loading it and making its survey's calls
    round_s: float = 0  # loading it and making the calls of one confirm round


Outcomes = dict[str, Outcome]  # by candidate name


def find_recommended(outcomes: Outcomes) -> str | None:
    """The name of the candidate that the sweep recommends."""
    return next((name for name, one in outcomes.items() if one.row.get("recommended")), None)


@dataclass
class Evaluation:
    """All that is known of one candidate."""

    candidate: Candidate
    stage: Stage = Stage.PROPOSED
    tokens_per_s: float = 0  # on the search prompts
    is_disturbed: bool = False  # that timing, by other load
    top1_agreement: float | None = None
    failure: str | None = None  # why it could not run
    rejection: str | None = None  # why it did not pass the gate
    outranked_by: str | None = None  # the finalist that paired rounds preferred
    attempt_count: int = 0  # its steps that failed, or exceeded their share of a budget
    timing_s: float = 0  # of the sweep that timed it, with its export
    run_s: float = 0  # this and the next: as in the `Outcome` of that sweep
    round_s: float = 0
    gate_s: float = 0  # of its longest sweep with the gate
    held_out_step: Step | None = None  # the latest that it passed, which is its evidence
    held_out_row: dict[str, Any] = field(default_factory=dict)

    @property
    def is_viable(self) -> bool:
        """Whether it has been timed, and nothing has ruled it out."""
        return self.stage >= Stage.TIMED and not self.failure and not self.rejection


@dataclass
class SearchState:
    """Evaluations by candidate name, in the order of their first steps."""

    key: str = ""  # a digest of what decides them
    evaluations: dict[str, Evaluation] = field(default_factory=dict)

    def get_evaluation(self, candidate: Candidate) -> Evaluation:
        """The candidate's evaluation, which is blank and not stored if it has had no step."""
        return self.evaluations.get(candidate.name) or Evaluation(candidate)

    def record_outcomes(self, step: Step, outcomes: Outcomes, seconds: float) -> None:
        """Store a finished step that took `seconds`."""
        winner = find_recommended(outcomes)
        for candidate in (one for one in step.candidates if one.name in outcomes):
            outcome = outcomes[candidate.name]
            row = outcome.row
            evaluation = self.evaluations[candidate.name] = self.get_evaluation(candidate)
            evaluation.top1_agreement = row.get("top1_agreement") or evaluation.top1_agreement
            if row["status"] != "ok":
                evaluation.failure = row["reason"]
            elif step.stage == Stage.TIMED:
                evaluation.stage, evaluation.tokens_per_s = Stage.TIMED, row["tokens_per_s"]
                evaluation.timing_s, evaluation.is_disturbed = seconds, row["disturbed"]
                evaluation.run_s, evaluation.round_s = outcome.run_s, outcome.round_s
            elif row["quality_gate"] != "pass":
                evaluation.rejection = row["why_not"] or "quality: not measured"
            elif step.stage == Stage.CONFIRMED and winner != candidate.name:
                evaluation.outranked_by = winner
                evaluation.rejection = None if winner else row["why_not"]
            else:
                evaluation.stage, evaluation.outranked_by = step.stage, None
                if step.stage < Stage.CONFIRMED:
                    # Cached evidence takes no time, but other prompts need it written anew.
                    writing_s = row["quality_positions"] / row["tokens_per_s"]
                    evaluation.gate_s = max(evaluation.gate_s, seconds, writing_s)
                if step.stage >= Stage.VALIDATED:
                    evaluation.held_out_step, evaluation.held_out_row = step, row

    def record_timeout(self, step: Step) -> None:
        """Defer a step's candidate behind those that have had fewer attempts."""
        candidate = step.candidates[-1]
        self.evaluations[candidate.name] = self.get_evaluation(candidate)
        self.evaluations[candidate.name].attempt_count += 1

    def schedule_retries(self) -> None:
        """Let a new call retry what crashed, or lost by a disturbed timing, after all else."""
        for name, evaluation in self.evaluations.items():
            is_unjudged = evaluation.stage == Stage.TIMED and not evaluation.rejection
            if evaluation.failure or (is_unjudged and evaluation.is_disturbed):
                attempt_count = evaluation.attempt_count + 1
                self.evaluations[name] = Evaluation(
                    evaluation.candidate, attempt_count=attempt_count
                )
