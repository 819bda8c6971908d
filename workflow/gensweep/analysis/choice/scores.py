"""How far one model's task score is above another's, and how sure that is."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from gensweep.analysis.choice.candidate import Candidate
from gensweep.config.levels import LEVELS
from gensweep.quality.tasks import (
    SIGN_TEST_LEVEL,
    Z_INTERVAL,
    count_minimum_records,
    estimate_required_records,
)

MIN_LOSS = LEVELS["strict"].min_task_drop  # a smaller loss does not block, however certain it is
SETTLED_WITHIN = 0.05  # a sample that cannot exclude a larger loss is too small to decide
MAX_UNPROVEN_LOSS = 0.1  # a model that is this far behind is not chosen, even in such a sample


@dataclass(frozen=True)
class TaskLead:
    """One cell's task score minus another's."""

    value: float
    high: float  # the high end of its 95% interval
    p_value: float  # one-sided, against no lead
    deviation: float  # per record
    record_count: int
    is_paired: bool

    def is_clear(self, comparison_count: int) -> bool:
        """Bonferroni's correction holds a model's chance of a false loss to 5% over all rivals."""
        is_large = self.value > MIN_LOSS or math.isclose(self.value, MIN_LOSS)
        return is_large and self.p_value < SIGN_TEST_LEVEL / comparison_count

    def estimate_required_records(self) -> float:
        """Records that would show either this lead, or that it is within `SETTLED_WITHIN`."""
        minimum = count_minimum_records(1 - SETTLED_WITHIN)
        lead = self.value if self.value >= MIN_LOSS else 0
        return min(
            estimate_required_records(self.deviation, SETTLED_WITHIN - self.value, minimum),
            estimate_required_records(self.deviation, lead, 0),
        )


def estimate_task_lead(candidate: Candidate, other: Candidate) -> TaskLead:
    """Paired by record, unless one of them is from results without a score per record."""
    ours, theirs = candidate.scored_outputs, other.scored_outputs
    if differences := [ours[key][1] - theirs[key][1] for key in ours if key in theirs]:
        return _estimate_paired_lead(np.array(differences))
    return _estimate_unpaired_lead(candidate, other)


def _estimate_paired_lead(differences: np.ndarray) -> TaskLead:
    """For scores of 0 or 1, this is McNemar's test with its continuity correction, and Bonett and
    Price's interval, which adds one win and one loss. Other scores count by their size."""
    sizes = np.abs(differences[differences != 0])
    z = (differences.sum() - sizes.mean()) / np.linalg.norm(sizes) if sizes.size else -math.inf
    padded = np.append(differences, [1, -1])
    return TaskLead(
        value=float(differences.mean()),
        high=float(padded.mean() + Z_INTERVAL * padded.std() / math.sqrt(padded.size)),
        p_value=float(special.ndtr(-z)),
        deviation=float(differences.std()),
        record_count=differences.size,
        is_paired=True,
    )


def _estimate_unpaired_lead(*candidates: Candidate) -> TaskLead:
    """Agresti and Caffo's interval for two shares, which is conservative for other scores."""
    scores = np.array([one.task_score for one in candidates], float)
    counts = np.array([one.cell["scored_records"] for one in candidates])
    shares = (scores * counts + 1) / (counts + 2)
    variances = shares * (1 - shares)
    lead, error = shares[0] - shares[1], math.sqrt((variances / (counts + 2)).sum())
    return TaskLead(
        value=float(scores[0] - scores[1]),
        high=float(lead + Z_INTERVAL * error),
        p_value=float(special.ndtr(-lead / error)),
        deviation=math.sqrt(variances.sum()),
        record_count=int(counts.min()),
        is_paired=False,
    )
