"""The answer over all models: its rules, and its error rates under seeded simulation."""

import json
import re

import numpy as np
import pytest
from scipy import stats

from choice_results import build_document, get_chosen, make_model
from gensweep.analysis.choice.assemble import add_choices
from gensweep.analysis.redaction import redact_document
from gensweep.quality.tasks import check_task_floor, estimate_task_score

GOOD, BAD = [1] * 90 + [0] * 10, [1] * 60 + [0] * 40
TRIALS = 200


def draw_scores(rng, record_count, shares, is_binary=True):
    """Each model's scores. Records differ in difficulty, so the scores are correlated."""
    if not is_binary:
        difficulty = rng.uniform(0.8, 1.2, record_count)
        return [rng.beta(3 * p * difficulty, 3 * (1 - p * difficulty)) for p in shares]
    common = rng.random(record_count)
    draws = (
        np.where(rng.random(record_count) < 0.5, common, rng.random(record_count)) for _ in shares
    )
    return [draw < share for draw, share in zip(draws, shares, strict=True)]


def simulate_choices(record_count, shares, is_binary=True):
    """Model 0 is the fastest. Yields the chosen model, and the choice."""
    rng = np.random.default_rng(record_count)
    for _ in range(TRIALS):
        scores = draw_scores(rng, record_count, shares, is_binary)
        document = build_document({str(n): make_model(2**n, own) for n, own in enumerate(scores)})
        yield get_chosen(document), document["choices"][0]


def parse_required_records(text):
    return int(re.search(r"about ([\d,]+) records would do", text)[1].replace(",", ""))


@pytest.mark.parametrize(
    ("record_count", "model_count", "is_binary"),
    [(20, 2, True), (200, 2, True), (100, 4, True), (10, 2, False), (100, 3, False)],
)
def test_an_equally_good_model_is_seldom_called_worse(record_count, model_count, is_binary):
    choices = simulate_choices(record_count, [0.7] * model_count, is_binary)
    false_count = sum(
        any(one["cell"] == 0 and one["outcome"] == "ruled_out" for one in choice["rivals"])
        for _, choice in choices
    )
    assert false_count <= stats.binom.ppf(0.95, TRIALS, 0.05)


@pytest.mark.parametrize("is_binary", [True, False])
def test_a_clearly_worse_model_is_not_chosen_for_being_faster(is_binary):
    chosen = [model for model, _ in simulate_choices(200, [0.55, 0.75, 0.75], is_binary)]
    assert chosen.count("0") <= 0.01 * TRIALS


@pytest.mark.parametrize("record_count", [8, 30, 100])
def test_a_small_sample_seldom_settles_on_a_worse_model(record_count):
    choices = simulate_choices(record_count, [0.65, 0.75])
    assert sum(model == "0" and choice["settled"] for model, choice in choices) <= 0.03 * TRIALS


@pytest.mark.parametrize("shares", [(0.6, 0.8), (0.9, 0.9)])
def test_the_number_of_records_that_is_named_does_decide(shares):
    scores = draw_scores(np.random.default_rng(0), 20_000, shares)
    counts = [np.sum((scores[0] == a) & (scores[1] == b)) for a, b in ((1, 0), (0, 1))]
    win_count, loss_count = (round(count / 20_000 * 30) for count in counts)
    fast = [1] * win_count + [0] * loss_count + [1] * (30 - win_count - loss_count)
    slow = [0] * win_count + [1] * (30 - win_count)
    (choice,) = build_document({"fast": make_model(1, fast), "slow": make_model(2, slow)})[
        "choices"
    ]
    assert not choice["settled"] and "sample of 30 is too small to decide" in choice["notes"][0]
    choices = simulate_choices(parse_required_records(choice["notes"][0]), shares)
    assert sum(choice["settled"] for _, choice in choices) >= 0.7 * TRIALS


def test_a_floor_is_seldom_passed_from_below_and_the_named_records_decide_it():
    def count_passes(share, record_count):
        samples = np.random.default_rng(0).random((TRIALS, record_count)) < share
        scores = (estimate_task_score(sample.tolist()) for sample in samples)
        return sum(check_task_floor(one, record_count, 0.8)[0] == "pass" for one in scores)

    assert count_passes(0.79, 200) <= 0.03 * TRIALS
    outcome, reason = check_task_floor(estimate_task_score([1] * 18 + [0] * 2), 20, 0.8)
    assert outcome == "unclear"
    assert count_passes(0.9, parse_required_records(reason)) >= 0.8 * TRIALS


