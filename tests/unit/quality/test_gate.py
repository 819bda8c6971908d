"""The gate as a function of stored evidence, and the source model's pass that produces it."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy import special

from conformance_models import make_prompts
from conformance_process import ignore_mark, load_engine
from fakes import Markov
from gensweep.config.sweep import Quality
from gensweep.core.errors import EngineFailure
from gensweep.core.model_files import read_configs
from gensweep.core.records import Evidence, JudgedOutput
from gensweep.engines.base import Decoding, Engine, Setup
from gensweep.engines.model_info import parse_model_info
from gensweep.quality import tasks
from gensweep.quality.gate import assess_cell
from gensweep.worker.divergence import compute_kl_sum

PROMPT = [5, 6, 7]
STRICT = Quality()


def build_outputs(*miss_counts, first_record=0, positions=64, gap=0.2, **fields):
    step = -1 if first_record < 0 else 1
    return [
        JudgedOutput(
            first_record + step * n, [], [0] * (positions - misses) + [gap] * misses, 20, **fields
        )
        for n, misses in enumerate(miss_counts)
    ]


def assess(*pieces, gate=STRICT, precision="int8", reference="fp32", is_source=False):
    """The assessment, and how many supplements it read."""
    numbers = []

    def read_evidence(number):
        numbers.append(number)
        return Evidence(reference, pieces[number] if number < len(pieces) else [])

    return assess_cell(read_evidence, gate, precision, is_source), max(numbers)


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        (build_outputs(*[1] * 30), "pass"),
        (build_outputs(*[12] * 8), "fail"),
        (build_outputs(*[3] * 8), "unclear"),  # 0.953 is above the gate, but its interval is not
        (build_outputs(0, 0, positions=10), "unclear"),  # no miss in 20 proves little
        (build_outputs(1, positions=2), "unclear"),  # and so does one miss in 2
        (build_outputs(30, *[0] * 29), "fail"),  # a mean of 0.984 hides a derailed output
        (build_outputs(1, *[0] * 29, gap=4), "fail"),  # a gross error in 1 output of 30
        (build_outputs(1, *[0] * 299, gap=4), "pass"),
        (build_outputs(1, *[0] * 299, gap=9), "fail"),
    ],
)
def test_the_verdict_on_a_cells_own_outputs(outputs, expected):
    assert assess(outputs)[0].finding[0] == expected


def test_a_wrong_first_token_fails_however_small_its_share():
    outputs = [replace(one, gaps=[1, *one.gaps]) for one in build_outputs(*[0] * 40)]
    assert assess(outputs)[0].finding == ("fail", "40 of 40 outputs start with a wrong token")


def test_supplements_are_read_only_while_the_verdict_is_open():
    supplements = [build_outputs(1, 1, 1, 2, first_record=10 * n) for n in range(1, 9)]
    assessment, read_count = assess(build_outputs(1, positions=32), *supplements)
    assert (assessment.finding[0], read_count) == ("pass", 2)
    assert assessment.columns["quality_prompts"] == "1 timed and 8 more"
    assert assess(build_outputs(*[12] * 8), *supplements)[1] == 0
    tight = Quality(min_top1=0.98, max_positions=500)
    assessment, read_count = assess(build_outputs(1, positions=32), *supplements, gate=tight)
    assert (assessment.finding[0], read_count) == ("unclear", 2)


def test_built_in_prompts_narrow_an_interval_and_never_outvote():
    built_in = build_outputs(*[0] * 40, first_record=-1)
    assert assess(build_outputs(1, 1), built_in)[0].finding[0] == "pass"
    assessment, _ = assess(build_outputs(4, 5), built_in)
    assert assessment.finding[0] == "unclear"
    assert assessment.columns["top1_agreement"] == 119 / 128


def test_a_longer_continuation_counts_no_position_twice():
    assessment, _ = assess(build_outputs(0, positions=24), build_outputs(0))
    assert assessment.columns["quality_positions"] == 64


@pytest.mark.parametrize(
    ("precision", "reference", "expected"),
    [("bf16", "fp32", "pass"), ("int8", "bf16", "pass"), ("int8", "fp32", "fail")],
)
def test_a_gap_within_the_rounding_of_a_16_bit_format_is_a_tie(precision, reference, expected):
    outputs = build_outputs(*[6] * 20, gap=0.125)  # one step of bf16 at a logit of 20
    assert assess(outputs, precision=precision, reference=reference)[0].finding[0] == expected


def test_the_source_model_never_fails_unless_its_adapter_is_lost():
    assessment, read_count = assess(build_outputs(8, 8, 8, gap=1), is_source=True)
    assert (assessment.finding[0], read_count) == ("pass", 0)
    assert assess(build_outputs(8, gap=9), is_source=True)[0].finding[0] == "unclear"
    lost = build_outputs(*[1] * 30, gap=1, adapter_positions=[63])
    for is_source in (True, False):
        assessment, _ = assess(lost, is_source=is_source)
        assert assessment.finding == (
            "fail",
            "it keeps 0 of the 30 tokens that the adapter changes",
        )
        assert assessment.columns["top1_agreement"] > 0.98


@pytest.mark.parametrize(
    ("kl_sum", "kl_positions", "expected"), [(64, 64, "pass"), (256, 64, "fail"), (0, 0, "unclear")]
)
def test_kl_can_join_the_gate(kl_sum, kl_positions, expected):
    outputs = build_outputs(*[0] * 8, kl_sum=kl_sum, kl_positions=kl_positions)
    assert assess(outputs, gate=Quality(max_kl=2))[0].finding[0] == expected


def test_a_level_sets_min_top1_unless_that_is_given():
    assert (STRICT.min_top1, Quality(level="balanced").min_top1) == (0.95, 0.88)
    assert Quality(level="balanced", min_top1=0.9).min_top1 == 0.9


def test_the_task_drop_is_paired_by_record():
    def estimate(scores, baseline):
        return tasks.estimate_task_drop(tasks.compute_drops(scores, baseline))

    drop = estimate([0, 1, None, 1] * 25, [1, 1, None, 1] * 25)
    assert drop.low < drop.value == pytest.approx(1 / 3) and drop.high < 0.5
    assert estimate([1] * 4, [1] * 4).high > 0.4 > 0.01 > estimate([1] * 500, [1] * 500).high
    assert estimate([None], [None]) is None


def test_forced_tokens_give_nearly_exact_kl_one_step_at_a_time():
    source, other = (Markov(4, noise=noise, vocabulary=160, scale=3) for noise in (0, 1))
    (tokens,) = source.generate([PROMPT], Decoding(40), None)
    every = PROMPT + tokens
    pairs = every[1:-2], every[2:-1]
    p, q = (special.softmax(model.table[pairs].astype(float), axis=1) for model in (source, other))
    ids = np.argsort(-p)[:, :128]
    top = ids.tolist(), np.take_along_axis(p, ids, 1).tolist()
    expected = special.rel_entr(p, q).sum()
    assert compute_kl_sum(other, PROMPT, tokens, *top) == pytest.approx(expected, rel=1e-3)
    assert other.steps == len(tokens) - 1
    other.table[:] = np.nan
    with pytest.raises(EngineFailure, match="NaN"):
        compute_kl_sum(other, PROMPT, tokens, *top)


def test_memory_does_not_grow_with_positions_at_a_large_vocabulary():
    class Wide(Engine):
        def forced_logits(self, prompt, continuation):
            return (np.zeros(250_000, "f4") for _ in continuation)

    tracemalloc.start()
    kl_sum = compute_kl_sum(Wide(), PROMPT, [0] * 200, [[0]] * 200, [[1.0]] * 200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert kl_sum == pytest.approx(200 * np.log(250_000), rel=1e-6)
    assert peak < 10e6


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_the_parallel_pass_gives_the_gaps_of_stepwise_decoding(tiny_model, monkeypatch, model_type):
    from gensweep.worker import source_pass

    monkeypatch.setattr(source_pass, "CHUNK_POSITIONS", 7)
    info = parse_model_info(*read_configs(tiny_model(model_type)))
    engine = load_engine("torch", tiny_model(model_type), Setup(info, "fp32"))
    source, (prompt, output) = (
        source_pass.SourceModel(engine.model, info, None),
        make_prompts([9, 23]),
    )
    steps = zip(engine.forced_logits(prompt, output), output, strict=True)
    expected = [logits.max() - logits[token] for logits, token in steps]
    assert source.judge(prompt, output, Decoding(23), 0)["gaps"] == pytest.approx(
        expected, abs=1e-3
    )

    decoding = Decoding(23, force_length=True, repetition_penalty=1.5)
    (own,) = engine.generate([prompt], decoding, ignore_mark)
    assert source.judge(prompt, own, decoding, 0)["gaps"] == [0] * 23
    assert source.judge(prompt, [10**6], decoding, 0)["gaps"] == [source_pass.MAX_GAP]
