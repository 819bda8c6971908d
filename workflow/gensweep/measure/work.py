"""A sweep's work in units, and what each unit should cost, for estimating the time left."""

from collections import Counter, defaultdict
from statistics import fmean

from gensweep.core.records import Timing
from gensweep.measure.prefixes import get_family_key
from gensweep.measure.rate import compute_tokens_per_s, sum_per_pass
from gensweep.measure.rounds import MIN_ROUND_BATCHES, MIN_ROUND_S, ROUNDS
from gensweep.specs.cells import Cell
from gensweep.store.cache import is_reusable

Work = Counter[str]  # by unit: the keys of `estimate_costs`
TYPICAL_FINALISTS = 3
# The later stages' costs, in terms of what the survey measures. These fit CPU sweeps.
SUPPLEMENT_TOKENS = 700  # none for a variant that fails, and thousands for one near the limit
JUDGING_SHARE = 0.6  # of the time that writing the outputs took
WARMUP_FACTOR = 1.3


def count_judging_work(cells: list[Cell]) -> Work:
    """The evidence that is not cached."""
    plans = [cell.quality for cell in cells if cell.quality and not cell.quality.evidence.exists()]
    supplements = {plan.supplements for plan in plans if not plan.is_source}
    return Work(evidence=len(plans), supplements=sum(not one.exists() for one in supplements))


def count_round_work(cells: list[Cell], groups: set[str]) -> Work:
    """The confirm rounds of `groups`, before their finalists are known."""
    members, runners = defaultdict(list), defaultdict(set)
    for cell in cells:
        if cell.trial and cell.group in groups:
            members[cell.group].append(get_family_key(cell.trial))
            runners[cell.runner.target.tokenizer].add(cell.runner.label)
    # A grid's shorter outputs usually come from the calls of its longest.
    families = {min(keys): keys for keys in members.values()}
    round_count, process_count = (
        ROUNDS * sum(min(len(one), TYPICAL_FINALISTS) for one in sets.values())
        for sets in (families, runners)
    )
    return Work(round=round_count, process=process_count)


def count_pending_work(cells: list[Cell], confirms: bool) -> Work:
    """The timings that are not cached, and what follows from them."""
    timings = {cell.trial.timing for cell in cells if cell.trial}
    missing = {timing for timing in timings if not is_reusable(timing)}
    groups = {cell.group for cell in cells if cell.trial and cell.trial.timing in missing}
    rounds = count_round_work(cells, groups if confirms else set())
    return Work(timing=len(missing)) + count_judging_work(cells) + rounds


def estimate_costs(timing: Timing, seconds: float) -> dict[str, float]:
    """The seconds of each unit, going by one cell whose timing took `seconds`."""
    calls = timing.timed
    pass_s, rate = sum_per_pass(calls, lambda call: call.seconds), compute_tokens_per_s(calls)
    round_s = min(pass_s, MIN_ROUND_BATCHES * fmean(call.seconds for call in calls))
    return {
        "timing": seconds,
        "evidence": JUDGING_SHARE * pass_s,
        "supplements": (1 + JUDGING_SHARE) * SUPPLEMENT_TOKENS / rate if rate else 0,
        "round": WARMUP_FACTOR * max(MIN_ROUND_S, round_s),
        "process": timing.load_s or 0,
    }