def test_pairing_finds_a_loss_that_overlapping_intervals_hide():
    worse = [0] * 8 + [1] * 52 + [0] * 40
    document = build_document({"fast": make_model(1, worse), "slow": make_model(2, BAD)})
    (choice,) = document["choices"]
    assert (get_chosen(document), choice["settled"]) == ("slow", True)
    assert "52.0% against 60.0% for slow with v, paired by record" in choice["notes"][0]
    assert choice["disagreement_count"] == 8
    assert choice["disagreements"][0] == {
        "record": 0,
        "prompt": "ticket 0",
        "reference": "label",
        "outputs": [
            {"cell": 1, "text": "reply of slow", "score": 1},
            {"cell": 0, "text": "reply of fast", "score": 0},
        ],
    }


def test_a_certain_but_tiny_loss_does_not_block():
    fast, slow = make_model(1, [0] * 15 + [1] * 985), make_model(2, [1] * 1000)
    assert get_chosen(build_document({"fast": fast, "slow": slow})) == "fast"


def test_above_a_floor_the_objective_alone_decides():
    models = {"fast": make_model(1, BAD), "slow": make_model(2, GOOD)}
    assert get_chosen(build_document(models)) == "slow"
    assert get_chosen(build_document(models, min_task_score=0.4)) == "fast"


def test_models_are_compared_per_request_and_by_their_own_price():
    models = {
        "wordy": make_model(2, GOOD, tokens=1000, price_per_hour=1),
        "brief": make_model(1, GOOD, tokens=10, price_per_hour=4),
    }
    for objective, expected in (("latency", "brief"), ("throughput", "brief"), ("cost", "wordy")):
        assert get_chosen(build_document(models, objective)) == expected


@pytest.mark.parametrize(
    ("point", "objective", "column", "expected"),
    [
        ({"concurrency": "search"}, "latency", "concurrency", "roomy"),
        ({"concurrency": 8}, "throughput", "requests_per_s", "quick"),
        ({"request_rate": 2}, "cost", "latency_ms", "quick"),
    ],
)
def test_under_load_the_column_fits_the_load(point, objective, column, expected):
    models = {
        "quick": make_model(1, GOOD, concurrency=4, price_per_hour=1),
        "roomy": make_model(2, GOOD, concurrency=16, price_per_hour=1),
    }
    document = build_document(models, objective, **point)
    assert (document["choices"][0]["column"], get_chosen(document)) == (column, expected)


def test_without_a_metric_or_a_price_there_is_no_answer_and_the_fix_is_named():
    unscored = build_document({"a": make_model(1), "b": make_model(2)})
    assert get_chosen(unscored) is None and "`reference:`" in unscored["choices"][0]["sentence"]
    assert get_chosen(build_document({"a": make_model(1)})) == "a"
    models = {"a": make_model(1, GOOD), "b": make_model(2, GOOD, price_per_hour=1)}
    unpriced = build_document(models, "cost")
    assert get_chosen(unpriced) is None
    assert "no price for a with v" in unpriced["choices"][0]["sentence"]


@pytest.mark.parametrize(
    ("seconds", "noise", "outcomes", "expected"),
    [
        (1.08, 0.001, ["tied"], "better"),
        (1.2, 0.15, ["tied"], "better"),
        (1.2, 0.01, [], "fast"),
        (1.5, 0.4, ["unsettled"], "fast"),
    ],
)
def test_near_unpaired_timings_tie_and_the_higher_score_wins(seconds, noise, outcomes, expected):
    fast = make_model(1, [0] + [1] * 199, noise=noise)
    document = build_document({"fast": fast, "better": make_model(seconds, [1] * 200, noise=noise)})
    (choice,) = document["choices"]
    assert get_chosen(document) == expected
    assert [one["outcome"] for one in choice["rivals"]] == outcomes
    assert choice["settled"] == ("unsettled" not in outcomes)


def test_equally_fast_models_are_seldom_ranked_although_each_process_drifts():
    rng, ranked_count = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        models = {name: make_model(np.exp(rng.normal(0, 0.06)), [1] * 5) for name in "ab"}
        document = build_document(models)
        for detail in document["details"]:
            detail["confirm_tokens_per_s"] = list(10 * np.exp(rng.normal(0, 0.06, 5)))
        add_choices(document)
        ranked_count += not document["choices"][0]["rivals"]
    assert ranked_count <= 0.05 * TRIALS


