"""Load statistics and the capacity search, on a simulated queue with a fake clock."""

import heapq
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

import tiny_models
from fakes import make_timing
from gensweep.analysis.load import fill_load, find_load_violation
from gensweep.config.sweep import Measure
from gensweep.core.columns import Row
from gensweep.core.errors import EngineFailure
from gensweep.core.records import Call, Output, Prompt, Sequence
from gensweep.data.reply_tokens import recover_tokens
from gensweep.data.tokenizer import load_tokenizer
from gensweep.measure.load import LoadRunner
from gensweep.measure.load_limits import count_required_requests, is_miss
from gensweep.measure.prompt_tags import PromptTagger
from gensweep.measure.server_caller import Exchange
from gensweep.specs.cells import Load

TTFT_S, TPOT_S, TOKEN_COUNT = 0.1, 0.02, 21
LATENCY_S = TTFT_S + TPOT_S * (TOKEN_COUNT - 1)
LIMIT = {"ttft_p95_ms": 150}


class SimulatedCaller(SimpleNamespace):
    """A server with slots. `drift` makes neighbouring requests slow or fast together."""

    def __init__(self, slots, drift=0.0, error_every=0, lag_s=0.0, seed=0):
        super().__init__(prompts=[0, 1], measure=Measure(), rng=random.Random(seed))
        self.slots, self.drift, self.error_every, self.lag_s = slots, drift, error_every, lag_s

    def send_plain_prompts(self, concurrency):
        pass

    def send_prompts(self, rows, is_tagged, concurrency=None, due_times_s=None):
        slots, users, sequences, noise = [0.0] * self.slots, [0.0] * (concurrency or 0), [], 0.0
        for index, row in enumerate(rows):
            due_s = due_times_s[index] if due_times_s else heapq.heappop(users)
            wait_s = max(0, heapq.heappop(slots) - due_s)
            noise = 0.7 * noise + self.rng.gauss(0, self.drift)
            times = [wait_s + (TTFT_S + TPOT_S * n) * (1 + noise) for n in range(TOKEN_COUNT)]
            for heap in (slots, users):
                heapq.heappush(heap, due_s + times[-1])
            sequence = Sequence(row, 5, TOKEN_COUNT, times, due_s, times[-1])
            if self.error_every and index % self.error_every == 1:
                sequence = replace(sequence, output_tokens=0, token_times_s=None, error="HTTP 429")
            sequences.append(sequence)
        return Exchange(Call(0, 0, 1, sequences), [Output(row, [1]) for row in rows], self.lag_s)


def run_cell(load, **server):
    points = LoadRunner(SimulatedCaller(**server), load, lambda _: None).run_survey()
    timing = replace(make_timing(points[-1].windows), load_points=points)
    fill_load(row := Row(), timing, load)
    return row, timing


@pytest.mark.parametrize("users", [1, 3, 8, 50])
def test_ramp_up_and_drain_stay_out_of_the_rates(users):
    row, _ = run_cell(Load("concurrency", users, LIMIT), slots=64, drift=1e-4)
    assert row.requests_per_s == pytest.approx(users / LATENCY_S, rel=0.02)
    assert row.goodput_per_s == pytest.approx(row.requests_per_s)
    assert (row.ttft_ms, row.tpot_ms, row.itl_p95_ms) == pytest.approx((100, 20, 20), rel=0.01)
    assert (row.requests, row.ttft_p99_ms) == (max(60, 4 * users), None)


@pytest.mark.parametrize("slots", [1, 2, 3, 6, 7, 12, 16])
def test_the_search_returns_the_number_of_slots_in_few_runs(slots):
    row, timing = run_cell(Load("concurrency", None, LIMIT), slots=slots)
    assert row.concurrency == slots
    assert len(timing.load_points) <= 12
    assert row.requests >= count_required_requests(LIMIT, miss_count=1) == 93


def test_a_server_that_meets_no_limit_has_no_capacity():
    load = Load("concurrency", None, {"ttft_p95_ms": 50})
    row, timing = run_cell(load, slots=4)
    assert row.concurrency is None
    assert find_load_violation(timing, load) == "93 of 93 requests miss ttft_p95_ms ≤ 50"


def test_the_rate_search_stays_below_what_the_slots_can_serve():
    row, _ = run_cell(Load("request_rate", None, LIMIT), slots=8)
    assert 0.3 < row.request_rate / (8 / LATENCY_S) < 1


