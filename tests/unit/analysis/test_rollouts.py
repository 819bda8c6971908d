"""How refreshes change the ranking, and the columns of `logprobs`."""

import math
from dataclasses import replace

import pytest

from fakes import RUNNER, make_call, make_timing, make_trial
from gensweep.analysis import wording
from gensweep.analysis.baseline import compare_with_baseline
from gensweep.analysis.confirmed import estimate_paired_speedup
from gensweep.analysis.recommend import recommend_cell
from gensweep.analysis.result import Result
from gensweep.analysis.rollouts import fill_logprob_errors, fill_refresh
from gensweep.analysis.speed import fill_resources, fill_speed
from gensweep.core.columns import Row
from gensweep.core.records import Call
from gensweep.specs.cells import Cell

TOKEN_COUNT = 100  # of each request


def make_result(name, tokens_per_s, refreshes_s, refresh_every, objective):
    row = Row(variant_label=name, status="ok", batch_size=1, baseline=name == "peft")
    result = Result(Cell(name, "g", "peft", RUNNER, 1, 1, {}, False, objective=objective), row)
    seconds = [TOKEN_COUNT / tokens_per_s * (1 + n / 1000) for n in (-1, 0, 1)]
    calls = [make_call(0, one, TOKEN_COUNT, round=n) for n, one in enumerate(seconds)]
    refreshes = [Call(0, 0, one, []) for one in refreshes_s]
    result.trial, result.timing = make_trial(name), replace(make_timing(calls), refreshes=refreshes)
    result.rounds, row.refresh_every = [[call] for call in calls], refresh_every
    fill_speed(row, result.timing)
    fill_refresh(row, result.timing)
    fill_resources(row, result.timing, price_per_hour=3.6)
    return result


def make_group(refresh_every, objective="amortized_tokens_per_s", refreshes_s=(30, 30, 30)):
    """A request takes peft 1 s, and int8 0.25 s."""
    peft = make_result("peft", 100, [1, 1, 1], refresh_every, objective)
    int8 = make_result("int8", 400, refreshes_s, refresh_every, objective)
    for result in (peft, int8):
        result.baseline = peft
        compare_with_baseline(result, None)
    return peft, int8


@pytest.mark.parametrize("objective", ["amortized_tokens_per_s", "cost_per_1k_requests"])
@pytest.mark.parametrize("has_rounds", [True, False])
@pytest.mark.parametrize(("refresh_every", "expected"), [(20, "peft"), (400, "int8")])
def test_the_interval_between_refreshes_decides_the_winner(
    objective, has_rounds, refresh_every, expected
):
    group = list(make_group(refresh_every, objective))
    for result in () if has_rounds else group:
        result.rounds = []
    decision = recommend_cell(group)
    assert decision.winner.row.variant_label == expected
    assert not decision.tied + decision.unsettled


def test_speedups_costs_and_the_sentence_are_amortized():
    peft, int8 = make_group(400)
    assert int8.row.tokens_per_s == pytest.approx(400)
    assert int8.row.amortized_requests_per_s == pytest.approx(400 / 130)
    assert int8.row.cost_per_1k_requests == pytest.approx(130 / 400)
    assert int8.row.speedup == pytest.approx(401 / 130)
    assert estimate_paired_speedup(int8, peft).value == pytest.approx(401 / 130, rel=1e-4)
    sentence = wording.describe_decision(recommend_cell([peft, int8]))
    assert "307.7 tokens/s with a refresh of 30" in sentence
    assert "every 400 requests (400.0 between refreshes), 3.08× peft" in sentence


def test_noisy_refreshes_widen_both_intervals():
    peft, int8 = make_group(400, refreshes_s=(20, 30, 40))
    half_width = 30 / 130 * 4.303 * 10 / math.sqrt(3) / 30
    high = int8.row.amortized_tokens_per_s_high
    assert math.log(high / int8.row.amortized_tokens_per_s) == pytest.approx(half_width, rel=0.01)
    speedup = estimate_paired_speedup(int8, peft)
    assert math.log(speedup.high / speedup.value) == pytest.approx(half_width, rel=0.01)


def test_logprob_errors_do_not_cancel_out():
    row = Row()
    fill_logprob_errors(row, [0.2, -0.2, 0, -0.4])
    assert (row.logprob_error_mean, row.logprob_error_max) == pytest.approx((0.2, 0.4))
    assert row.logprob_clipped_share == 0.5  # e^0.2 is above 1.2, and e^-0.2 is above 0.8
