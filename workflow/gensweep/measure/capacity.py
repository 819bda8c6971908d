"""Searching for the most load that meets the limits, in few runs.

Short runs bracket it. Only a full run, made afterwards, can confirm a load.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gensweep.core.records import LoadPoint
from gensweep.measure.load_limits import Standard, find_violation

MAX_CONCURRENCY = 4096
CONCURRENCY_RESOLUTION = 1 / 16
STEPS_PER_DOUBLING = 6  # rates lie on one ladder, so that servers which hold alike are tied


@dataclass(frozen=True)
class Ladder:
    """The loads that a search may try, by index."""

    start: int
    lowest: int
    highest: int
    is_rate: bool

    def get_load(self, index: int) -> float:
        return float(f"{2 ** (index / STEPS_PER_DOUBLING):.3g}") if self.is_rate else index

    def double_load(self, index: int) -> int:
        return min(self.highest, index + STEPS_PER_DOUBLING if self.is_rate else 2 * index)

    def halve_load(self, index: int) -> int:
        return max(self.lowest, index - STEPS_PER_DOUBLING if self.is_rate else index // 2)

    def is_resolved(self, low: int, high: int) -> bool:
        return high - low <= (1 if self.is_rate else max(1, low * CONCURRENCY_RESOLUTION))


CONCURRENCY_LADDER = Ladder(start=2, lowest=1, highest=MAX_CONCURRENCY, is_rate=False)


def create_rate_ladder(latency_s: float) -> Ladder:
    """Starts near the rate that one request at a time would just hold."""
    start = math.floor(-STEPS_PER_DOUBLING * math.log2(latency_s))
    return Ladder(start, start - 4 * STEPS_PER_DOUBLING, start + 12 * STEPS_PER_DOUBLING, True)


def search_capacity(
    run_point: Callable[[float, bool], LoadPoint], ladder: Ladder, constraints: dict[str, float]
) -> list[LoadPoint]:
    """Each run in order. The last is a full one: of the capacity or, if none, of the least load.

    `run_point` takes a load, and whether the run is a full one.
    """
    points: list[LoadPoint] = []
    passed: dict[int, LoadPoint] = {}  # short runs, by index
    high = ladder.highest + 1  # the least index that has failed
    pilot_standard: Standard = "unrefuted"  # so that one outlier does not end the ascent
    while True:
        below = (index for index in passed if index < high)
        low = max(
            (i for i in below if not find_violation(passed[i], constraints, pilot_standard)),
            default=None,
        )
        if low is None:
            index = ladder.halve_load(high) if points else ladder.start
        elif ladder.is_resolved(low, high):
            index = low
        else:
            index = ladder.double_load(low) if high > ladder.highest else (low + high) // 2
        is_full = index == low or (low is None and high <= ladder.lowest + 1)
        points.append(run_point(ladder.get_load(index), is_full))
        violation = find_violation(points[-1], constraints, "proven" if is_full else pilot_standard)
        if is_full and (not violation or index == ladder.lowest):
            return points
        if violation:
            high = index
        else:
            passed[index] = points[-1]
        if is_full:  # the short runs were too lenient
            pilot_standard = "observed"
