"""Which calls to make: warming up, retaking disturbed calls, and when to stop."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import harmonic_mean

from gensweep.config.sweep import Measure
from gensweep.core.records import Call, select_timed
from gensweep.measure.batches import select_repeated_batches
from gensweep.measure.rate import (
    MIN_ENERGY_S,
    compute_log_half_width,
    compute_pass_rates,
    compute_tokens_per_s,
)

STEADY = 1.05  # a call is steady if the one before took at most this many times as long
COLD_PASS = 1.15  # a first pass this much slower than the second was still meeting new shapes
MAX_WARMUPS = 6
RETAKES = 3
MIN_PASSES = 4
MIN_LOSER_PASSES = 3
MAX_PASSES = 500
SCREENING_SHARE = 0.25  # of max_seconds, for a cell that gets confirm rounds if it does well


class Schedule:
    """Makes one cell's calls through `call`, which takes a batch's number, and keeps them all."""

    def __init__(self, call: Callable[[int], Call], losing_rate: float | None = None) -> None:
        self.call = call
        # Where the survey only screens cells for confirm rounds: the tokens/s below which a cell is
        # far behind its rivals, or 0.
        self.losing_rate = losing_rate
        self.calls: list[Call] = []
        self.is_disturbed = False
        self.stopped_narrow = False

    @property
    def timed(self) -> list[Call]:
        """The calls that count."""
        return select_timed(self.calls)

    def call_warmup(self, batch: int = 0) -> Call:
        """Make a call that does not count."""
        call = self.call(batch)
        call.phase = "warmup"
        self.calls.append(call)
        return call

    def time_pass(self, batches: Iterable[int], number: int) -> None:
        """Make pass `number`. Once a retake has not helped, later calls are not retaken."""
        for batch in batches:
            for retakes_left in range(0 if self.is_disturbed else RETAKES, -1, -1):
                call = self._call_prepared(batch)
                call.round = number
                self.calls.append(call)
                if not call.disturbed or not retakes_left:
                    break
                call.phase = "retaken"
            self.is_disturbed |= call.disturbed

    def _call_prepared(self, batch: int) -> Call:
        """A call that needs no preparation. Those before it are warm-ups."""
        for _ in range(MAX_WARMUPS):
            call = self.call(batch)
            if not call.is_preparation:
                return call
            self.calls.append(replace(call, phase="warmup"))
        return self.call(batch)

    def run_survey(self, batches: int, measure: Measure) -> None:
        """Warm up, pass over every batch, and repeat as `measure` says."""
        self._run_warmups(measure, batches)
        self.time_pass(range(len(self.timed), batches), 0)
        subset = self._select_subset(batches, measure)
        passes = self.timed[-1].round + 1
        while not self._should_stop(passes, measure):
            self.time_pass(subset, passes)
            passes += 1
            if passes == 2 and measure.warmup is None and self._is_first_pass_cold(subset):
                self._replace_first_pass(batches, subset)
                passes, measure = 1, measure.model_copy(update={"warmup": 0})

    def _get_budget_s(self, measure: Measure) -> float:
        return measure.max_seconds * (1 if self.losing_rate is None else SCREENING_SHARE)

    def _select_subset(self, batches: int, measure: Measure) -> list[int]:
        """More passes over fewer batches give a narrower interval in the same time."""
        if measure.repeats is not None:
            return list(range(batches))
        seconds, subset = {c.batch: c.seconds for c in self.timed}, select_repeated_batches(batches)
        pass_s = (self._get_budget_s(measure) - sum(seconds.values())) / (MIN_PASSES - 1)
        while len(subset) > 1 and sum(map(seconds.__getitem__, subset)) > pass_s:
            subset.pop()
        return subset

    def _run_warmups(self, measure: Measure, batches: int) -> None:
        if measure.warmup is not None:
            for _ in range(measure.warmup):
                self.call_warmup()
            return
        previous = self.call_warmup()
        while len(self.calls) < MAX_WARMUPS:
            if sum(call.seconds for call in self.calls) > measure.max_seconds / 2:
                return
            call = self.call_warmup()
            if previous.seconds <= STEADY * call.seconds and not call.is_preparation:
                call.phase = "retaken" if call.disturbed else "timed"
                is_clean = not (call.disturbed or previous.disturbed or previous.is_preparation)
                if is_clean and batches == 1 and measure.repeats is None:  # it was steady too
                    previous.phase, call.round = "timed", 1
                return
            previous = call

    def _should_stop(self, passes: int, measure: Measure) -> bool:
        if measure.repeats is not None:
            return passes >= measure.repeats
        timed = self.timed
        seconds = sum(call.seconds for call in timed)
        if passes < 2 or seconds < measure.min_seconds:
            return False
        if seconds >= measure.max_seconds or passes >= MAX_PASSES:
            return True
        if timed[0].power_w is not None and seconds < MIN_ENERGY_S:
            return False
        is_losing = passes >= MIN_LOSER_PASSES and self._is_losing()
        if is_losing or (passes >= MIN_PASSES and seconds >= self._get_budget_s(measure)):
            self.stopped_narrow = True  # few passes, chosen by looking at them, need widening too
            return True
        if passes < MIN_PASSES:
            return False
        half_width = compute_log_half_width(timed, stopped_narrow=True)
        self.stopped_narrow = half_width is not None and half_width <= math.log1p(measure.target_ci)
        return self.is_disturbed or self.stopped_narrow

    def _is_losing(self) -> bool:
        """Whether even its best pass is far behind."""
        rates = compute_pass_rates(self.timed)
        return compute_tokens_per_s(self.timed) * max(rates) / harmonic_mean(rates) < (
            self.losing_rate or 0
        )

    def _is_first_pass_cold(self, subset: list[int]) -> bool:
        unwarmed = [call for call in self.timed if call.batch in subset and call.batch != 0]
        first, second = (sum(c.seconds for c in unwarmed if c.round == n) for n in (0, 1))
        # If new shapes are costly, so was the very first call. Noise seldom slows both.
        longest = [call.seconds for call in self.calls if not call.batch]
        return first > COLD_PASS * second and longest[0] > COLD_PASS * min(longest)

    def _replace_first_pass(self, batches: int, subset: list[int]) -> None:
        for call in self.timed:
            call.phase, call.round = "timed" if call.round else "warmup", 0
        self.is_disturbed = any(call.disturbed for call in self.timed)
        self.time_pass((batch for batch in range(batches) if batch not in subset), 0)
