"""Task scores: their interval, their limits, and how many records it takes to test one."""

import math
from statistics import pstdev

from gensweep.config.levels import LEVELS
from gensweep.config.sweep import Quality
from gensweep.core.statistics import Interval
from gensweep.quality.findings import PASS, Finding, check_at_most
from gensweep.quality.intervals import compute_upper_tail, estimate_ratio, estimate_share

SIGN_TEST_LEVEL = 0.05
Z_INTERVAL, Z_POWER = 1.96, 0.84  # a 95% interval that decides 4 times in 5
MAX_RECORDS = 100_000  # the limit of `score_sample`


def count_minimum_records(share: float) -> int:
    """The fewest records whose 95% interval lies above `share`, if every one is a success."""
    return math.ceil(math.log(0.025, share)) if share else 0


def estimate_required_records(deviation: float, gap: float, minimum: int) -> float:
    """Records at which a mean, with this standard deviation per record, is shown to be `gap` away
    from a limit. The second term corrects for scores that are 0 or 1."""
    if gap <= 0:
        return math.inf
    return max(minimum, ((Z_INTERVAL + Z_POWER) * deviation / gap) ** 2 + 1 / gap)


def describe_required_records(required_count: float, record_count: int) -> str:
    """A clause for a question that `record_count` records leave open."""
    count = max(required_count, 1.5 * record_count)
    if count > MAX_RECORDS:
        return "it is too close for more records to decide"
    step = 10 ** max(0, math.floor(math.log10(count)) - 1)
    return f"about {math.ceil(count / step) * step:,} records would do (score_sample)"


def check_task_floor(score: Interval | None, record_count: int, floor: float) -> Finding:
    """Passes only if the whole interval is at or above `floor`."""
    if score is None:
        return "fail", f"no task score was measured, so min_task_score {floor:g} is not met"
    if score.low >= floor:
        return PASS
    figure = f"task score {score.value:.1%} ({score.low:.1%} to {score.high:.1%})"
    if score.high < floor:
        return "fail", f"{figure} is below min_task_score {floor:g}"
    variance = max(share * (1 - share) for share in (floor, score.value))
    minimum = count_minimum_records(floor if score.value > floor else 1 - floor)
    required = estimate_required_records(math.sqrt(variance), abs(score.value - floor), minimum)
    return "unclear", (
        f"{figure} may be below min_task_score {floor:g}: a sample of {record_count:,} is too "
        f"small to decide, and {describe_required_records(required, record_count)}"
    )


def estimate_task_score(scores: list[float | None]) -> Interval | None:
    """The mean over records. Scores lie from 0 to 1, so the binomial interval is conservative."""
    scored = [score for score in scores if score is not None]
    return estimate_share(sum(scored), len(scored)) if scored else None


def compute_drops(scores: list[float | None], baseline: list[float | None]) -> list[float]:
    """baseline − score, for each record that both have a score for."""
    pairs = zip(scores, baseline, strict=False)
    return [theirs - ours for ours, theirs in pairs if ours is not None and theirs is not None]


def estimate_task_drop(drops: list[float]) -> Interval | None:
    """Few records that all score alike prove little, so the share that may differ widens it."""
    if not drops:
        return None
    mean = estimate_ratio(drops, [1] * len(drops))
    differing = estimate_share(sum(drop != 0 for drop in drops), len(drops))
    return Interval(
        mean.value, mean.low, max(mean.high, mean.value + differing.high - differing.value)
    )


def check_task_drop(drops: list[float], gate: Quality) -> Finding:
    """With `max_task_drop`, the drop must be shown to be within it. Else only a clear one fails."""
    drop = estimate_task_drop(drops)
    if gate.max_task_drop is not None:
        outcome, reason = check_at_most("the task score's drop", drop, limit := gate.max_task_drop)
        if drop and outcome == "unclear" and limit:
            gap, minimum = abs(limit - drop.value), count_minimum_records(1 - limit)
            required = estimate_required_records(pstdev(drops), gap, minimum)
            reason += f"; {describe_required_records(required, len(drops))}"
        return outcome, reason
    loss_count, changed_count = sum(one > 0 for one in drops), sum(one != 0 for one in drops)
    is_significant = compute_upper_tail(loss_count, changed_count, 0.5) < SIGN_TEST_LEVEL
    if drop and is_significant and drop.value >= LEVELS[gate.level].min_task_drop:
        records = f"worse on {loss_count} of {len(drops)} records"
        return "fail", f"the task score is {drop.value:.3f} below the baseline's ({records})"
    return PASS
