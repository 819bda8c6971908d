"""Shorter outputs' figures from a longer call's token times."""

from dataclasses import replace

import pytest

from fakes import RUNNER, make_call, make_trial
from gensweep.config.sweep import Measure
from gensweep.core.records import Sequence
from gensweep.engines.base import Decoding
from gensweep.measure.prefixes import (
    PrefixReplay,
    can_truncate,
    derive_calls,
    get_family_key,
    is_derived,
    truncate_call,
)
from gensweep.measure.schedule import Schedule

TIMES = [0.5 + 0.1 * index for index in range(8)]
LONG = make_call(seconds=1.25, tokens=8, times=TIMES)  # 0.05 s follow its last token


def test_a_prefix_keeps_the_prefill_and_what_follows_the_last_token():
    short = truncate_call(LONG, 3)
    assert (short.seconds, short.tokens) == (pytest.approx(0.75), 3)
    assert short.sequences[0].token_times_s == TIMES[:3]
    assert truncate_call(LONG, 8) == truncate_call(LONG, 99) == LONG


def test_a_row_that_ended_earlier_keeps_its_length():
    call = replace(LONG, sequences=[*LONG.sequences, Sequence(1, 5, 2, TIMES[:2])])
    assert [one.output_tokens for one in truncate_call(call, 4).sequences] == [4, 2]


def test_only_plain_calls_of_built_in_engines_can_be_truncated():
    def change_target(**changes):
        return replace(RUNNER, target=replace(RUNNER.target, **changes))

    trial, setup = make_trial(), RUNNER.target.setup
    assert can_truncate(RUNNER, trial, [LONG])
    one_by_one = replace(LONG, sequences=[Sequence(n, 5, 2, TIMES[2 * n :][:2]) for n in (0, 1)])
    for call in (make_call(), one_by_one):
        assert not can_truncate(RUNNER, trial, [call])
    assert not can_truncate(RUNNER, replace(trial, stop=("\n",)), [LONG])
    for changes in (
        {"engine": "mine.py:Mine"},
        {"setup": replace(setup, compile=True)},
        {"setup": replace(setup, options={"decode": "static"})},
    ):
        assert not can_truncate(change_target(**changes), trial, [LONG])


def test_a_family_differs_only_in_an_exact_output_length():
    def get_key(name, decoding, batch_size=1):
        return get_family_key(replace(make_trial(name, decoding, batch_size), is_grid=True))

    key = get_key("a", Decoding(8, True))
    assert key == get_key("b", Decoding(4, True))
    assert key != get_key("c", Decoding(8, True), batch_size=2)
    assert key != get_key("d", Decoding(8, True, temperature=1))
    assert get_key("e", Decoding(8)) != get_key("f", Decoding(4))


def test_calls_that_are_disturbed_or_far_longer_give_no_prefixes():
    assert len(derive_calls([LONG] * 3, 2)) == 3
    assert not derive_calls([LONG] * 3, 1)
    assert not derive_calls([LONG], 9)
    assert not derive_calls([LONG, replace(LONG, disturbed=True)], 4)


@pytest.mark.parametrize(("own_s", "own_count"), [(0.85, 1), (0.95, 4), (0.75, 4)])
def test_prefixes_count_only_where_an_own_call_agrees(own_s, own_count):
    own = make_call(seconds=own_s, tokens=4, times=TIMES[:4])
    schedule = Schedule(PrefixReplay(lambda _: replace(own), derive_calls([LONG] * 4, 4)))
    schedule.run_survey(1, Measure())
    assert [call.seconds for call in schedule.timed] == pytest.approx([own_s] * 4)
    assert sum(not is_derived(call) for call in schedule.calls) == own_count
