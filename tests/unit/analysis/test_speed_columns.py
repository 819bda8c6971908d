"""Speed columns from known calls."""

import pytest

from fakes import make_call, make_timing
from gensweep.analysis.speed import fill_resources, fill_speculation, fill_speed
from gensweep.core.columns import Row
from gensweep.core.records import Call, Sequence


def build_row(calls, price=None):
    row = Row()
    fill_speed(row, make_timing(calls))
    fill_resources(row, make_timing(calls), price)
    fill_speculation(row, make_timing(calls))
    return row


def test_a_batch_whose_rows_end_at_different_times():
    rows = [Sequence(0, 10, 4, [1, 1.5, 2, 2.5]), Sequence(1, 20, 2, [1, 1.5])]
    row = build_row([Call(0, 0, 3.0, rows)], price=0.72)
    assert (row.output_tokens, row.new_tokens, row.prompt_tokens, row.prompts) == (6, 3, 15, 2)
    assert (row.tokens_per_s, row.seconds_per_token) == (2, 0.5)
    assert row.requests_per_s == pytest.approx(2 / 3)
    assert (row.ttft_ms, row.tpot_ms, row.latency_ms) == (1000, 500, 3000)
    assert row.decode_tokens_per_s == pytest.approx(4 / 1.5)
    assert row.cost_per_million_tokens == pytest.approx(100)
    assert row.tokens_per_s_low is None


def test_one_token_has_no_decode_rate_and_two_have_one():
    one, two = (
        build_row([make_call(tokens=1, times=[0.5])]),
        build_row([make_call(tokens=2, times=[0.5, 0.75])]),
    )
    assert (one.ttft_ms, one.tpot_ms, one.decode_tokens_per_s) == (500, None, None)
    assert (two.tpot_ms, two.decode_tokens_per_s) == (250, 4)


def test_what_was_not_measured_is_empty():
    row = build_row([make_call()])
    assert row.tokens_per_s == 10
    assert (row.ttft_ms, row.decode_tokens_per_s, row.peak_rss_mb) == (None, None, None)


def test_warm_ups_and_retaken_calls_do_not_count_but_the_first_call_is_reported():
    row = build_row(
        [make_call(seconds=9, phase="warmup"), make_call(seconds=5, phase="retaken"), make_call()]
    )
    assert (row.tokens_per_s, row.first_call_s, row.samples) == (10, 9, 1)


def test_repeated_prompts_weigh_no_more_and_their_differences_are_not_noise():
    repeated = [make_call(0, 1.0, round=n) for n in range(9)] + [
        make_call(1, 2.0, round=n) for n in range(9)
    ]
    row = build_row([*repeated, make_call(2, 7.0), make_call(3, 10.0), make_call(4, 10.0)])
    interval = [row.tokens_per_s_low, row.tokens_per_s, row.tokens_per_s_high]
    assert interval == pytest.approx([50 / 30] * 3)
    assert row.latency_ms == 7000


def test_a_p95_needs_many_distinct_prompts_not_many_repeats():
    assert build_row([make_call(round=n, times=[0.1] * 10) for n in range(200)]).ttft_p95_ms is None
    row = build_row([make_call(n, n + 1.0, 1, [n / 1000]) for n in range(101)])
    assert (row.ttft_p95_ms, row.latency_p95_ms) == pytest.approx((95, 96000))


def test_speculation_counts_tokens_and_not_steps():
    counts = {"proposed": 8, "accepted": 6, "steps": 3}
    row = build_row([make_call(tokens=9, times=[0.2] + [0.6] * 4 + [1.0] * 4, speculation=counts)])
    assert (row.tokens_per_s, row.acceptance_rate, row.tokens_per_step) == (9, 0.75, 3)
    assert (row.tpot_ms, row.decode_tokens_per_s) == pytest.approx((100, 10))


@pytest.mark.parametrize(("slope", "slowing"), [(0.02, True), (0.0, False), (-0.02, False)])
def test_a_cell_that_slows_is_flagged(slope, slowing):
    calls = [make_call(seconds=1 + slope * n + 0.01 * (n % 2), round=n) for n in range(15)]
    assert build_row(calls).slowing is slowing
