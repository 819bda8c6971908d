"""Who is recommended, and what is said of the others."""

from dataclasses import replace
from pathlib import Path

import pytest

from fakes import MACHINE, RUNNER, make_call, make_timing, make_trial
from gensweep.analysis import wording
from gensweep.analysis.baseline import compare_with_baseline
from gensweep.analysis.confirmed import estimate_paired_speedup
from gensweep.analysis.finalists import select_finalists
from gensweep.analysis.quality import add_task_scores, apply_task_floor
from gensweep.analysis.recommend import recommend_cell
from gensweep.analysis.result import Result
from gensweep.analysis.speed import fill_resources, fill_speed
from gensweep.config.sweep import Quality
from gensweep.core.columns import Row
from gensweep.core.records import Output
from gensweep.specs.cells import Cell

PASS, FAIL, UNCLEAR = ("pass", ""), ("fail", "too low"), ("unclear", "may be too low")


def make_result(
    name, rate, quality=PASS, tokens=100, batch=1, rounds=(), machine=MACHINE, **constraints
):
    row = Row(variant_label=name, status="ok", batch_size=batch, baseline=name == "base")
    result = Result(Cell(name, "g", "base", RUNNER, batch, 1, constraints, False), row)
    result.trial = make_trial(f"{name}-{batch}")
    calls = [make_call(0, tokens / rate * (1 + n / 1000), tokens, round=n) for n in (-1, 0, 1)]
    result.timing, result.findings = make_timing(calls, machine), [quality] if quality else []
    result.rounds = [[make_call(0, tokens / one, tokens)] for one in rounds]
    fill_speed(row, result.timing)
    return result


def make_group(*results):
    baselines = {result.row.batch_size: result for result in results if result.row.baseline}
    for result in results:
        result.baseline = baselines[result.row.batch_size]
        compare_with_baseline(result, None)
    return list(results)


def get_outcome(*results):
    decision = recommend_cell(make_group(*results))
    assert [r for r in results if r.row.recommended] == [decision.winner] * bool(decision.winner)
    assert all(result.row.why_not for result in results if result is not decision.winner)
    return decision.winner and decision.winner.row.variant_label, decision


@pytest.mark.parametrize("quality", [FAIL, UNCLEAR])
def test_the_fastest_that_passes_wins(quality):
    int4 = make_result("int4", 60, quality)
    winner, decision = get_outcome(make_result("base", 10), make_result("int8", 40), int4)
    assert winner == "int8"
    assert int4.row.why_not == f"quality: {quality[1]}"
    assert "4.00× base (not confirmed)" in wording.describe_decision(decision)
    assert wording.list_notes(decision)[0].startswith("int4 is fastest")


def test_outputs_that_end_while_thinking_get_a_note():
    result = make_result("base", 10)
    result.timing.outputs.extend([Output(0, [5])] * 3)
    for count, is_noted in ((1, False), (2, True)):
        result.row.unanswered_outputs = count
        notes = wording.list_notes(recommend_cell(make_group(result)))
        assert any("still thinking" in note for note in notes) == is_noted


def test_without_quality_speed_alone_decides():
    assert get_outcome(make_result("base", 10, None), make_result("int4", 60, None))[0] == "int4"


def test_a_variant_that_only_writes_more_is_never_recommended():
    wordy = make_result("wordy", 15, tokens=200)
    winner, decision = get_outcome(make_result("base", 10), wordy)
    assert (winner, wordy.row.request_speedup) == ("base", pytest.approx(0.75))
    assert "each request is slower" in wordy.row.why_not
    assert "wordy writes 2.00× the baseline's tokens." in wording.list_notes(decision)


def test_slower_requests_than_a_baseline_that_is_ruled_out_are_no_objection():
    assert (
        get_outcome(make_result("base", 10, FAIL), make_result("int8", 10.5, tokens=108))[0]
        == "int8"
    )


def test_a_clear_lead_in_the_survey_counts_when_no_rival_was_confirmed():
    winner, decision = get_outcome(
        make_result("base", 10, rounds=[10] * 5), make_result("third", 20)
    )
    assert winner == "third" and "not confirmed" in wording.describe_decision(decision)


def test_scaling_by_a_single_pass_widens_the_speedups_interval():
    rounds = [10, 10.5, 9.5, 10.2, 9.8]
    base, same = make_result("base", 10, rounds=rounds), make_result("same", 10, rounds=rounds)
    base.timing.calls[:] = [make_call(0, 10.0, 100), make_call(1, 12.0, 100)]  # one slow call
    same.timing.calls[:] = [make_call(0, 10.0, 100), make_call(1, 10.0, 100)]
    speedup = estimate_paired_speedup(same, base)
    assert speedup.low < 1 < speedup.value == pytest.approx(1.1)


