"""Do the intervals mean what they say? Seeded simulations of the real schedules."""

import math
import random
from statistics import fmean

import pytest

from fakes import RUNNER, make_call, make_timing, make_trial
from gensweep.analysis.confirmed import estimate_paired_speedup
from gensweep.analysis.result import Result
from gensweep.config.sweep import Measure
from gensweep.core.columns import Row
from gensweep.core.statistics import Interval, classify_speedup
from gensweep.measure.prefixes import PrefixReplay, derive_calls, is_derived
from gensweep.measure.rate import compute_log_half_width, compute_tokens_per_s
from gensweep.measure.rounds import ROUNDS, shuffle_finalists, time_round
from gensweep.measure.schedule import Schedule
from gensweep.specs.cells import Cell

SIMULATIONS = 1000
TOKENS = 12


def make_marked_call(batch, seconds, token_count=TOKENS):
    """`seconds` is the time of all TOKENS, of which prefill takes a fifth."""
    times = [seconds * (0.2 + 0.8 * (n + 1) / TOKENS) for n in range(token_count)]
    return make_call(batch, times[-1], token_count, times)


class NoisyMachine:
    """Multiplies each call's time by noise of total spread `noise`, in three equal parts.

    One is skewed and new on each call, one wanders from call to call, and one belongs to the
    process. The machine also drifts, by up to `noise` over a minute.
    """

    def __init__(self, rng, noise):
        self.rng, self.part = rng, noise / math.sqrt(3)
        self.now, self.wander = 0.0, rng.gauss(0, self.part)
        self.drift_per_s = rng.uniform(-noise, noise) / 60

    def simulate_process(self, seconds):
        offset = self.rng.gauss(0, self.part)
        self.now += 2

        def simulate_call(batch, max_new_tokens=None):
            self.wander = 0.8 * self.wander + 0.6 * self.rng.gauss(0, self.part)
            skew = self.part * (self.rng.expovariate(1) - 1)
            taken = seconds * math.exp(offset + self.wander + skew + self.drift_per_s * self.now)
            call = make_marked_call(batch, taken * (1 + batch % 3), max_new_tokens or TOKENS)
            self.now += call.seconds
            return call

        return simulate_call


def simulate_confirmation(seed, gain, noise, batches):
    machine = NoisyMachine(random.Random(seed), noise)
    seconds, results = {"baseline": 0.7 * gain, "candidate": 0.7}, {}
    for name in seconds:
        schedule = Schedule(machine.simulate_process(seconds[name]), losing_rate=0)
        schedule.run_survey(batches, Measure(max_seconds=8))
        cell = Cell(name, "", "", RUNNER, 1, 1, {}, False)
        result = results[name] = Result(cell, Row(cell_id=name, status="ok"))
        result.trial, result.timing = make_trial(), make_timing(schedule.calls)
    for number in range(ROUNDS):
        for name in shuffle_finalists(sorted(seconds), number):
            call, survey = machine.simulate_process(seconds[name]), results[name].timing.calls
            is_brief = seconds[name] > 2 * seconds["candidate"]
            results[name].rounds.append(time_round(call, survey, number, False, is_brief))
    return estimate_paired_speedup(results["candidate"], results["baseline"])


@pytest.mark.parametrize(("noise", "batches"), [(0.03, 1), (0.1, 1), (0.05, 4), (0.05, 9)])
def test_identical_variants_are_covered_and_seldom_get_a_verdict(noise, batches):
    speedups = [simulate_confirmation(seed, 1.0, noise, batches) for seed in range(SIMULATIONS)]
    assert fmean(one.low <= 1 <= one.high for one in speedups) >= 0.93
    assert (
        fmean(classify_speedup(one) in ("faster", "slower") for one in speedups) <= 0.07
    )  # 0.05, and 3 standard errors


@pytest.mark.parametrize(("gain", "batches"), [(1.1, 1), (1.1, 4), (4, 1), (4, 4)])
def test_a_true_gain_is_covered_and_found(gain, batches):
    speedups = [simulate_confirmation(seed, gain, 0.03, batches) for seed in range(SIMULATIONS)]
    assert fmean(one.low <= gain <= one.high for one in speedups) >= 0.93
    assert fmean(classify_speedup(one) == "faster" for one in speedups) >= 0.90


def is_covered(schedule, truth):
    error = abs(math.log(compute_tokens_per_s(schedule.timed) / truth))
    return error <= compute_log_half_width(schedule.timed, schedule.stopped_narrow)


@pytest.mark.parametrize(
    ("batches", "noise", "max_seconds", "losing_rate"),
    [
        *((1, noise, 60, None) for noise in (0.01, 0.03, 0.04, 0.05)),
        (12, 0.08, 60, None),
        (4, 0.04, 14, None),  # one batch is repeated
        (1, 0.05, 2, None),
        (1, 0.05, 16, 0),  # screening
        (1, 0.1, 16, 0),
        (1, 0.05, 60, 100),  # far behind its rivals
        (1, 0.05, 60, 10.5),  # at the edge of that
    ],
)
def test_stopping_early_does_not_make_the_survey_interval_too_narrow(
    batches, noise, max_seconds, losing_rate
):
    covered = []
    for seed in range(SIMULATIONS):
        rng = random.Random(seed)
        schedule = Schedule(
            lambda batch, rng=rng: make_call(batch, (1 + batch % 3) * rng.gauss(1, noise)),
            losing_rate,
        )
        schedule.run_survey(batches, Measure(max_seconds=max_seconds))
        covered.append(is_covered(schedule, 10 / fmean(1 + batch % 3 for batch in range(batches))))
    assert fmean(covered) >= 0.94


@pytest.mark.parametrize("noise", [0.01, 0.04])
def test_intervals_from_a_longer_cell_s_calls_cover_the_truth(noise):
    covered, derived_count = [], 0
    for seed in range(SIMULATIONS):
        rng = random.Random(seed)
        longer = Schedule(lambda batch, rng=rng: make_marked_call(batch, rng.gauss(1, noise)))
        longer.run_survey(1, Measure(max_seconds=10))
        own = lambda batch, rng=rng: make_marked_call(batch, rng.gauss(1, noise), 6)  # noqa: E731
        shorter = Schedule(PrefixReplay(own, derive_calls(longer.timed, 6)))
        shorter.run_survey(1, Measure(max_seconds=10))
        covered.append(is_covered(shorter, 6 / 0.6))
        derived_count += any(map(is_derived, shorter.timed))
    assert fmean(covered) >= 0.94
    assert derived_count > 0.8 * SIMULATIONS


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(1.02, 1.2, "faster"), (0.8, 0.99, "slower"), (1.01, 1.04, "same"), (0.97, 1.2, "unclear")],
)
def test_verdicts(low, high, expected):
    assert classify_speedup(Interval((low + high) / 2, low, high)) == expected