@pytest.mark.parametrize(("share", "is_held"), [(0.5, True), (1.5, False)])
def test_a_rate_that_the_server_cannot_hold_is_found_without_a_limit(share, is_held):
    load = Load("request_rate", share * 4 / LATENCY_S, {})
    assert (find_load_violation(run_cell(load, slots=4)[1], load) is None) == is_held


@pytest.mark.parametrize("share", [1.25, 2, 4])
def test_overload_is_found_where_many_requests_are_in_flight(share):
    load = Load("request_rate", share * 64 / LATENCY_S, {})
    assert "queue keeps growing" in find_load_violation(run_cell(load, slots=64)[1], load)


def test_a_lax_limit_does_not_let_the_search_pass_what_the_slots_can_serve():
    row, _ = run_cell(Load("request_rate", None, {"latency_p95_ms": 1000}), slots=64)
    assert 0.8 < row.request_rate / (64 / LATENCY_S) < 1.06


def test_a_reply_in_one_piece_misses_a_limit_per_token():
    assert is_miss(Sequence(0, 5, 9, [4.0] * 9), "tpot_p95_ms", 50)
    assert not is_miss(Sequence(0, 5, 1, [4.0]), "tpot_p95_ms", 50)


def test_a_failed_request_is_a_miss_and_no_sample_of_latency():
    load = Load("concurrency", 2, LIMIT | {"error_share": 0.5})
    row, timing = run_cell(load, slots=4, error_every=10)
    assert (row.error_share, row.ttft_ms) == pytest.approx((0.1, 100))
    assert find_load_violation(timing, load) == "6 of 60 requests miss ttft_p95_ms ≤ 150"
    assert "6 of 60 requests failed (HTTP 429)" in find_load_violation(
        timing, Load("concurrency", 2, {})
    )


def test_a_point_at_which_the_client_was_the_bottleneck_is_refused():
    with pytest.raises(EngineFailure, match="the client was the bottleneck"):
        run_cell(Load("concurrency", 2, {}), slots=4, lag_s=0.05)


def test_intervals_cover_the_truth_when_requests_are_correlated():
    rows = [
        run_cell(Load("concurrency", 2, {}), slots=4, drift=0.05, seed=n)[0] for n in range(200)
    ]
    rate = 2 * TOKEN_COUNT / LATENCY_S
    assert sum(r.tokens_per_s_low <= rate <= r.tokens_per_s_high for r in rows) >= 0.9 * len(rows)


@pytest.fixture(scope="module")
def tokenizer_entry(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizer")
    tiny_models.build_tokenizer(chat=True).save_pretrained(directory)
    return directory


def test_a_tag_follows_what_the_prompts_share(tokenizer_entry):
    def make_prompt(content):
        messages = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": content},
        ]
        return Prompt(0, [], f"<s>Be brief.<u>{content}<a>", messages=messages)

    prompts = [make_prompt("Translate: the cat"), make_prompt("Translate: those dogs")]
    for shown, before in ((prompts, "Translate: "), (prompts[:1], "")):
        tagger = PromptTagger(shown, tokenizer_entry, False, random.Random(0))
        first, second = tagger.tag_prompt(prompts[0]), tagger.tag_prompt(prompts[0])
        assert first.text.startswith(f"<s>Be brief.<u>{before}[") and first.tokens != second.tokens
        assert first.text == make_prompt(first.messages[1]["content"]).text


def test_a_tag_keeps_an_exact_length(tokenizer_entry):
    prompt = Prompt(0, list(range(10, 42)), "")
    tagger = PromptTagger([prompt], tokenizer_entry, True, random.Random(0))
    tagged = [tuple(tagger.tag_prompt(prompt).tokens) for _ in range(100)]
    assert len(set(tagged)) == 100 and {len(tokens) for tokens in tagged} == {32}


def test_chunks_give_back_tokens_that_the_tokenizer_would_merge(tokenizer_entry):
    tokenizer = load_tokenizer(tokenizer_entry)
    written = [tokenizer.encode(one, add_special_tokens=False).ids[0] for one in "the"]
    merged = tokenizer.encode("the", add_special_tokens=False).ids
    assert recover_tokens(tokenizer_entry, list("the"), 3) == written != merged
    assert recover_tokens(tokenizer_entry, ["the"], 3) == merged