def test_constraints_rule_out_what_exceeds_them_and_what_was_not_measured():
    slow, unknown = make_result("base", 10, latency_ms=5000), make_result("fast", 40, ttft_ms=300)
    winner, decision = get_outcome(slow, unknown)
    assert winner is None
    assert "above the limit of 5000" in slow.row.why_not
    assert "not measured" in unknown.row.why_not
    assert wording.describe_decision(decision).startswith("No variant")


def test_the_baseline_stays_unless_the_rounds_beat_it():
    base = make_result("base", 10, rounds=[10, 11, 10, 9, 10])
    winner, decision = get_outcome(base, make_result("lucky", 12, rounds=[11, 10, 10.5, 10, 9.5]))
    assert winner == "base"
    assert wording.describe_decision(decision).startswith("Nothing eligible beats the baseline")
    assert "tied with lucky" in wording.list_notes(decision)[0]


def test_a_large_but_noisy_difference_is_not_called_a_tie():
    erratic = make_result("erratic", 30, rounds=[60, 5, 40, 8, 50])
    winner, decision = get_outcome(make_result("base", 10, rounds=[10] * 5), erratic)
    assert winner == "base"
    assert wording.describe_decision(decision).startswith(
        "Unsettled: erratic may be faster, at 30.0 tokens/s"
    )
    assert erratic.row.why_not == "too noisy to rank against base"


def test_an_erratic_leader_does_not_hide_a_confirmed_winner():
    erratic, steady = (
        make_result("erratic", 14, rounds=[14] * 4 + [8]),
        make_result("steady", 12, rounds=[12] * 5),
    )
    assert (
        get_outcome(make_result("base", 10, rounds=[10, 10, 10.1, 10, 10]), erratic, steady)[0]
        == "steady"
    )


def test_writing_more_than_a_rival_is_no_win_either():
    assert (
        get_outcome(
            make_result("base", 10), make_result("int8", 40), make_result("wordy", 44, tokens=200)
        )[0]
        == "int8"
    )


def test_rounds_on_a_subset_are_scaled_to_all_prompts():
    base, drafted = (
        make_result("base", 10, rounds=[10] * 5),
        make_result("drafted", 20, rounds=[20, 20.01, 19.99, 20, 20]),
    )
    for result in (base, drafted):  # on a prompt that the rounds leave out, the draft gains nothing
        result.timing.calls.append(make_call(1, 10.0, 100))
    speedup = estimate_paired_speedup(drafted, base)
    assert speedup.low < speedup.value == pytest.approx(20 / 15) and speedup.high < 1.35


def test_a_disturbed_baseline_taints_the_speedups_made_from_it():
    base, other = make_result("base", 10), make_result("other", 40)
    base.row.disturbed = True
    make_group(base, other)
    assert other.row.disturbed


def test_a_task_limit_that_cannot_be_measured_is_not_met():
    _, other = make_group(make_result("base", 10), make_result("other", 40))
    other.trial = replace(other.trial, check=Path("check"), sample=Path("sample"))
    compare_with_baseline(other, Quality(max_task_drop=0.05))
    assert other.row.quality_gate == "unclear"


def test_the_rounds_overrule_the_survey_and_ties_are_called_ties():
    first = make_result("first", 50, rounds=[40, 42, 39, 41, 40])
    second = make_result("second", 45, rounds=[41, 41, 41, 41, 40.5])
    assert (
        get_outcome(make_result("base", 10, rounds=[10, 10, 10.1, 10, 10]), first, second)[0]
        == "second"
    )
    assert first.row.why_not == "tied with second"


def test_throughput_picks_the_batch_size_within_the_constraints():
    cells = [
        make_result(name, rate * size, tokens=100 * size**2, batch=size, latency_ms=21_000)
        for name, rate in (("base", 10), ("int8", 40))
        for size in (1, 8, 32)
    ]
    decision = get_outcome(*cells)[1]
    assert wording.describe_decision(decision).startswith("Use int8 at batch size 8:")


def test_no_speedup_is_formed_across_hardware():
    other = make_result("other", 40, machine=replace(MACHINE, cores=64))
    decision = get_outcome(make_result("base", 10), other)[1]
    assert other.row.speedup is other.row.request_speedup is None
    assert any("different hardware" in note for note in wording.list_notes(decision))


def test_finalists_are_the_baseline_and_the_best_that_pass():
    rivals = [make_result(f"v{rate}", rate) for rate in (20, 30, 40)]
    chosen = select_finalists(
        make_group(make_result("base", 10, FAIL), make_result("int4", 90, FAIL), *rivals)
    )
    assert [result.row.variant_label for result in chosen] == ["base", "v30", "v40"]
    (alone,) = select_finalists(make_group(make_result("base", 10), make_result("int4", 90, FAIL)))
    assert alone.row.baseline  # its rounds give `compare` the noise between processes


def test_noise_counts_only_against_the_size_of_the_gap():
    base, fast = make_result("base", 10), make_result("fast", 56)
    fast.timing.calls[:] = [make_call(0, 1.2, 100, round=0), make_call(0, 2.4, 100, round=1)]
    fill_speed(fast.row, fast.timing)
    assert fast.row.tokens_per_s_low < base.row.tokens_per_s
    assert get_outcome(base, fast)[0] == "fast"


