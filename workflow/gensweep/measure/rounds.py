"""Confirm rounds: fresh processes, in shuffled order, each timed on a little of the workload.

A round tells how much faster or slower than the survey's process a new one runs the same calls.
"""

import math
import random
from collections.abc import Callable
from statistics import fmean

from gensweep.core.records import Call, select_timed
from gensweep.measure.batches import select_repeated_batches
from gensweep.measure.prefixes import MIN_PREFIX_SHARE, count_steps, truncate_call
from gensweep.measure.schedule import COLD_PASS, Schedule

ROUNDS = 5  # fixed in advance, so that no lucky interval can end them
MIN_ROUND_S = 0.5
MIN_ROUND_BATCHES = 2
LONG_CALL_S = 0.8
SHORT_WARMUP_TOKENS = 4


def shuffle_finalists[T](finalists: list[T], number: int) -> list[T]:
    """Shuffled, and reversed in the round after, so that drift favours nobody."""
    order = random.Random(number // 2).sample(finalists, len(finalists))
    return order[::-1] if number % 2 else order


def _select_round_batches(timed: list[Call], number: int) -> list[int]:
    """Successive rounds take turns through the subset, unless all of it takes little time."""
    subset = select_repeated_batches(len({call.batch for call in timed}))
    batch_s = fmean(call.seconds for call in timed)
    count = min(len(subset), max(MIN_ROUND_BATCHES, math.ceil(MIN_ROUND_S / batch_s)))
    return [subset[(number * count + index) % len(subset)] for index in range(count)]


def _select_short_call(timed: list[Call]) -> tuple[list[int], int | None]:
    """One batch, and the fewest new tokens that fill a round."""
    batch = select_repeated_batches(len({call.batch for call in timed}))[0]
    call = min((call for call in timed if call.batch == batch), key=count_steps)
    counts = range(math.ceil(MIN_PREFIX_SHARE * count_steps(call)), count_steps(call))
    enough = (count for count in counts if truncate_call(call, count).seconds >= MIN_ROUND_S)
    return [batch], next(enough, None)


def _is_only_start_cold(survey: list[Call], steady_s: float) -> bool:
    """Whether the first call was steady after its first tokens, so a short one warms enough."""

    def get_tail_s(call: Call) -> float:
        times = call.sequences[0].token_times_s or [0.0]
        return call.seconds - times[:SHORT_WARMUP_TOKENS][-1]

    if steady_s > LONG_CALL_S and survey[0].seconds < 2 * steady_s:
        return True
    steady_tail_s = fmean(get_tail_s(call) for call in select_timed(survey) if not call.batch)
    return get_tail_s(survey[0]) < COLD_PASS * steady_tail_s


def time_round(
    call: Callable[..., Call], survey: list[Call], number: int, compiled: bool, is_brief: bool
) -> list[Call]:
    """One finalist's calls that count. Its `survey` calls tell how much warming it needs.

    With `is_brief`, for a finalist that is far behind, calls end early.
    """
    timed, warmups = select_timed(survey), [one for one in survey if one.phase == "warmup"]
    batches, limit = _select_round_batches(timed, number), None
    if is_brief:
        batches, limit = _select_short_call(timed)
    steady_s = min(one.seconds for one in survey if one.batch == 0)
    if compiled or any(one.batch for one in warmups):  # each new shape has a cost
        for batch in batches * 2:
            call(batch, limit)
    elif steady_s > MIN_ROUND_S / 2 and _is_only_start_cold(survey, steady_s):
        for batch in batches:
            call(batch, SHORT_WARMUP_TOKENS)
    else:
        for batch in batches + batches[:1] * (len(warmups) - 2):
            call(batch, limit)
    schedule = Schedule(lambda batch: call(batch, limit))
    enough_s = min(MIN_ROUND_S, sum(one.seconds for one in survey) / 2)
    while not schedule.timed or sum(one.seconds for one in schedule.timed) < 0.8 * enough_s:
        schedule.time_pass(batches, 0)
    return schedule.timed
