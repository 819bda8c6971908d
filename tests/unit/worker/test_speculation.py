"""The speculative loop on models made of tables, where the right answer is known exactly."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from fakes import MODEL, Markov
from gensweep.engines.base import Decoding
from gensweep.worker.clock import time_call
from gensweep.worker.speculation.draft_policy import StepCosts
from gensweep.worker.speculation.loop import Speculator
from gensweep.worker.speculation.token_selection import TokenSelector

PROMPT = [5, 6, 7, 5, 6]


def create_speculator(target, draft, ngram=True, max_draft=6, draft_s=0.1):
    loop = Speculator(target, draft, MODEL, max_draft, ngram)
    loop.costs = StepCosts([1 + 0.05 * count for count in range(max_draft + 1)], draft_s)
    return loop


def run_call(engine, decoding, prompt=PROMPT):
    return time_call(engine, [prompt], decoding, MODEL.eos_ids)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    seed=st.integers(0, 999),
    noise=st.sampled_from([None, 0, 0.7, 50]),
    ngram=st.booleans(),
    max_draft=st.integers(1, 8),
    new_tokens=st.integers(1, 40),
    forced=st.booleans(),
)
def test_greedy_output_is_the_targets_own(seed, noise, ngram, max_draft, new_tokens, forced):
    target, decoding = Markov(seed), Decoding(new_tokens, force_length=forced)
    loop = create_speculator(
        target, None if noise is None else Markov(seed, noise), ngram, max_draft
    )
    result = run_call(loop, decoding)
    assert result["outputs"] == run_call(target, decoding)["outputs"]
    counts, tokens = loop.speculation_counts, len(result["outputs"][0])
    assert len(result["times"][0]) == tokens
    assert counts["accepted"] <= counts["proposed"]
    assert 0 <= counts["accepted"] + counts["steps"] - tokens <= 1  # 1 if a draft token was EOS


def test_a_perfect_draft_is_always_accepted():
    loop = create_speculator(Markov(0), Markov(0), ngram=False)
    run_call(loop, Decoding(64, force_length=True))
    counts = loop.speculation_counts
    assert counts["accepted"] == counts["proposed"] > 45


def test_a_useless_draft_is_soon_disabled():
    target, draft = Markov(0), Markov(0)
    draft.table = -draft.table
    loop = create_speculator(target, draft, ngram=False, draft_s=0.3)
    draft.steps = 0
    run_call(loop, Decoding(200, force_length=True))
    assert 0 < draft.steps < 20


def test_no_state_carries_from_one_call_to_the_next():
    loop, counts = create_speculator(Markov(3), Markov(3, 1.5)), []
    for prompt in (PROMPT, [9, 4, 4], PROMPT):
        run_call(loop, Decoding(40, force_length=True), prompt)
        counts.append(loop.speculation_counts)
    assert counts[0] == counts[2]


@pytest.mark.parametrize("noise", [0.5, 3.0])
def test_sampling_keeps_the_targets_distribution(noise):
    target, draws = Markov(1, scale=1.0), 4000
    loop = create_speculator(target, Markov(1, noise, scale=1.0), draft_s=0.01)
    seen, accepted = Counter(), 0
    for seed in range(draws):
        decoding = Decoding(4, force_length=True, temperature=0.8, top_k=4, seed=seed)
        seen[tuple(run_call(loop, decoding)["outputs"][0][:3])] += 1
        accepted += loop.speculation_counts["accepted"]

    def compute_probabilities(first, second):
        logits = target.table[first, second].astype(float) / 0.8
        logits[list(MODEL.eos_ids)] = -np.inf
        return special.softmax(np.where(logits >= np.sort(logits)[-4], logits, -np.inf))

    exact = {
        (a, b, c): compute_probabilities(*PROMPT[-2:])[a]
        * compute_probabilities(PROMPT[-1], a)[b]
        * compute_probabilities(a, b)[c]
        for a, b, c in product(range(MODEL.vocab_size), repeat=3)
    }
    possible = [tokens for tokens, probability in exact.items() if probability]
    assert accepted > draws / 10
    assert set(seen) <= set(possible)
    fit = stats.chisquare([seen[t] for t in possible], [draws * exact[t] for t in possible])
    assert fit.pvalue > 0.001


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(1, 12), st.floats(0.05, 0.95), st.floats(1.0, 2.0))
def test_the_same_tokens_can_be_drawn_as_in_transformers(seed, top_k, top_p, penalty):
    logits = np.random.default_rng(seed).normal(size=12).astype("f4")
    decoding = Decoding(1, temperature=0.7, top_k=top_k, top_p=top_p, repetition_penalty=penalty)
    expected = torch.tensor(logits[None])
    for step in (
        RepetitionPenaltyLogitsProcessor(penalty),
        TemperatureLogitsWarper(0.7),
        TopKLogitsWarper(top_k),
        TopPLogitsWarper(top_p),
    ):
        expected = step(torch.tensor([PROMPT]), expected)
    ranking = TokenSelector(MODEL, decoding).compute_ranking(logits, PROMPT)
    assert np.isfinite(ranking).tolist() == expected[0].isfinite().tolist()


def test_logprobs_are_the_targets_whatever_was_drafted():
    target = Markov(0)
    decoding = Decoding(20, force_length=True, temperature=0.7, top_k=3, logprobs=True)
    reply = run_call(create_speculator(target, Markov(0)), decoding)
    (output,) = reply["outputs"]
    scores = np.array([row.copy() for row in target.forced_logits(PROMPT, output)]) / 0.7
    scores[:, MODEL.eos_ids] = -np.inf
    expected = special.log_softmax(scores, 1)[range(20), output]
    assert reply["logprobs"] == [pytest.approx(expected, abs=1e-5)]