def test_a_clear_task_loss_blocks_by_default_and_the_score_leads_the_answer():
    base, lossy, lucky = make_group(
        make_result("base", 10), make_result("lossy", 90), make_result("lucky", 40)
    )
    base.task_scores = [1] * 20 + [0] * 20
    lossy.task_scores = [1] * 12 + [0] * 28
    lucky.task_scores = [1] * 18 + [0] * 21 + [1]
    for result in (lossy, lucky):
        result.trial = replace(result.trial, check=Path("check"))
        compare_with_baseline(result, Quality())
    vars(lucky.row).update(task_score=0.475, task_score_low=0.32, task_score_high=0.64)
    decision = recommend_cell([base, lossy, lucky])
    assert "0.200 below the baseline's (worse on 8 of 40 records)" in lossy.row.why_not
    assert wording.describe_decision(decision).startswith(
        "Use lucky: task score 47.5% (95% interval 32% to"
    )


def test_survey_timings_of_unlike_nodes_are_never_ranked_against_each_other():
    other = replace(MACHINE, processor="a faster one")
    lucky = make_result("lucky", 90, machine=other)
    winner, _ = get_outcome(make_result("base", 10), make_result("int8", 40), lucky)
    assert (winner, lucky.row.why_not) == ("int8", "timed on other hardware than int8")


def test_the_best_of_each_kind_of_node_is_confirmed_and_the_rounds_decide():
    other = replace(MACHINE, processor="a faster one")
    lucky = [make_result(f"lucky{n}", 90 + n, machine=other, rounds=[20, 21, 20]) for n in range(5)]
    results = make_result("base", 10, rounds=[10] * 3), make_result("int8", 40, rounds=[40] * 3)
    assert results[1] in select_finalists(make_group(*results, *lucky))
    assert get_outcome(*results, *lucky)[0] == "int8"


def test_the_answer_names_the_limit_and_each_faster_cell_that_lost():
    limit = {"latency_ms": 5000}
    winner, decision = get_outcome(
        make_result("base", 10, tokens=40, **limit),
        make_result("slow", 5, FAIL, tokens=40, **limit),
        make_result("int4", 60, FAIL, tokens=40, **limit),
        make_result("mixed", 50, UNCLEAR, tokens=40, **limit),
        make_result("late", 20, tokens=120, **limit),
        make_result("both", 15, UNCLEAR, tokens=120, **limit),
    )
    assert winner == "base"
    assert wording.describe_decision(decision).endswith("It meets latency_ms ≤ 5000.")
    rivals = [(one.row.variant_label, outcome) for one, outcome, _ in wording.list_rivals(decision)]
    assert rivals == [
        ("int4", "ruled_out"),
        ("mixed", "unsettled"),
        ("late", "ruled_out"),
        ("both", "ruled_out"),
    ]
    assert wording.list_notes(decision)[2] == (
        "late is faster at 20.0 tokens/s, but is ruled out "
        "(latency_ms is 6000, above the limit of 5000)."
    )


@pytest.mark.parametrize("has_rounds", [False, True])
@pytest.mark.parametrize(("price", "expected"), [(2, "gpu"), (8, "base")])
def test_cost_weighs_each_variants_speed_by_its_own_price(price, expected, has_rounds):
    results = []
    for name, rate, own_price in (("base", 10, 1), ("gpu", 40, price)):
        result = make_result(name, rate, rounds=[rate] * 5 * has_rounds)
        result.cell = replace(result.cell, objective="cost_per_1k_requests")
        fill_resources(result.row, result.timing, own_price)
        results.append(result)
    assert get_outcome(*results)[0] == expected
    assert [one.row.why_not for one in results if one.row.why_not] == [f"costlier than {expected}"]
    assert results[1].row.cost_per_1k_requests == pytest.approx(price / 3600 * 2.5 * 1000)


@pytest.mark.parametrize(
    ("hit_count", "record_count", "reason"),
    [
        (180, 200, None),
        (
            18,
            20,
            "may be below min_task_score 0.8: a sample of 20 is too small to decide, and about",
        ),
        (10, 20, "is below min_task_score 0.8"),
        (0, 0, "no task score was measured"),
    ],
)
def test_the_whole_interval_must_clear_the_floor(hit_count, record_count, reason):
    (result,) = make_group(make_result("base", 10))
    scores = [float(index < hit_count) for index in range(record_count)]
    add_task_scores(result, scores, [Output(index, [5]) for index in range(record_count)])
    apply_task_floor(result, 0.8)
    assert select_finalists([result]) == ([] if reason else [result])
    assert bool(recommend_cell([result]).winner) == (not reason)
    assert (reason or "") in (result.row.why_not or "")
    assert result.row.quality_gate == "pass"
