"""Which calls a cell makes."""

from collections import Counter
from itertools import chain, cycle, repeat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fakes import make_call, make_trial
from gensweep.config.sweep import Measure
from gensweep.core.errors import Unsupported
from gensweep.core.records import Prompt
from gensweep.engines.base import Decoding
from gensweep.measure.batches import make_batches, select_repeated_batches
from gensweep.measure.schedule import Schedule


def run_survey(seconds, batches=1, disturbed=(), **measure):
    """`seconds` gives the first calls' times; its last value goes on for ever."""
    script = enumerate(chain(seconds, repeat(seconds[-1])))

    def make_scripted_call(batch):
        index, time = next(script)
        return make_call(batch, time, disturbed=index in disturbed)

    schedule = Schedule(make_scripted_call)
    schedule.run_survey(batches, Measure(**measure))
    return schedule


def list_phases(schedule):
    return Counter(one.phase for one in schedule.calls)


def test_integers_give_exact_counts():
    assert list_phases(run_survey([1.0], batches=7, warmup=3, repeats=5)) == {
        "warmup": 3,
        "timed": 35,
    }
    assert list_phases(run_survey([1.0], warmup=0, repeats=1)) == {"timed": 1}


@pytest.mark.parametrize(("seconds", "warmups"), [([1.0], 0), ([5, 2, 1.2, 1.0], 3)])
def test_warming_lasts_until_calls_are_steady_and_no_longer(seconds, warmups):
    schedule = run_survey(seconds)
    assert list_phases(schedule) == Counter(warmup=warmups, timed=4)
    assert {one.seconds for one in schedule.timed} == {1.0}


def test_shapes_that_are_slow_when_new_are_all_warmed():
    seen = set()

    def make_compiling_call(batch):
        seconds = 1.0 if batch in seen else 3.0
        seen.add(batch)
        return make_call(batch, seconds)

    schedule = Schedule(make_compiling_call)
    schedule.run_survey(9, Measure())
    assert {(one.batch, one.seconds) for one in schedule.timed} == {(n, 1.0) for n in range(9)}


def test_one_slow_call_does_not_make_a_pass_a_warmup():
    schedule = run_survey([1, 1, 2, 1], batches=4)
    assert list_phases(schedule)["warmup"] == 1


def test_a_time_limit_never_drops_prompts():
    timed = run_survey([10.0], batches=30, max_seconds=1).timed
    assert {one.batch for one in timed} == set(range(30))
    assert [one.batch for one in timed if one.round] == select_repeated_batches(30)[:1]


@pytest.mark.parametrize(("max_seconds", "repeated_count"), [(60, 4), (15, 2), (12, 1)])
def test_fewer_batches_are_repeated_so_that_four_passes_fit(max_seconds, repeated_count):
    timed = run_survey([1.0], batches=9, max_seconds=max_seconds).timed
    assert Counter(one.round for one in timed) == {0: 9} | dict.fromkeys([1, 2, 3], repeated_count)


@pytest.mark.parametrize(("losing_rate", "call_count"), [(11, 3), (9, 6), (None, 21)])
def test_screening_takes_a_quarter_of_the_time_and_less_for_a_cell_far_behind(
    losing_rate, call_count
):
    seconds = cycle([1, 2])
    schedule = Schedule(lambda batch: make_call(batch, next(seconds)), losing_rate)
    schedule.run_survey(1, Measure(max_seconds=31, warmup=0))
    assert len(schedule.timed) == call_count


def test_noise_is_sampled_until_the_time_is_up_and_min_seconds_is_honoured():
    assert sum(one.seconds for one in run_survey([1, 2] * 99, max_seconds=30).timed) in (30, 31)
    assert len(run_survey([1.0], min_seconds=20).timed) == 20


def test_a_disturbed_call_is_retaken():
    schedule = run_survey([1, 1, 9, 1], disturbed={2}, warmup=1, repeats=3)
    assert [one.phase for one in schedule.calls] == ["warmup", "timed", "retaken", "timed", "timed"]
    assert not any(one.disturbed for one in schedule.timed)


def test_lasting_load_is_kept_as_disturbed_without_retaking_every_call():
    schedule = run_survey([1.0], batches=20, disturbed=range(999), warmup=0, repeats=1)
    assert list_phases(schedule) == {"retaken": 3, "timed": 20}
    assert all(one.disturbed for one in schedule.timed)


@settings(derandomize=True)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=20), st.integers(1, 9), st.integers(1, 3))
def test_batches_hold_every_prompt_sorted_by_length(lengths, batch_size, samples):
    prompts = [Prompt(n, [1] * length, "") for n, length in enumerate(lengths)]
    batches = make_batches(prompts, make_trial(batch_size=batch_size, samples_per_prompt=samples))
    rows = [row for batch in batches for row in batch.rows[batch.repeat_count :]]
    assert set(rows) == set(range(len(lengths)))
    assert len(rows) == max(batch_size, samples * len(lengths))
    assert all(len(batch.rows) == batch_size for batch in batches)
    assert [lengths[row] for row in rows] == sorted((lengths[row] for row in rows), reverse=True)
    assert len({batch.decoding.seed for batch in batches}) == len(batches)


def test_a_total_limit_holds_for_each_row():
    prompts = [Prompt(0, [1] * 8, ""), Prompt(1, [1] * 3, "")]
    (batch,) = make_batches(
        prompts, make_trial(decoding=Decoding(10), batch_size=2, max_total_tokens=10)
    )
    assert (batch.limits, batch.decoding.max_new_tokens) == ([2, 7], 7)
    with pytest.raises(Unsupported, match="8 tokens leaves no room"):
        make_batches(prompts, make_trial(max_total_tokens=8))