def test_a_model_that_crashed_leaves_the_choice_unsettled():
    document = build_document({"a": make_model(1, GOOD), "b": make_model(2, GOOD)})
    document["cells"][0]["status"], document["answers"][0]["cell"] = "failed", None
    add_choices(document)
    (choice,) = document["choices"]
    assert (get_chosen(document), choice["settled"]) == ("b", False)
    assert choice["notes"][0].startswith("a took no part")


@pytest.mark.parametrize(("scores", "is_settled"), [(GOOD, False), (BAD, True)])
def test_a_slower_model_with_an_unclear_gate_matters_if_it_scores_higher(scores, is_settled):
    document = build_document({"a": make_model(1, BAD), "b": make_model(2, scores)})
    rival = {"cell": 1, "outcome": "unsettled", "reason": "quality: may be too low"}
    document["answers"][1].update(cell=None, rivals=[rival])
    add_choices(document)
    (choice,) = document["choices"]
    assert (get_chosen(document), choice["settled"]) == ("a", is_settled)
    assert choice["notes"][0].startswith("b with v (2,000 ms a request) is")


def test_the_front_leaves_out_what_is_both_slower_and_worse():
    models = {"a": make_model(1, BAD), "b": make_model(3, BAD), "c": make_model(2, GOOD)}
    (choice,) = build_document(models)["choices"]
    assert (choice["candidates"], choice["pareto"]) == ([0, 2, 1], [0, 2])
    assert (len(choice["disagreements"]), choice["disagreement_count"]) == (20, 30)


def test_the_sentence_gives_the_task_score_and_the_cost():
    models = {
        "a": make_model(1, BAD, price_per_hour=3.6),
        "b": make_model(2, GOOD, price_per_hour=3.6),
    }
    document = build_document(models, "cost")
    sentence = document["choices"][0]["sentence"]
    assert sentence.startswith("Use b with v: task score 90.0% on 100 records")
    assert "a cost of 2.00 per 1,000 requests" in sentence


def test_a_baseline_holds_none_of_the_texts():
    document = build_document({"a": make_model(1, BAD), "b": make_model(2, GOOD)})
    document["prompt_sets"]["prompts"][0]["user_text"] = "ticket 0"
    document["cells"][0]["why_not"] = "quality: not measured: cannot read ticket 1"
    document["answers"][0]["notes"] = ["3 of 9 requests failed (bad prompt: ticket 2)"]
    document["samples"]["error"] = ["ticket 3", None]
    pattern = r"ticket \d|reply of|\"label\"|\"T\d"
    assert len(set(re.findall(pattern, json.dumps(document)))) > 20
    assert not re.findall(pattern, json.dumps(redact_document(document)))


def test_confirm_rounds_outweigh_the_survey():
    document = build_document({"a": make_model(1.05, GOOD), "b": make_model(1, GOOD)})
    for detail, rate in zip(document["details"], (15, 10), strict=True):
        detail["confirm_tokens_per_s"] = [rate + 0.1 * n for n in range(-2, 3)]
    for cell in document["cells"]:
        cell["chosen"] = False
    add_choices(document)
    assert get_chosen(document) == "a"
    assert "reversed in the confirm rounds" in document["choices"][0]["rivals"][0]["reason"]


def test_a_loss_on_the_shared_records_counts_whatever_the_means():
    slow, fast = make_model(2, [1] * 140 + [0] * 60), make_model(1, [1] * 45 + [0] * 15)
    document = build_document({"slow": slow, "fast": fast})
    assert get_chosen(document) == "slow"
    assert "25.0 points below slow" in document["choices"][0]["rivals"][0]["reason"]


def test_equal_capacities_are_ranked_by_their_speed():
    models = {name: make_model(s, GOOD, concurrency=8) for name, s in (("slow", 2), ("fast", 1))}
    assert get_chosen(build_document(models, "throughput", concurrency="search")) == "fast"


def test_above_a_floor_a_tie_does_not_go_to_the_higher_score():
    cheap, dear = (
        make_model(s, [1] * n + [0] * (200 - n), noise=0.12) for s, n in ((1, 190), (1.2, 191))
    )
    assert get_chosen(build_document({"dear": dear, "cheap": cheap}, min_task_score=0.8)) == "cheap"
